//! What a worker needs, and nothing whose name axum also uses.
//!
//! That leaves out [`Json`](crate::Json), [`State`](crate::State), [`Extension`](crate::Extension),
//! [`Router`](crate::Router), [`from_fn`](crate::from_fn()), [`Next`](crate::Next),
//! [`Bytes`](crate::Bytes), [`BoxError`](crate::BoxError) and [`Error`](crate::Error). Import those by name.
//!
//! ```
//! use tower_rabbitmq::{Json, prelude::*};
//!
//! async fn place_order(Json(quantity): Json<u32>) -> Outcome {
//!     if quantity == 0 { Outcome::reject("nothing was ordered") } else { Outcome::ack() }
//! }
//!
//! fn stack() -> impl Stack {
//!     tower::ServiceBuilder::new().layer(DeadLetterLayer::new()).service(handler(place_order))
//! }
//! ```

// By their full paths, so that the modules of the same names stay out: axum has a `handler` module.
#[doc(no_inline)]
pub use tower_rabbitmq_layers::{
    CircuitBreakerLayer, Contract, DeadLetterLayer, DedupLayer, DrainGuardLayer, Envelope,
    EnvelopeLayer, Message, Outcome, Outgoing, ParkLayer, RetryPolicy, RetryRungLayer, Shutdown,
    Stack, Verdict,
    batch::{batch, batch_with_state},
    fatal,
    handler::handler,
    retry_after, unreadable,
};

#[doc(no_inline)]
pub use crate::{
    broker::Broker,
    consumer::Consumer,
    health::Health,
    publisher::Publisher,
    supervisor::Supervisor,
    topology::{Exchange, Queue, Topology},
    worker::Worker,
};
