//! Delayed publishing.

#[path = "../support/mod.rs"]
mod support;

mod building;
mod faults;
mod format;
mod processes;
mod supervised;
mod targets;
mod timing;

use std::time::{Duration, SystemTime};

use support::*;
use tokio::sync::mpsc;
use tower_rabbitmq::{delay::Relay, format::now, *};

const OVERDUE: &str = "tower-rabbitmq.delay.overdue";
const PARKED: &str = "tower-rabbitmq.delay.parked";
const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
const HOUR: Duration = secs(3600);
const DAY: Duration = secs(24 * 3600);
/// The shortest rung, and the rounding of a due time and of timers.
const ON_TIME: Duration = ms(505);

/// The delay queues, and the queue `q`.
fn topology() -> Topology {
    Topology::new().delay_queues().queue(Queue::classic("q"))
}

fn start_relay(broker: &Broker) -> Running {
    let relay = Relay::new(broker);
    start(broker, relay.consumer(), relay)
}

fn to_q(body: impl ToString, delay: Duration) -> Outgoing {
    Outgoing::to_queue("q", body.to_string()).delay(delay)
}

/// What a queue gets, and when.
struct Arrivals(mpsc::UnboundedReceiver<(SystemTime, Message)>);

impl Arrivals {
    async fn at(world: &World, queue: &str) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        let note = handler(move |message: Message| async move {
            let _ = sender.send((now(), message));
        });
        tokio::spawn(Consumer::new(world.observer().await, queue).run(note));
        Self(arrivals)
    }

    async fn next(&mut self) -> (SystemTime, Message) {
        self.0.recv().await.unwrap()
    }

    /// The next message, which must not be early, nor on a paused clock later than `allowed`.
    async fn expect(&mut self, world: &World, due: SystemTime, allowed: Duration) -> Message {
        let (time, message) = self.next().await;
        assert_on_time(world, due, time, allowed);
        message
    }
}

#[track_caller]
fn assert_on_time(world: &World, due: SystemTime, time: SystemTime, allowed: Duration) {
    let lateness = time.duration_since(due).expect("it is early");
    assert!(!world.is_paused() || lateness <= allowed, "it is {lateness:?} late");
}

/// Publishes `message`, and gives its due time.
async fn schedule(world: &World, message: Outgoing) -> SystemTime {
    let due = message.due().unwrap();
    world.send([message]).await;
    due
}

/// As another client would publish it: to `q`, with no envelope.
fn foreign(due: impl Into<HeaderValue>, edit: impl FnOnce(&mut Headers)) -> Outgoing {
    let mut properties = Properties::default();
    properties.headers.insert("tower-rabbitmq-delay-due", due);
    properties.headers.insert("tower-rabbitmq-delay-exchange", "");
    properties.headers.insert("tower-rabbitmq-delay-routing-key", "q");
    edit(&mut properties.headers);
    Outgoing::raw("", delay::QUEUE, properties, "foreign")
}
