//! Reads a message's properties off the wire. It never fails: a part that cannot be read, or could
//! not be sent again, is named in `defect` and kept as bytes in a header.

use bytes::{Buf, Bytes};
use tower_rabbitmq_layers::{
    Headers, Properties,
    format::{
        names,
        table::{self, Flaw, NOT_TEXT, long, short, text},
    },
};

pub(super) struct Decoded {
    pub(super) properties: Properties,
    pub(super) defect: Option<String>,
}

struct PropertyReader<'a> {
    /// All of the properties. Header values are slices of it.
    whole: &'a Bytes,
    input: &'a [u8],
    flags: u16,
    unread: Headers,
    defect: Option<String>,
}

pub(super) fn read(whole: Bytes, raw_routing_key: Option<Bytes>) -> Decoded {
    let mut input = &whole[..];
    let flags = input.try_get_u16().unwrap_or_default();
    let mut reader =
        PropertyReader { whole: &whole, input, flags, unread: Headers::new(), defect: None };
    if let Some(key) = raw_routing_key {
        reader.keep("routing_key", key, &NOT_TEXT);
    }

    let mut it = Properties::default();
    it.content_type = reader.text("content_type");
    it.content_encoding = reader.text("content_encoding");
    it.headers = reader.headers().unwrap_or_default();
    it.delivery_mode = reader.next(Buf::try_get_u8);
    it.priority = reader.next(Buf::try_get_u8);
    it.correlation_id = reader.text("correlation_id");
    it.reply_to = reader.text("reply_to");
    it.expiration = reader.text("expiration");
    it.message_id = reader.text("message_id");
    it.timestamp = reader.next(Buf::try_get_u64);
    it.kind = reader.text("type");
    it.user_id = reader.text("user_id");
    it.app_id = reader.text("app_id");
    it.cluster_id = reader.text("cluster_id");

    if reader.defect.is_some() {
        it.headers.insert(names::RAW_PROPERTIES, reader.unread);
    }
    Decoded { properties: it, defect: reader.defect }
}

impl<'a> PropertyReader<'a> {
    /// Reads the next property, if its flag is set. The broker has checked the framing.
    fn next<T, E>(&mut self, read: impl FnOnce(&mut &'a [u8]) -> Result<T, E>) -> Option<T> {
        let is_present = self.flags & 0x8000 != 0;
        self.flags <<= 1;
        is_present.then(|| read(&mut self.input).ok())?
    }

    fn text(&mut self, name: &str) -> Option<String> {
        let raw = self.next(short)?;
        let keep = |flaw| self.keep(name, self.whole.slice_ref(raw), &flaw);
        text(raw).map(str::to_owned).map_err(keep).ok()
    }

    fn headers(&mut self) -> Option<Headers> {
        let (headers, unread) = table::read(&self.whole.slice_ref(self.next(long)?));
        if let Some((entries, flaw)) = unread {
            self.keep("headers", entries, &flaw);
        }
        Some(headers)
    }

    fn keep(&mut self, name: &str, raw: Bytes, Flaw(why): &Flaw) {
        self.unread.insert(name, raw);
        self.defect.get_or_insert_with(|| format!("unreadable {name}: {why}"));
    }
}

/// Those entries that can be read, of the table that `input` starts with.
pub(super) fn readable_entries(input: &[u8]) -> Headers {
    table::read(&Bytes::copy_from_slice(long(&mut { input }).unwrap_or_default())).0
}
