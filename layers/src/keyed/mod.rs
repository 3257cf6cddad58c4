//! Order and limits by a key that you compute from the message, such as a customer or a host.
//!
//! These layers are always ready, since the next message may have another key. They clone the inner
//! service for each message, and ready it when that message's turn comes. Their memory grows with
//! the keys in use, not with the keys seen.

mod concurrency;
mod order;
#[cfg(feature = "governor")]
mod rate;

#[cfg(feature = "governor")]
pub use self::rate::{RateLimitByKey, RateLimitByKeyLayer};
pub use self::{
    concurrency::{ConcurrencyLimitByKey, ConcurrencyLimitByKeyLayer},
    order::{OrderByKey, OrderByKeyLayer},
};

type KeyOf<K> = std::sync::Arc<dyn Fn(&crate::Message) -> K + Send + Sync>;
