//! Reads a message's properties off the wire. It never fails: a part that cannot be read, or could
//! not be sent again, is named in `defect` and kept as bytes in a header.

use std::iter;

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
        let mut unread = Vec::new();
        let mut last_flaw = None;
        let readable = entries(self.next(long)?, self.whole, 0).filter_map(|(raw, entry)| {
            let set_aside = |flaw| {
                unread.extend_from_slice(raw);
                last_flaw = Some(flaw);
            };
            entry.map_err(set_aside).ok()
        });
        let headers = readable.collect();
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
    let whole = Bytes::copy_from_slice(input);
    let table = long(&mut &whole[..]).unwrap_or_default();
    entries(table, &whole, 0).filter_map(|(_, entry)| entry.ok()).collect()
}

type Entry<'a> = Result<(&'a str, HeaderValue), Flaw>;

/// The entries of a table that lies within `whole`, each with its bytes. It goes on after a flawed one.
fn entries<'a>(
    mut input: &'a [u8],
    whole: &Bytes,
    depth: usize,
) -> impl Iterator<Item = (&'a [u8], Entry<'a>)> {
    iter::from_fn(move || {
        let start = Some(input).filter(|it| !it.is_empty())?;
        let name = short(&mut input).and_then(text);
        let value = value(&mut input, whole, depth);
        Some((&start[..start.len() - input.len()], name.and_then(|name| Ok((name, value?)))))
    })
}

fn value(input: &mut &[u8], whole: &Bytes, depth: usize) -> Result<HeaderValue, Flaw> {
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
        b'S' => HeaderValue::String(whole.slice_ref(long(input)?)),
        b'x' => HeaderValue::Bytes(whole.slice_ref(long(input)?)),
        b'A' => {
            let mut items = nested(input, depth)?;
            let next = || (!items.is_empty()).then(|| value(&mut items, whole, depth + 1));
            HeaderValue::Array(iter::from_fn(next).collect::<Result<_, _>>()?)
        }
        b'F' => {
            let entries = entries(nested(input, depth)?, whole, depth + 1);
            HeaderValue::Table(entries.map(|(_, entry)| entry).collect::<Result<_, _>>()?)
        }
        _ => {
            // Its length is unknown, so nothing after it can be trusted.
            *input = &[];
            return Err(Flaw("of an unknown type"));
        }
    })
}

fn nested<'a>(input: &mut &'a [u8], depth: usize) -> Result<&'a [u8], Flaw> {
    let items = long(input)?;
    if depth < DEEPEST_NESTING { Ok(items) } else { Err(Flaw("nested too deep")) }
}

fn short<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Flaw> {
    let length = input.try_get_u8()?;
    input.split_off(..length.into()).ok_or(TRUNCATED)
}

fn long<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Flaw> {
    let length = input.try_get_u32()?;
    input.split_off(..length as usize).ok_or(TRUNCATED)
}

fn text(raw: &[u8]) -> Result<&str, Flaw> {
    std::str::from_utf8(raw).ok().filter(|_| !raw.contains(&0)).ok_or(NOT_TEXT)
}
