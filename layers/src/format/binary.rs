//! Bytes for serde: a plain string where they are UTF-8, else `{"base64": "…"}`.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = r#"expected a string or {"base64": "…"}"#)]
enum Form {
    Text(String),
    Binary { base64: String },
}

/// Writes the bytes.
///
/// # Errors
/// The serializer's.
pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
    match std::str::from_utf8(bytes) {
        Ok(text) => serializer.serialize_str(text),
        Err(_) => Form::Binary { base64: STANDARD.encode(bytes) }.serialize(serializer),
    }
}

/// Reads the bytes.
///
/// # Errors
/// If they are in neither form.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    match Form::deserialize(deserializer)? {
        Form::Text(text) => Ok(text.into()),
        Form::Binary { base64 } => STANDARD
            .decode(base64)
            .map(Bytes::from)
            .map_err(|error| D::Error::custom(format_args!("bad base64: {error}"))),
    }
}
