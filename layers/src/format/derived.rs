//! Ids that follow from other values, so that they are the same in every run.

use uuid::{Uuid, Version};

/// An id that only these `parts` give under this `parent`. It is a UUID of version 8, by which it is
/// known for ours.
pub fn derived_id(parent: u128, parts: &[&[u8]]) -> Uuid {
    // One part at a time, so that no two lists run together to the same bytes.
    let hash = parts.iter().fold(Uuid::from_u128(parent), |hash, part| Uuid::new_v5(&hash, part));
    Uuid::new_v8(hash.into_bytes())
}

pub(crate) fn is_derived_id(id: &str) -> bool {
    Uuid::try_parse(id).is_ok_and(|id| id.get_version() == Some(Version::Custom))
}
