//! The facts of the wire format that layers and whoever [drives](crate::driver) them must agree on.
//! An application needs none of this but [`now`].

pub mod binary;
pub mod delay;
pub mod frames;
pub mod limits;
pub mod names;
pub mod partition;
pub mod table;
pub mod trace;

mod clock;
mod derived;
mod header_value;
mod headers;
mod labels;
mod properties;
#[cfg(feature = "simulation")]
mod repeatable;
mod topic;

pub(crate) use self::derived::{derived_id, is_derived_id};
#[cfg(feature = "simulation")]
pub use self::repeatable::make_repeatable;
pub use self::{
    clock::{epoch_millis, now},
    derived::hash_of,
    labels::ByRoute,
    topic::topic_matches,
};
pub use self::{header_value::HeaderValue, headers::Headers, properties::Properties};
pub use crate::error::{NO_REASON, describe};

/// The delivery mode of a message that outlives a restart of the broker.
pub const PERSISTENT: u8 = 2;

/// A random id, for a message or a queue. In a simulation it follows from the seed.
pub fn new_id() -> uuid::Uuid {
    #[cfg(feature = "simulation")]
    if let Some(id) = repeatable::id() {
        return id;
    }
    uuid::Uuid::new_v4()
}
