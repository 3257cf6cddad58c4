//! How a key finds its partition. `docs/order.md` states this for publishers in other languages.
//!
//! A publisher knows only the key's slot. The slots are dealt out to the partitions by the bindings, so
//! no publisher can be wrong about their number.

use super::Headers;

/// The CRC-32 of the key, as an integer.
pub const KEY_HASH: &str = "tower-rabbitmq-key-hash";
/// That hash modulo [`SLOTS`].
pub const SLOT: &str = "tower-rabbitmq-slot";
/// It has many divisors, and each of those is a number of partitions that get equal shares.
pub const SLOTS: u8 = 96;

pub(crate) fn mark(headers: &mut Headers, key: &str) {
    let hash = i64::from(crc32fast::hash(key.as_bytes()));
    headers.insert(KEY_HASH, hash);
    headers.insert(SLOT, hash % i64::from(SLOTS));
}
