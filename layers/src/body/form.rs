//! How to tell from a message which steps it has been through.

use crate::{Message, Outgoing, Properties};

pub(super) const ENCRYPTED_TYPE: &str = "application/vnd.acemq.encrypted";
pub(super) const ENCRYPTED: &[u8] = &[0xAE, 0x01];
pub(super) const INLINE: &[u8] = &[0xAC, 0x01, 0x00];
pub(super) const STORED: &[u8] = &[0xAC, 0x01, 0x01];

/// A payload may begin with the bytes of a frame, and would be taken for one if it went out unframed.
/// So a publisher goes by this header to know its own work. Readers do not need it.
pub(super) const FRAMED_HEADER: &str = "tower-rabbitmq-claim-check";

pub(super) fn has_encrypted_type(properties: &Properties) -> bool {
    let content_type = properties.content_type.as_deref().unwrap_or_default().trim_start();
    let start = content_type.get(..ENCRYPTED_TYPE.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(ENCRYPTED_TYPE))
}

pub(super) fn starts_as_claim_check(body: &[u8]) -> bool {
    body.starts_with(INLINE) || body.starts_with(STORED)
}

pub(super) fn is_claim_checked(outgoing: &Outgoing) -> bool {
    let properties = outgoing.properties();
    // An encrypted payload has a start of its own, so there the frame leaves no doubt.
    let is_ours = properties.headers.contains_key(FRAMED_HEADER) || has_encrypted_type(properties);
    is_ours && starts_as_claim_check(outgoing.body())
}

pub(super) fn is_encrypted(outgoing: &Outgoing) -> bool {
    let body = outgoing.body();
    has_encrypted_type(outgoing.properties())
        && (body.starts_with(ENCRYPTED) || starts_as_claim_check(body))
}

/// For a body that could not be read: the layer that should have had it first, if it shows one.
pub(crate) fn missing_layer(body: &[u8]) -> Option<&'static str> {
    if starts_as_claim_check(body) {
        Some("the body is a claim check, so a ClaimCheckLayer must stand further out")
    } else if body.starts_with(ENCRYPTED) {
        Some("the body is encrypted, so an EncryptionLayer must stand further out")
    } else {
        None
    }
}

/// Marks a message whose body a layer has taken out of another.
#[derive(Clone, Copy)]
pub(super) struct Unpacked;

/// Whether the body is a frame, and no payload. What a layer has unpacked may begin with any bytes, and
/// two bytes are too few to tell ciphertext by, so that takes its content type too.
pub(crate) fn is_still_framed(message: &Message) -> bool {
    let body = message.body();
    (starts_as_claim_check(body) && message.extension::<Unpacked>().is_none())
        || (body.starts_with(ENCRYPTED) && has_encrypted_type(message.properties()))
}
