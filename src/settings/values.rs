//! Values as people write them, in a variable or in a file.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;

use crate::duration::parse_duration;

#[derive(Clone, Copy, Debug)]
pub(super) struct Seconds(pub(super) Duration);

impl Seconds {
    pub(super) const fn new(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Not the parser's own words, since those quote the value.
        let refusal = |_| D::Error::custom("it is not a duration such as 20, 20s, 1m 30s or PT20S");
        parse_duration(&text(deserializer)?).map(Self).map_err(refusal)
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub(super) usize);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = text(deserializer)?;
        // With no unit, a dot may mark thousands.
        let is_ambiguous = text.contains('.') && text.trim().parse::<f64>().is_ok();
        let size = text.trim().parse::<ByteSize>().ok().filter(|_| !is_ambiguous);
        size.and_then(|size| usize::try_from(size.as_u64()).ok())
            .filter(|&bytes| bytes > 0)
            .map(Self)
            .ok_or_else(|| D::Error::custom("it is not a size such as 16777216 or 16MiB"))
    }
}

/// A string, or a number as it was written.
fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A list, or JSON text that holds one.
pub(super) fn list<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => serde_json::from_str(&text),
        other => serde_json::from_value(other),
    }
    .map_err(D::Error::custom)
}

/// One of a few words, in any case, with `_` or `-`.
pub(super) fn word<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    let word = String::deserialize(deserializer)?.to_lowercase().replace('_', "-");
    serde_json::from_value(word.into()).map_err(D::Error::custom)
}

pub(super) fn only_true<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(), D::Error> {
    bool::deserialize(deserializer)?
        .then_some(())
        .ok_or_else(|| D::Error::custom("confirms cannot be turned off"))
}

pub(super) fn http_status<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u16, D::Error> {
    let status = u16::deserialize(deserializer)?;
    (200..600)
        .contains(&status)
        .then_some(status)
        .ok_or_else(|| D::Error::custom("an HTTP status is from 200 to 599"))
}
