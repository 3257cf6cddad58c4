//! Reads AMQP field tables off the wire. Most handlers ask for no header, and the consumer for few. So a
//! table of plain values is only checked, and is decoded when a caller borrows a value, lists it or changes it.

use std::iter;

use bytes::{Buf, Bytes, TryGetError};

use super::{HeaderValue, Headers, limits::DEEPEST_NESTING};

/// Why a part cannot be read, or could not be sent again.
#[derive(Clone, Copy, Debug)]
pub struct Flaw(pub &'static str);

/// That of a name or a property that is not text.
pub const NOT_TEXT: Flaw = Flaw("not UTF-8, or holds a NUL");
const TRUNCATED: Flaw = Flaw("cut short");

impl From<TryGetError> for Flaw {
    fn from(_: TryGetError) -> Self {
        TRUNCATED
    }
}

/// The entries of `table` that can be read. The others are given as their bytes, with the last flaw.
pub fn read(table: &Bytes) -> (Headers, Option<(Bytes, Flaw)>) {
    if let Some(plain) = PlainTable::check(table) {
        return (Headers::undecoded(plain), None);
    }
    let (mut unread, mut last_flaw) = (Vec::new(), None);
    let readable = entries(table, table, 0).filter_map(|(raw, entry)| {
        let set_aside = |flaw| {
            unread.extend_from_slice(raw);
            last_flaw = Some(flaw);
        };
        entry.map_err(set_aside).ok()
    });
    (readable.collect(), last_flaw.map(|flaw| (unread.into(), flaw)))
}

/// Room for an envelope, a trace context and a few more.
const MOST_PLAIN_ENTRIES: usize = 16;

/// A small table whose entries all have ASCII names, and values that are not nested and can have no flaw.
pub(super) struct PlainTable {
    bytes: Bytes,
    /// For each entry, the length of its name and where it starts.
    index: [(u8, u16); MOST_PLAIN_ENTRIES],
    count: usize,
}

impl PlainTable {
    fn check(bytes: &Bytes) -> Option<Self> {
        let (mut input, mut index, mut count) = (&bytes[..], [(0, 0); MOST_PLAIN_ENTRIES], 0);
        while let Some(&name_length) = input.first() {
            *index.get_mut(count)? = (name_length, (bytes.len() - input.len()).try_into().ok()?);
            count += 1;
            let (name, _) = plain_entry(&mut input)?;
            if !name.is_ascii() || name.contains(&0) {
                return None;
            }
        }
        Some(Self { bytes: bytes.clone(), index, count })
    }

    /// The value under `name`, with its type in front. Of several, the last counts.
    fn find(&self, name: &str) -> Option<&[u8]> {
        let alike = self.index[..self.count]
            .iter()
            .filter(|(length, _)| usize::from(*length) == name.len());
        let mut entries = alike.map(|&(_, start)| &self.bytes[start.into()..]);
        let mut entry = entries.rfind(|entry| entry[1..].starts_with(name.as_bytes()))?;
        plain_entry(&mut entry).map(|(_, value)| value)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        match self.find(name)? {
            [b'S' | b'x', _, _, _, _, text @ ..] => std::str::from_utf8(text).ok(),
            _ => None,
        }
    }

    pub(super) fn value(&self, name: &str) -> Option<HeaderValue> {
        value(&mut self.find(name)?, &self.bytes, 0).ok()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, HeaderValue)> {
        entries(&self.bytes, &self.bytes, 0).filter_map(|(_, entry)| entry.ok())
    }
}

fn plain_entry<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let name = short(input).ok()?;
    let length = match **input {
        [b'S' | b'x', a, b, c, d, ..] => {
            (u32::from_be_bytes([a, b, c, d]) as usize).checked_add(5)?
        }
        [b'I' | b'i', ..] => 5,
        [b'l' | b'L' | b'T', ..] => 9,
        [b's' | b'U' | b'u', ..] => 3,
        [b't' | b'b' | b'B', ..] => 2,
        _ => return None,
    };
    Some((name, input.split_off(..length)?))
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

/// Takes bytes that have one of length in front.
///
/// # Errors
/// If they are cut short.
pub fn short<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Flaw> {
    let length = input.try_get_u8()?;
    input.split_off(..length.into()).ok_or(TRUNCATED)
}

/// Takes bytes that have four of length in front.
///
/// # Errors
/// If they are cut short.
pub fn long<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Flaw> {
    let length = input.try_get_u32()?;
    input.split_off(..length as usize).ok_or(TRUNCATED)
}

/// The text of a name or a property.
///
/// # Errors
/// [`NOT_TEXT`].
pub fn text(raw: &[u8]) -> Result<&str, Flaw> {
    std::str::from_utf8(raw).ok().filter(|_| !raw.contains(&0)).ok_or(NOT_TEXT)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Few names, so that some come twice; and values of each type, of which some are cut short.
    fn any_table() -> impl Strategy<Value = Vec<u8>> {
        let text = ("[Sx]", prop::collection::vec(prop::sample::select(&b"17 a\0\xff"[..]), 0..4))
            .prop_map(|(kind, text)| {
                [kind.as_bytes(), &[0, 0, 0, text.len() as u8], &text].concat()
            });
        let sizes = [("tbB", 1), ("sUu", 2), ("Iif", 4), ("lLTd", 8), ("VI", 0)];
        let number =
            (prop::sample::select(sizes.to_vec()), any::<prop::sample::Index>(), any::<[u8; 8]>())
                .prop_map(|((kinds, size), which, bytes)| {
                    [&[*which.get(kinds.as_bytes())], &bytes[..size]].concat()
                });
        let name = prop_oneof![20 => "[ab]{0,2}", 1 => "[é\0]"];
        let entry = (name, prop_oneof![3 => text, 1 => number])
            .prop_map(|(name, value)| [&[name.len() as u8], name.as_bytes(), &value].concat());
        prop::collection::vec(entry, 0..20).prop_map(|entries| entries.concat())
    }

    proptest! {
        #[test]
        fn a_table_that_is_only_checked_answers_as_a_decoded_one(table in any_table()) {
            let table = Bytes::from(table);
            let all: Vec<_> = entries(&table, &table, 0).map(|(_, entry)| entry.ok()).collect();
            let decoded = Headers::from_iter(all.iter().flatten().cloned());
            let (headers, unread) = read(&table);
            prop_assert_eq!(unread.is_some(), all.contains(&None));
            for name in ["", "a", "b", "aa", "ab", "ba", "bb", "é"] {
                prop_assert_eq!(headers.contains_key(name), decoded.contains_key(name));
                prop_assert_eq!(headers.text(name), decoded.text(name));
                prop_assert_eq!(headers.integer(name), decoded.integer(name));
            }
            let (mut changed, mut expected) = (headers.clone(), decoded.clone());
            prop_assert_eq!(changed.remove("a"), expected.remove("a"));
            prop_assert_eq!((changed, headers), (expected, decoded));
        }
    }

    #[test]
    fn asking_for_text_a_number_or_what_is_missing_decodes_nothing() {
        let (mut headers, _) = read(&Bytes::from_static(b"\x01aS\0\0\0\x02hi\x01bI\0\0\0\x07"));
        assert_eq!((headers.text("a"), headers.integer("b")), (Some("hi"), Some(7)));
        assert!(headers.get("c").is_none() && headers.remove("c").is_none());
        assert!(headers.as_bytes().is_some());
        assert!(headers.get("a").is_some() && headers.as_bytes().is_none());
    }
}
