//! Messages that are delivered later, with no plugin. The [reference](crate::reference::delays) has the limits.
//!
//! [`Outgoing::delay`](crate::Outgoing::delay) and [`deliver_at`](crate::Outgoing::deliver_at) send a
//! message to the [delay queues](crate::Topology::delay_queues). A [`Relay`] moves it from one of them
//! to the next, and publishes it to its target when it is due. A worker or a supervisor runs one if its
//! broker has declared those queues.
//!
//! ```
//! use std::time::Duration;
//! use tower_rabbitmq::{BoxError, Json, prelude::*};
//!
//! async fn run(broker: Broker) -> Result<(), BoxError> {
//!     broker.declare(Topology::new().delay_queues().queue("reminders")).await?;
//!     let reminder = Outgoing::to_queue("reminders", Json(7)).delay(Duration::from_secs(3600));
//!     broker.publisher().send(reminder).await?;
//!
//!     Worker::new("reminders", handler(|Json(_): Json<u32>| async {})).run(&broker).await?;
//!     Ok(())
//! }
//! ```

mod delayed;
mod run;
mod step;
mod targets;

use std::{
    convert::Infallible,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::Service;
use tower_rabbitmq_layers::{Message, Outcome, format::delay};

use self::targets::Targets;
use crate::{
    broker::Broker,
    consumer::Consumer,
    telemetry::DelayMetrics,
    topology::{SideQueues, delay_queues},
};

/// The queue that delayed messages are published to, and that a [`Relay`] consumes.
pub const QUEUE: &str = delay::QUEUE;

/// Each message takes a slot for one confirm, so the prefetch sets how many a relay moves a second.
const PREFETCH: u16 = 256;

/// The stack that moves delayed messages on, and delivers those that are due. A process that only relays runs it
/// on its [`consumer`](Self::consumer). Any number can run at once.
///
/// It needs no layers. It never reads a body, and acks a message only once the next queue has confirmed
/// it. If the future of a call is dropped, that copy may still arrive.
#[derive(Clone)]
pub struct Relay(Arc<RelayInner>);

struct RelayInner {
    broker: Broker,
    side: SideQueues,
    targets: Targets,
    metrics: DelayMetrics,
    /// Many messages find a queue missing at once, and one of them declares it.
    declaring: tokio::sync::Mutex<()>,
}

impl Relay {
    /// A relay that publishes through `broker`, and so with its login.
    pub fn new(broker: &Broker) -> Self {
        Self(Arc::new(RelayInner {
            broker: broker.clone(),
            side: delay_queues::side_queues(),
            targets: Targets::default(),
            metrics: DelayMetrics::default(),
            declaring: tokio::sync::Mutex::default(),
        }))
    }

    /// A consumer of [`QUEUE`] to run it on, with a prefetch of 256. It declares nothing.
    pub fn consumer(&self) -> Consumer {
        Consumer::new(&self.0.broker, QUEUE)
            .side_names(self.0.side.names.clone())
            .declare(false)
            .parking_no_culprit()
            .accept_replies(true)
            .prefetch(PREFETCH)
    }
}

impl Service<Message> for Relay {
    type Response = Outcome;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Outcome, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let relay = self.0.clone();
        async move { Ok(run::run(&relay, &message).await) }.boxed()
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("broker", &self.0.broker).finish_non_exhaustive()
    }
}
