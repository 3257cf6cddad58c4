//! What is seen of a run: the broker's record, the calls of each stack, and what the scenario adds.

use std::time::Duration;

use tower_rabbitmq_layers::{Destination, Outcome};

use super::panics::Panic;
use crate::{health::HealthStatus, transport::memory::record::BrokerEvent};

/// Something that happened in a run.
///
/// A scenario [adds](super::custom::World::add) those from [`HealthChecked`](Self::HealthChecked) on.
/// The others are recorded for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "a delivery is its number in the broker's record; a process, its name"
)]
pub enum Event {
    /// The broker did this.
    Broker(BrokerEvent),
    /// A process began to run.
    ProcessStarted { process: String },
    /// It was told to shut down.
    DrainBegan { process: String, bound: Duration },
    /// It was killed.
    Crashed { process: String },
    /// It is gone, for whatever reason.
    ProcessEnded { process: String, failure: Option<String> },
    /// A consumer called its stack.
    Called { delivery: u64, attempt: u32 },
    /// The stack answered. Of its outcome, the verdict, error text, delay, destination and publishes are kept.
    Answered { delivery: u64, outcome: Outcome },
    /// The consumer dropped the stack's future before it had answered.
    CallDropped { delivery: u64 },
    /// A handler or a layer [began to work](super::custom::World::start_work).
    WorkStarted { work: usize, delivery: u64, attempt: u32, worker: Worker },
    /// That work ended.
    WorkEnded { work: usize, ending: Ending },
    /// A [call](super::Remote::call) took effect, for this delivery if a handler made it.
    RemoteCalled { process: String, delivery: Option<u64>, what: String },
    /// Some code panicked.
    Panicked(Panic),
    /// The user's check panicked.
    CheckFailed(Panic),
    /// The work is done, and only the last shutdown follows.
    Settled,
    /// The run was given up with work left, for this reason.
    GaveUp(String),
    /// What health said, and how many messages waited in `queue` then.
    HealthChecked { status: HealthStatus, detail: String, queue: String, waiting: usize },
    /// A call that was made for this delivery will never be answered. Health should name `whom`.
    Unanswered { delivery: u64, whom: &'static str },
    /// The application paused or resumed the consumer of `queue`.
    Paused { queue: String, is_paused: bool },
    /// It began to stop that consumer alone.
    StopBegan { queue: String, bound: Duration },
    /// That consumer has stopped.
    Stopped,
    /// A fault began. The audit learns what it touched from what the broker did.
    Fault(String),
    /// A line for the reader.
    Note(String),
}

impl Event {
    /// Whether it is a fault's beginning. Before the run has settled, a shutdown is a deploy.
    pub(super) fn is_a_fault(&self) -> bool {
        matches!(self, Self::Fault(_) | Self::Crashed { .. } | Self::DrainBegan { .. })
    }
}

/// The code that has a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Worker {
    /// A `from_fn` layer, until it passes the message on.
    Layer,
    /// The handler.
    Handler {
        /// How many messages it got in the same call.
        batch_size: usize,
    },
}

/// How a piece of work ended, as the code that did it knows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are what the handler returned")]
pub enum Ending {
    /// A layer called the next.
    PassedOn,
    /// It acked.
    Succeeded { forward_to: Option<Destination> },
    /// It returned an error.
    Failed { error: &'static str, wait: Option<Duration> },
    /// It failed because a dependency is away.
    Outage { error: &'static str },
    /// It rejected the message, or its error was fatal.
    Rejected { error: &'static str },
    /// It parked the message.
    Parked { error: &'static str },
    /// It deferred the message.
    Deferred { wait: Option<Duration> },
    /// It handed the message back.
    Requeued,
    /// It panicked.
    Panicked,
    /// Its future was dropped.
    Interrupted,
}
