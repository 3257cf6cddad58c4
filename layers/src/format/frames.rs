//! How a body that is encrypted, or is a claim check, begins.

use super::Properties;

/// The content type of an encrypted body.
pub const ENCRYPTED_TYPE: &str = "application/vnd.acemq.encrypted";
/// The start of an encrypted body.
pub const ENCRYPTED: &[u8] = &[0xAE, 0x01];
/// The start of a claim check that holds its payload.
pub const INLINE: &[u8] = &[0xAC, 0x01, 0x00];
/// The start of a claim check that holds the key of its payload.
pub const STORED: &[u8] = &[0xAC, 0x01, 0x01];

/// An extension of a message whose body a layer has taken out of another, and so may begin with any bytes.
#[derive(Clone, Copy, Debug)]
pub struct Unpacked;

/// Whether the content type is [`ENCRYPTED_TYPE`], with any parameters.
pub fn has_encrypted_type(properties: &Properties) -> bool {
    let content_type = properties.content_type.as_deref().unwrap_or_default().trim_start();
    let start = content_type.get(..ENCRYPTED_TYPE.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(ENCRYPTED_TYPE))
}

/// Whether `body` begins as a claim check does.
pub fn starts_as_claim_check(body: &[u8]) -> bool {
    body.starts_with(INLINE) || body.starts_with(STORED)
}

/// For a body that could not be read: the layer that should have had it first, if it shows one.
pub fn missing_layer(body: &[u8]) -> Option<&'static str> {
    if starts_as_claim_check(body) {
        Some("the body is a claim check, so a ClaimCheckLayer must stand further out")
    } else if body.starts_with(ENCRYPTED) {
        Some("the body is encrypted, so an EncryptionLayer must stand further out")
    } else {
        None
    }
}

/// Whether the body is a frame, and no payload. Two bytes are too few to tell ciphertext by, so that takes
/// its content type too.
pub(crate) fn is_still_framed(body: &[u8], properties: &Properties, is_unpacked: bool) -> bool {
    (starts_as_claim_check(body) && !is_unpacked)
        || (body.starts_with(ENCRYPTED) && has_encrypted_type(properties))
}
