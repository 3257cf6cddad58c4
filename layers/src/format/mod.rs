//! The facts of the wire format that layers and whoever [drives](crate::driver) them must agree on.
//! An application needs none of this.

pub mod binary;
pub mod delay;
pub mod limits;
pub mod names;
pub mod trace;

mod clock;
mod labels;
mod repeatable;
mod topic;

pub use self::{
    clock::{epoch_millis, now},
    labels::ByRoute,
    repeatable::{make_repeatable, new_id},
    topic::topic_matches,
};
pub use crate::outcome::classify::describe;

/// The delivery mode of a message that outlives a restart of the broker.
pub const PERSISTENT: u8 = 2;
/// What stands in a reason where there is no error, or it has no text.
pub const NO_REASON: &str = "no reason given";
