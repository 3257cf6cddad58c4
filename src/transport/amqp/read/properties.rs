//! Reads a message's properties off the wire. It never fails: a part that cannot be read, or could
//! not be sent again, is named in `defect` and kept as bytes in a header.

use bytes::{Buf, Bytes, TryGetError};
use tower_rabbitmq_layers::{
    HeaderValue, Headers, Properties,
    format::{limits::DEEPEST_NESTING, names},
};

pub(super) struct Decoded {
    pub(super) properties: Properties,
    pub(super) defect: Option<String>,
}

struct Flaw(&'static str);

const NOT_TEXT: Flaw = Flaw("not UTF-8, or holds a NUL");
const TRUNCATED: Flaw = Flaw("cut short");

impl From<TryGetError> for Flaw {
    fn from(_: TryGetError) -> Self {
        TRUNCATED
    }
}

struct Reader {
    input: Bytes,
    flags: u16,
    unread: Headers,
    defect: Option<String>,
}

pub(super) fn read(mut input: Bytes, raw_routing_key: Option<Bytes>) -> Decoded {
    let flags = input.try_get_u16().unwrap_or_default();
    let mut reader = Reader { input, flags, unread: Headers::new(), defect: None };
    if let Some(key) = raw_routing_key {
        reader.keep("routing_key", key, &NOT_TEXT);
    }

    let mut it = Properties::default();
    it.content_type = reader.text("content_type");
    it.content_encoding = reader.text("content_encoding");
    it.headers = reader.headers().unwrap_or_default();
    it.delivery_mode = reader.next(Bytes::try_get_u8);
    it.priority = reader.next(Bytes::try_get_u8);
    it.correlation_id = reader.text("correlation_id");
    it.reply_to = reader.text("reply_to");
    it.expiration = reader.text("expiration");
    it.message_id = reader.text("message_id");
    it.timestamp = reader.next(Bytes::try_get_u64);
    it.kind = reader.text("type");
    it.user_id = reader.text("user_id");
    it.app_id = reader.text("app_id");
    it.cluster_id = reader.text("cluster_id");

    if reader.defect.is_some() {
        it.headers.insert(names::RAW_PROPERTIES, reader.unread);
    }
    Decoded { properties: it, defect: reader.defect }
}

impl Reader {
    /// Reads the next property, if its flag is set. The broker has checked the framing.
    fn next<T, E>(&mut self, read: impl FnOnce(&mut Bytes) -> Result<T, E>) -> Option<T> {
        let is_present = self.flags & 0x8000 != 0;
        self.flags <<= 1;
        is_present.then(|| read(&mut self.input).ok())?
    }

    fn text(&mut self, name: &str) -> Option<String> {
        let raw = self.next(short)?;
        text(&raw).map(str::to_owned).map_err(|flaw| self.keep(name, raw, &flaw)).ok()
    }

    fn headers(&mut self) -> Option<Headers> {
        let whole = self.next(long)?;
        let (mut input, mut headers) = (whole.clone(), Headers::new());
        let (mut unread, mut last_flaw) = (Vec::new(), None);
        while !input.is_empty() {
            let start = whole.len() - input.len();
            if let Err(flaw) = read_entry(&mut input, 0, &mut headers) {
                unread.extend_from_slice(&whole[start..whole.len() - input.len()]);
                last_flaw = Some(flaw);
            }
        }
        if let Some(flaw) = last_flaw {
            self.keep("headers", unread.into(), &flaw);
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
    let mut entries = long(&mut Bytes::copy_from_slice(input)).unwrap_or_default();
    let mut table = Headers::new();
    while !entries.is_empty() {
        let _ = read_entry(&mut entries, 0, &mut table);
    }
    table
}

/// Moves past the whole entry, also when it is flawed.
fn read_entry(input: &mut Bytes, depth: usize, table: &mut Headers) -> Result<(), Flaw> {
    let (name, value) = (short(input), value(input, depth));
    table.insert(text(&name?)?, value?);
    Ok(())
}

fn value(input: &mut Bytes, depth: usize) -> Result<HeaderValue, Flaw> {
    Ok(match input.try_get_u8()? {
        b'V' => HeaderValue::Void,
        b't' => HeaderValue::Bool(input.try_get_u8()? != 0),
        b'b' => HeaderValue::I8(input.try_get_i8()?),
        b'B' => HeaderValue::U8(input.try_get_u8()?),
        b's' | b'U' => HeaderValue::I16(input.try_get_i16()?),
        b'u' => HeaderValue::U16(input.try_get_u16()?),
        b'I' => HeaderValue::I32(input.try_get_i32()?),
        b'i' => HeaderValue::U32(input.try_get_u32()?),
        b'l' | b'L' => HeaderValue::I64(input.try_get_i64()?),
        b'f' => HeaderValue::F32(
            Some(input.try_get_f32()?).filter(|it| it.is_finite()).ok_or(Flaw("not a number"))?,
        ),
        b'd' => HeaderValue::F64(
            Some(input.try_get_f64()?).filter(|it| it.is_finite()).ok_or(Flaw("not a number"))?,
        ),
        b'D' => HeaderValue::Decimal { scale: input.try_get_u8()?, value: input.try_get_u32()? },
        b'T' => HeaderValue::Timestamp(input.try_get_u64()?),
        b'S' => HeaderValue::String(long(input)?),
        b'x' => HeaderValue::Bytes(long(input)?),
        b'A' => HeaderValue::Array(nested(input, depth, |input, depth, all: &mut Vec<_>| {
            value(input, depth).map(|item| all.push(item))
        })?),
        b'F' => HeaderValue::Table(nested(input, depth, read_entry)?),
        _ => {
            // Its length is unknown, so nothing after it can be trusted.
            input.clear();
            return Err(Flaw("of an unknown type"));
        }
    })
}

fn nested<C: Default>(
    input: &mut Bytes,
    depth: usize,
    read_item: fn(&mut Bytes, usize, &mut C) -> Result<(), Flaw>,
) -> Result<C, Flaw> {
    let (mut items, mut all) = (long(input)?, C::default());
    if depth >= DEEPEST_NESTING {
        return Err(Flaw("nested too deep"));
    }
    while !items.is_empty() {
        read_item(&mut items, depth + 1, &mut all)?;
    }
    Ok(all)
}

fn short(input: &mut Bytes) -> Result<Bytes, Flaw> {
    let length = input.try_get_u8()?;
    take(input, length.into())
}

fn long(input: &mut Bytes) -> Result<Bytes, Flaw> {
    let length = input.try_get_u32()?;
    take(input, length as usize)
}

fn take(input: &mut Bytes, length: usize) -> Result<Bytes, Flaw> {
    if length <= input.len() { Ok(input.split_to(length)) } else { Err(TRUNCATED) }
}

fn text(raw: &[u8]) -> Result<&str, Flaw> {
    std::str::from_utf8(raw).ok().filter(|_| !raw.contains(&0)).ok_or(NOT_TEXT)
}
