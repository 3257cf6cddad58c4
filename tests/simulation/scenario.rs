//! All that decides a run. It is plain data, so that one that failed can be stored as JSON.

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{RetryPolicy, memory::Overflow};

pub(crate) type Millis = u64;

pub(crate) const fn duration(millis: Millis) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}

/// A field that is added needs a default, so that the stored scenarios keep their meaning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scenario {
    /// Seeds the library's jitter.
    pub(crate) jitter_seed: u64,
    pub(crate) queue: QueueKind,
    #[serde(default)]
    pub(crate) setup: Setup,
    /// The policy whose rungs a work queue is declared with.
    pub(crate) policy: Policy,
    /// Outermost first.
    pub(crate) layers: Vec<Layer>,
    pub(crate) batch_size: Option<usize>,
    /// Whether the handler returns its errors through `anyhow`.
    pub(crate) uses_anyhow: bool,
    pub(crate) messages: Vec<Script>,
    /// The messages of a second queue in the same process, at which no fault is aimed.
    pub(crate) neighbours: Vec<Script>,
    /// Processes, one after another. The last stays until the work is finished.
    pub(crate) lives: Vec<Life>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum QueueKind {
    WorkQueue,
    ReplicatedWorkQueue,
    /// From `Topology::queue`.
    Plain,
    QuorumWithNoDeadLetterExchange,
    Classic,
    /// These two last only as long as one process, which declares and fills them.
    Exclusive,
    AutoDelete,
}

impl QueueKind {
    pub(crate) fn is_quorum(self) -> bool {
        self != Self::Classic && !self.is_temporary()
    }

    pub(crate) fn is_temporary(self) -> bool {
        matches!(self, Self::Exclusive | Self::AutoDelete)
    }
}

/// What the broker's operator has chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Setup {
    pub(crate) counts_as_4_3: bool,
    pub(crate) consumer_timeout: Option<Millis>,
    /// These three are the first queue's.
    pub(crate) hides_arguments: bool,
    pub(crate) delivery_limit: Option<u8>,
    pub(crate) length_limit: Option<LengthLimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LengthLimit {
    pub(crate) messages: u64,
    pub(crate) drops_head: bool,
}

impl LengthLimit {
    pub(crate) fn overflow(self) -> Overflow {
        if self.drops_head { Overflow::DropHead } else { Overflow::RejectPublish }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub(crate) max_attempts: u32,
    pub(crate) first_wait: Millis,
    pub(crate) rung_threshold: Millis,
}

impl Policy {
    pub(crate) fn build(self) -> RetryPolicy {
        RetryPolicy::exponential(self.max_attempts, duration(self.first_wait))
            .rung_threshold(duration(self.rung_threshold))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Layer {
    DeadLetter,
    Park,
    Retry(Policy),
    DrainGuard,
    InterruptingDrainGuard,
    Limit(usize),
    /// A limit that the second queue's consumer shares.
    SharedLimit(usize),
    Timeout(Millis),
    Buffer(usize),
    LoadShed,
    RateLimit,
    Router,
    Order,
    Breaker,
    LimitByKey(usize),
    RateByKey,
    Dedup,
    /// Takes the time that each message's script says, and passes it on.
    FromFn,
}

/// What happens to one message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Script {
    /// What the handler does on each run. After the last it acks.
    pub(crate) steps: Vec<Step>,
    /// How long a `from_fn` layer takes each time. After the last it takes no time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) layer_takes: Vec<Millis>,
    /// Whether every run kills the process, which is then started again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) crashes: bool,
}

/// How long a run takes, and how it ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Step(pub(crate) Millis, pub(crate) Then);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Then {
    Ack,
    AckAndForward,
    AckAndPublish,
    Fail,
    Outage,
    Fatal,
    Park,
    Panic,
    Defer,
    DeferFor(Millis),
    Requeue,
    RetryAfter(Millis),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Life {
    pub(crate) prefetch: u16,
    pub(crate) subscriptions: usize,
    pub(crate) wait_out_backoff: bool,
    pub(crate) confirm_delay: Millis,
    #[serde(default)]
    pub(crate) ack_delay: Millis,
    /// Whether it dies where it would shut down. The last process never does.
    #[serde(default)]
    pub(crate) is_killed: bool,
    /// The last process shuts down no earlier than this.
    pub(crate) shutdown_at: Millis,
    pub(crate) bound: Millis,
    pub(crate) faults: Vec<Fault>,
    /// What the application does to the first queue's consumer, and when.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) steering: Vec<(Millis, Steer)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Steer {
    PauseFor(Millis),
    Resize(u16),
    /// Stop it, and add another in its place.
    Restart,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub(crate) begins: Millis,
    pub(crate) lasts: Millis,
    pub(crate) kind: FaultKind,
}

/// A number picks one of the first consumer's queues, in the order of their names.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum FaultKind {
    Cut,
    Outage,
    /// The broker is stopped in good order, and started again.
    Restart,
    Nack(usize),
    Return(usize),
    Stall(usize),
    Block,
    CancelConsumer,
    SlowConfirms,
    RefuseWriting,
    /// Every message is too large to copy.
    LowerSizeLimit,
    SilentStore,
}
