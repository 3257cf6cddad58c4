//! What deduplication takes for the same message.

use crate::{Message, format::hash_of};

/// A hash in hex, and a colon.
const PREFIX_LENGTH: usize = 33;

/// An id is unique only within its virtual host and its type, since a payment and its refund may share
/// one. The `type` property counts too, for a producer whose type no layer has read. The store adds the queue.
pub(super) fn of_id(message: &Message) -> String {
    let kind = message.properties().kind.as_deref().unwrap_or_default();
    qualified(message, &[message.envelope().message_type(), kind], message.envelope().id())
}

/// The user has said what makes a message the same, within its virtual host.
pub(super) fn of_choice(message: &Message, key: &str) -> String {
    qualified(message, &[], key)
}

fn qualified(message: &Message, kinds: &[&str], key: &str) -> String {
    let parts = [message.source().virtual_host()].into_iter().chain(kinds.iter().copied());
    format!("{:032x}:{key}", hash_of(0, &parts.map(str::as_bytes).collect::<Vec<_>>()))
}

/// The message's own id or [key](super::DedupLayer::key), without the hash of its virtual host and type that
/// is in front of it when a store is asked. Version 0.1 recorded messages under this.
pub fn unqualified(key: &str) -> &str {
    match key.split_at_checked(PREFIX_LENGTH) {
        Some((prefix, own)) if prefix.ends_with(':') => own,
        _ => key,
    }
}
