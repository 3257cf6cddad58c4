//! RabbitMQ message handling as tower middleware.

pub mod replay;

mod backoff;
mod broker;
mod consumer;
#[cfg(feature = "settings")]
mod duration;
mod error;
mod health;
mod publisher;
mod secret;
#[cfg(feature = "settings")]
mod settings;
mod supervisor;
mod telemetry;
mod topology;
mod transport;
mod watched;
mod wire;

use tower_rabbitmq_layers::__private as private;
#[doc(inline)]
pub use tower_rabbitmq_layers::*;

/// For the command, so that it reads durations as the settings do. Not covered by semver.
#[cfg(feature = "settings")]
#[doc(hidden)]
pub use self::duration::parse_duration as __parse_duration;
#[cfg(feature = "settings")]
pub use self::settings::Settings;
#[cfg(feature = "tls")]
pub use self::transport::amqp::Tls;
pub use self::{
    broker::{Blocked, Broker, BrokerBuilder, ConnectionRole, Event, Events},
    consumer::{Consumer, QueueReport, Report},
    error::{Error, ErrorKind},
    health::{Health, HealthReport, HealthStatus},
    publisher::{Outgoing, PublishError, PublishErrorKind, Publisher},
    supervisor::Supervisor,
    topology::{Exchange, Queue, QueueStatus, Topology},
    transport::memory::{MemoryBroker, PublishFault},
};

/// Property tests run the same cases every time, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        Config { rng_seed: RngSeed::Fixed(1), ..config }
    } else {
        config
    }
}
