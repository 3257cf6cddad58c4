//! RabbitMQ message handling as tower middleware, with a shutdown that loses nothing.
//!
//! A [`Consumer`] feeds each delivery, as a [`Message`], to a tower service, and carries out the
//! [`Outcome`]. [`handler`](handler()) makes the service of an async function, and layers such as
//! [`RetryRungLayer`] wrap it. A [`Worker`] declares a queue and stacks the usual layers for you. A
//! [`Broker`] keeps the connections up, and one [`Shutdown`] drains it all. The [`guide`] is the manual.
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
//! | `opentelemetry` | | W3C trace context on every message, and what your propagator adds |
//! | `protobuf` | | the `Protobuf` codec |
//! | `governor` | | `RateLimitByKeyLayer` |
//! | `compression` | | gzip and zstd [bodies](body) |
//! | `encryption` | | AES-GCM bodies |
//! | `object-store` | | a claim check in S3 and its kin; the one in a folder needs no feature |
//! | `simulation` | | the `simulation` module, which tests your worker under faults |
//! | `cli` | | the `tower-rabbitmq` command |

pub mod control;
pub mod credentials;
pub mod delay;
pub mod guide;
pub mod memory;
pub mod prelude;
pub mod replay;
pub mod reply;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod stream;
pub mod topology;

mod backoff;
mod broker;
mod consumer;
#[cfg(feature = "cli")]
mod doctor;
#[cfg(feature = "settings")]
mod duration;
mod hand_over;
mod health;
mod link;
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

#[doc(inline)]
pub use tower_rabbitmq_layers::*;

/// For the command. Not covered by semver.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod __doctor {
    pub use crate::doctor::{Diagnosis, Doctor, Finding, Severity, Whereabouts};
}

/// For the command, so that it reads durations as the settings do. Not covered by semver.
#[cfg(feature = "settings")]
#[doc(hidden)]
pub use self::duration::parse_duration as __parse_duration;
#[cfg(feature = "settings")]
pub use self::settings::Settings;
#[cfg(feature = "tls")]
pub use self::transport::amqp::Tls;
pub use self::{
    broker::{Broker, BrokerBuilder},
    consumer::Consumer,
    health::{Health, HealthReport, HealthStatus},
    link::{Blocked, Event, Events},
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
