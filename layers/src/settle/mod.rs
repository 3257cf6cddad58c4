//! How a delivery ends, and how a layer can run it again without ending it.

mod conclusion;
mod early;
mod in_place;
pub(crate) mod plan;

pub(crate) use self::conclusion::conclude;
pub use self::in_place::run_in_place;
pub use crate::verdict::Settlement;
