//! One measured run. Each is a process of its own, so that its CPU and memory are its alone.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub const QUEUE: &str = "bench";
pub const DEAD_LETTERS: &str = "bench.dlq";
/// How many publishes wait for their confirms at once.
pub const OUTSTANDING: usize = 1000;
pub const DEFAULT_CONCURRENCY: u16 = 8;
pub const HANDLERS_WAIT: Duration = Duration::from_millis(5);
pub const WAITING_AT_ONCE: u16 = 256;

/// What a `Worker` asks for, and so what the peers do.
pub const fn prefetch_for(concurrency: u16) -> u16 {
    8 * concurrency
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    pub client: Client,
    pub broker: Against,
    pub body_size: usize,
    pub messages: usize,
    /// Also how many requests wait for their replies at once.
    pub prefetch: u16,
    pub consumers: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Consume,
    /// The usual real load: many handlers at once, each of which waits for something else.
    ConsumeAndWait,
    ConsumeInOrder {
        keys: usize,
    },
    DeadLetter,
    Publish,
    RequestReply,
    /// Publishes, relays and consumes messages with a short delay, while others wait for longer.
    Delay {
        pending: usize,
    },
    Latency {
        per_second: usize,
    },
    Drain,
}

impl Work {
    pub fn needs_a_full_queue(self) -> bool {
        matches!(
            self,
            Self::Consume
                | Self::ConsumeAndWait
                | Self::ConsumeInOrder { .. }
                | Self::DeadLetter
                | Self::Drain
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Client {
    Ours,
    /// By hand, with one ack for many deliveries.
    Lapin,
    /// Handle, await the ack, take the next.
    PlainLapin,
    /// By hand, as with lapin.
    Amqprs,
    /// On a runtime of one thread, which spares it the wake-ups between its tasks and the caller.
    AmqprsOnOneThread,
    Apalis,
}

impl Client {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours => "tower-rabbitmq",
            Self::Lapin => "lapin",
            Self::PlainLapin => "plain lapin",
            Self::Amqprs => "amqprs",
            Self::AmqprsOnOneThread => "amqprs, one thread",
            Self::Apalis => "apalis-amqp",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Against {
    StandIn,
    Quorum,
    Classic,
    /// A quorum queue, behind a link of 1 ms each way.
    FarQuorum,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub id: usize,
    pub sent_micros: u64,
    pub note: String,
}

impl Order {
    pub fn new(id: usize, body_size: usize) -> Self {
        Self { id, sent_micros: now_micros(), note: "x".repeat(body_size - 55) }
    }
}

pub fn now_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
