//! How to tell from a message which steps it has been through.

use crate::Outgoing;
pub(super) use crate::format::frames::*;

/// A payload may begin with the bytes of a frame, and would be taken for one if it went out unframed.
/// So a publisher goes by this header to know its own work. Readers do not need it.
pub(super) const FRAMED_HEADER: &str = "tower-rabbitmq-claim-check";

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
