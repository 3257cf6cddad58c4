use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Headers, binary};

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
