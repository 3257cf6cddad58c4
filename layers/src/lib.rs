//! The request, the response and the layers of `tower-rabbitmq`, without an AMQP client.
//!
//! Depend on this crate to publish a layer of your own. Applications use `tower-rabbitmq`, which
//! re-exports what they need of it.
//!
//! A stack is any `Service<`[`Message`]`>` whose response converts into an [`Outcome`] and whose
//! error converts into a [`BoxError`]. Layers decide; the consumer settles.
//!
//! ```
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_rabbitmq_layers::*;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let stack = ServiceBuilder::new()
//!     .layer(RetryRungLayer::new(RetryPolicy::fixed(3, Duration::from_secs(60))))
//!     .service(handler(|| async { Err::<(), _>("the database is away") }));
//!
//! let outcome = stack.oneshot(Message::builder().build()).await?;
//! assert_eq!(outcome.destination(), Some(&Destination::Rung(Duration::from_secs(60))));
//! # Ok(()) }
//! ```

pub mod batch;
pub mod body;
pub mod breaker;
pub mod dead_letter;
pub mod dedup;
pub mod drain_guard;
pub mod driver;
pub mod envelope;
pub mod extract;
pub mod format;
pub mod from_fn;
pub mod handler;
pub mod hooks;
pub mod keyed;
pub mod park;
pub mod placement;
pub mod reply;
pub mod retry;
pub mod router;
pub mod settle;
pub mod shared_limit;
pub mod slip;

mod accessors;
mod caller;
mod codec;
mod decide;
mod dispatch;
mod error;
mod message;
mod outcome;
mod outgoing;
mod shutdown;
mod stack;
mod turns;
mod verdict;

#[doc(no_inline)]
pub use {bytes::Bytes, tower::BoxError};

#[cfg(feature = "protobuf")]
pub use self::codec::Protobuf;
#[cfg(feature = "governor")]
pub use self::keyed::RateLimitByKeyLayer;
pub use self::{
    batch::batch,
    breaker::CircuitBreakerLayer,
    codec::{Contract, Encode, Json},
    dead_letter::DeadLetterLayer,
    dedup::DedupLayer,
    drain_guard::DrainGuardLayer,
    envelope::EnvelopeLayer,
    error::{
        MarkedError, PublishError, PublishErrorKind, catch_panic, fatal, quotes_no_body,
        retry_after, unreadable,
    },
    extract::{Extension, FromMessage, State},
    format::{HeaderValue, Headers, Properties},
    from_fn::{Next, from_fn},
    handler::handler,
    keyed::{ConcurrencyLimitByKeyLayer, OrderByKeyLayer},
    message::{Degradation, Envelope, Message, MessageBuilder, Observation, Source},
    outcome::{Destination, Duplicate, Outcome},
    outgoing::Outgoing,
    park::ParkLayer,
    retry::{RetryPolicy, RetryRungLayer},
    router::Router,
    shared_limit::SharedLimitLayer,
    shutdown::{Shutdown, ShutdownBuilder, ShutdownGuard},
    stack::{Stack, release_readiness},
    verdict::Verdict,
};
