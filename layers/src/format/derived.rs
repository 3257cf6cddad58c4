//! Ids that follow from other values, so that they are the same in every run.

use uuid::Uuid;

/// A hash that only these `parts` give under this `parent`.
pub fn hash_of(parent: u128, parts: &[&[u8]]) -> u128 {
    // One part at a time, so that no two lists run together to the same bytes.
    parts.iter().fold(Uuid::from_u128(parent), |hash, part| Uuid::new_v5(&hash, part)).as_u128()
}

/// The id of a message that the one with the id `cause` has led to. Its last 32 bits follow from the
/// others and from `cause`. So it is known for ours, and not once a handler has reused it.
pub(crate) fn derived_id(hash: u128, cause: &str) -> Uuid {
    const CHECK: u128 = 0xffff_ffff;
    let head = Uuid::new_v8(hash.to_be_bytes()).as_u128() & !CHECK;
    Uuid::from_u128(head | (hash_of(head, &[cause.as_bytes()]) & CHECK))
}

pub(crate) fn is_derived_id(id: &str, cause: &str) -> bool {
    Uuid::try_parse(id).is_ok_and(|id| derived_id(id.as_u128(), cause) == id)
}
