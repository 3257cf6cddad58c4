//! How a key finds its partition. `docs/order.md` states this for publishers in other languages.
//!
//! A publisher knows only the key's slot. The slots are dealt out to the partitions by the bindings, so
//! no publisher can be wrong about their number. The slot is a second routing key, in the header `BCC`,
//! because a headers exchange would look through all of the broker's bindings for each message.

use super::{HeaderValue, Headers};

/// The CRC-32 of the key, as an integer. Modulo [`SLOTS`], it is the slot.
pub const KEY_HASH: &str = "tower-rabbitmq-key-hash";
/// It has many divisors, and each of those is a number of partitions that get equal shares.
pub const SLOTS: u8 = 96;

/// It has so many words that no `*.*` of a topic exchange matches it.
const SLOT_PREFIX: &str = "tower-rabbitmq.the.slot.of.its.key.is.";
pub(crate) const MORE_ROUTING_KEYS: &str = "BCC";

/// The routing key of a slot.
pub fn routing_key(slot: u8) -> String {
    format!("{SLOT_PREFIX}{slot}")
}

/// The slot of a message that has a key.
pub fn slot_of(headers: &Headers) -> Option<u8> {
    u8::try_from(headers.get(KEY_HASH)?.as_i64()?.rem_euclid(SLOTS.into())).ok()
}

pub(crate) fn mark(headers: &mut Headers, key: &str) {
    mark_with_hash(headers, crc32fast::hash(key.as_bytes()).into());
}

/// Has a message go where the key with this hash does.
pub fn mark_with_hash(headers: &mut Headers, hash: i64) {
    headers.insert(KEY_HASH, hash);
    let slot = slot_of(headers).map(|slot| HeaderValue::from(routing_key(slot)));
    let is_a_slot =
        |key: &HeaderValue| key.as_str().is_some_and(|key| key.starts_with(SLOT_PREFIX));
    match headers.get_mut(MORE_ROUTING_KEYS) {
        Some(HeaderValue::Array(keys)) => {
            keys.retain(|key| !is_a_slot(key));
            keys.extend(slot);
        }
        // Sending refuses one that is no array.
        Some(_) => {}
        None => drop(headers.insert(MORE_ROUTING_KEYS, Vec::from_iter(slot))),
    }
}
