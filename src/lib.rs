//! RabbitMQ message handling as tower middleware, with a shutdown that loses nothing.
//!
//! A [`Consumer`] feeds each delivery, as a [`Message`], to a tower service, and carries out the
//! [`Outcome`]. [`handler`](handler()) makes the service of an async function, and layers such as
//! [`RetryRungLayer`] wrap it. A [`Worker`] declares a queue and stacks the usual layers for you. A
//! [`Broker`] keeps the connections up, and one [`Shutdown`] drains it all. The [`guide`] goes task by task,
//! and the [`reference`](mod@reference) has the rest.
//!
//! ```no_run
//! use tower_rabbitmq::{BoxError, Json, prelude::*};
//!
//! async fn greet(Json(name): Json<String>) {
//!     println!("hello, {name}");
//! }
//!
//! #[tokio::main]
//! async fn main() -> Result<(), BoxError> {
//!     let broker = Broker::connect("amqp://localhost", &Shutdown::on_signal()?).await?;
//!     Worker::new("greetings", handler(greet)).run(&broker).await?;
//!     Ok(())
//! }
//! ```
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `amqp` | yes | RabbitMQ itself; without it only `memory://` connects |
//! | `tls` | yes | `amqps://`, with rustls |
//! | `http` | yes | [`Health`] as a tower HTTP service |
//! | `settings` | yes | `Settings`, from `ACEMQ_` variables or serde |
//! | `encrypted-keys` | | TLS client keys that have a password |
//! | `opentelemetry` | | W3C trace context on every message, and what your propagator adds |
//! | `protobuf` | | the `Protobuf` codec |
//! | `governor` | | `RateLimitByKeyLayer` |
//! | `compression` | | gzip and zstd [bodies](body) |
//! | `encryption` | | AES-GCM bodies |
//! | `object-store` | | a claim check in S3 and its kin; the one in a folder needs no feature |
//! | `simulation` | | the `simulation` module, which tests your worker under faults |
//! | `asyncapi` | | the `asyncapi` module, which describes workers to other teams |
//! | `inspect` | | the `inspect` module, for tools such as the `tower-rabbitmq` command |

#[cfg(feature = "asyncapi")]
pub mod asyncapi;
pub mod control;
pub mod credentials;
pub mod delay;
#[cfg(feature = "inspect")]
pub mod inspect;
pub mod memory;
pub mod prelude;
pub mod replay;
pub mod reply;
pub mod saga;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod stream;
pub mod topology;

mod backoff;
mod broker;
mod consumer;
#[cfg(feature = "settings")]
mod duration;
mod health;
mod link;
mod manual;
mod outbound;
mod publisher;
mod secret;
#[cfg(feature = "settings")]
mod settings;
mod supervisor;
mod telemetry;
mod transport;
mod watched;
mod wire;
mod worker;

#[cfg(feature = "protobuf")]
#[doc(inline)]
pub use tower_rabbitmq_layers::Protobuf;
#[cfg(feature = "governor")]
#[doc(inline)]
pub use tower_rabbitmq_layers::RateLimitByKeyLayer;
#[doc(no_inline)]
pub use tower_rabbitmq_layers::{BoxError, Bytes};
// What is left out serves only whoever drives a stack, or publishes a layer as a crate.
#[doc(inline)]
pub use tower_rabbitmq_layers::{
    CircuitBreakerLayer, ConcurrencyLimitByKeyLayer, Contract, DeadLetterLayer, DedupLayer,
    Degradation, Destination, DrainGuardLayer, Encode, Envelope, EnvelopeLayer, Extension,
    FromMessage, HeaderValue, Headers, Json, MarkedError, Message, MessageBuilder, Next,
    Observation, OrderByKeyLayer, Outcome, Outgoing, ParkLayer, Properties, PublishError,
    PublishErrorKind, RetryPolicy, RetryRungLayer, Router, SharedLimitLayer, Shutdown,
    ShutdownBuilder, ShutdownGuard, Source, Stack, State, Verdict, batch, body, breaker,
    dead_letter, dedup, drain_guard, envelope, extract, fatal, from_fn, handler, hooks, keyed,
    park, release_readiness, retry, retry_after, router, settle, shared_limit, slip, unreadable,
};

/// The clock by which the library dates messages.
pub mod format {
    pub use tower_rabbitmq_layers::format::now;
}

#[cfg(feature = "settings")]
pub use self::settings::Settings;
#[cfg(feature = "tls")]
pub use self::transport::amqp::Tls;
pub use self::{
    broker::{Broker, BrokerBuilder},
    consumer::Consumer,
    health::{Health, HealthReport, HealthStatus},
    link::{Blocked, Event, Events},
    manual::{guide, reference},
    publisher::Publisher,
    supervisor::Supervisor,
    topology::{Exchange, Queue, QueueStatus, Topology},
    transport::{
        ConnectionRole,
        memory::{MemoryBroker, PublishFault},
    },
    wire::{Error, ErrorKind, QueueReport, Report},
    worker::Worker,
};
