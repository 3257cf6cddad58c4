use std::{borrow::Cow, collections::BTreeMap};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::format::{binary, names::intern};

/// An AMQP field table: a message's headers, or a queue's arguments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Headers(BTreeMap<Cow<'static, str>, HeaderValue>);

impl Headers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The value under `name`.
    pub fn get(&self, name: &str) -> Option<&HeaderValue> {
        self.0.get(name)
    }

    /// Sets `name`, and returns the value that it had.
    pub fn insert(
        &mut self,
        name: impl AsRef<str>,
        value: impl Into<HeaderValue>,
    ) -> Option<HeaderValue> {
        self.0.insert(intern(name.as_ref()), value.into())
    }

    /// Removes `name`, and returns the value that it had.
    pub fn remove(&mut self, name: &str) -> Option<HeaderValue> {
        self.0.remove(name)
    }

    /// Keeps the entries for which `keep` is true.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &HeaderValue) -> bool) {
        self.0.retain(|name, value| keep(name, value));
    }

    /// The entries, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &HeaderValue)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<K: AsRef<str>, V: Into<HeaderValue>> FromIterator<(K, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self(
            entries
                .into_iter()
                .map(|(name, value)| (intern(name.as_ref()), value.into()))
                .collect(),
        )
    }
}

/// A header's value. There is a variant for each type that RabbitMQ carries, so a message that is
/// forwarded keeps its headers bit for bit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the numbers are named for their types")]
pub enum HeaderValue {
    /// No value.
    Void,
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    /// `value` divided by ten to the power of `scale`.
    Decimal {
        scale: u8,
        value: u32,
    },
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    /// A long string, which AMQP does not require to be UTF-8.
    String(#[serde(with = "binary")] Bytes),
    /// A byte array.
    Bytes(#[serde(with = "binary")] Bytes),
    /// A list of values.
    Array(Vec<HeaderValue>),
    /// A nested table.
    Table(Headers),
}

impl HeaderValue {
    /// The text of a string or a byte array, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(bytes) | Self::Bytes(bytes) => std::str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// The value of an integer of any width, or of a decimal number in text.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::I8(n) => Some(n.into()),
            Self::U8(n) => Some(n.into()),
            Self::I16(n) => Some(n.into()),
            Self::U16(n) => Some(n.into()),
            Self::I32(n) => Some(n.into()),
            Self::U32(n) => Some(n.into()),
            Self::I64(n) => Some(n),
            _ => self.as_str()?.trim().parse().ok(),
        }
    }
}

macro_rules! header_value_from {
    ($($variant:ident($from:ty)),*) => {$(
        impl From<$from> for HeaderValue {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

header_value_from!(
    Bool(bool),
    I32(i32),
    U32(u32),
    I64(i64),
    F64(f64),
    String(String),
    Bytes(Bytes),
    Array(Vec<HeaderValue>),
    Table(Headers)
);

impl From<&str> for HeaderValue {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}
