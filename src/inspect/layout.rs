use std::time::Duration;

use tower_rabbitmq_layers::{Destination, Headers, RetryPolicy};

use crate::{
    broker::check_queue_name,
    link::queues::as_sent_to,
    settings::Settings,
    topology::{
        self, Queue, SideNames, SideQueues,
        rung::{inlet_of, other_name, under_other_name},
    },
    wire::{BrokerVersion, Result},
};

/// The names of a queue's side queues, and what a consumer declares for them.
#[derive(Clone, Debug)]
pub struct Layout {
    side: SideQueues,
    version: BrokerVersion,
}

/// One thing that a consumer declares.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are AMQP's")]
pub enum Declaration {
    /// A durable exchange.
    Exchange { name: String, kind: String },
    /// A queue.
    Queue(QueueShape),
    /// A binding to a queue.
    Binding { queue: String, exchange: String, key: String },
}

/// A queue as the broker is told of it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are AMQP's")]
pub struct QueueShape {
    pub name: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub arguments: Headers,
}

impl QueueShape {
    pub(super) fn of(Queue { name, durable, auto_delete, arguments, .. }: Queue) -> Self {
        Self { name, durable, auto_delete, arguments }
    }
}

impl Layout {
    /// For consumers of `queue` that were given `names`, and that may [reject failures](crate::Consumer::reject_failures).
    ///
    /// # Errors
    /// If the queue's name is not valid, or is that of one of its own side queues.
    pub fn new(
        version: BrokerVersion,
        queue: &str,
        names: SideNames,
        rejects: bool,
    ) -> Result<Self> {
        check_queue_name(queue)?;
        let side = SideQueues { names, rejects, ..SideQueues::of(queue) };
        side.check_names().map(|()| Self { side, version })
    }

    /// Whether the dead-letter and parked queues are declared as quorum queues.
    pub fn set_replicated(&mut self, replicated: bool) {
        self.side.replicated = replicated;
    }

    /// The queue that the others stand beside.
    pub fn source(&self) -> &str {
        &self.side.source
    }

    /// The queue for its dead letters.
    pub fn dead_letter(&self) -> String {
        self.side.dead_letter()
    }

    /// The queue for its parked messages.
    pub fn parked(&self) -> String {
        self.side.parked()
    }

    /// What the names of its rungs start with.
    pub fn rung_prefix(&self) -> String {
        self.side.rung_prefix()
    }

    /// Whether `queue` is named as one of its rungs, whatever the wait.
    pub fn is_rung(&self, queue: &str) -> bool {
        self.side.is_rung(queue)
    }

    /// The name that a rung takes if an unsafe queue has its usual one.
    pub fn twin_of(rung: &str) -> String {
        other_name(rung)
    }

    /// The exchange through which the broker itself dead-letters.
    pub fn dead_letter_exchange(&self) -> &str {
        self.side.dead_letter_exchange()
    }

    /// The exchange through which rungs lead back.
    pub fn retry_exchange(&self) -> &str {
        self.side.retry_exchange()
    }

    /// The exchange through which a copy returns with its routing key.
    pub fn inlet(&self) -> String {
        inlet_of(self.source())
    }

    /// Whether any failure is left to the queue's own dead-letter exchange.
    pub fn rejects(&self) -> bool {
        [Destination::DeadLetter, Destination::Parked].iter().any(|it| self.side.is_rejected(it))
    }

    /// All that a consumer with `policy` declares.
    ///
    /// # Errors
    /// If that has too many rungs, or a name would be too long.
    pub fn declare_all(&self, policy: &RetryPolicy) -> Result<Vec<Declaration>> {
        let rungs = self.side.declare_rungs(policy)?;
        let steps =
            [self.side.declare_set_aside(), self.side.declare_return_binding(), rungs].concat();
        steps.iter().try_for_each(topology::Declaration::check)?;
        Ok(self.as_sent(steps))
    }

    /// The rungs that a [worker](Settings::worker) with these settings would make, each followed by its twin.
    pub fn rungs_of_a_worker(&self, settings: &Settings) -> Vec<QueueShape> {
        // A worker with too many rungs does not start, and so has made none.
        let waits = self.side.rungs_of(&settings.workers_retry_policy()).unwrap_or_default();
        let with_its_twin = |wait| {
            let rung = QueueShape::of(as_sent_to(self.version, &self.side.safe_rung(wait)));
            let twin = self.twin(&rung.name, wait);
            [rung, twin]
        };
        waits.into_iter().flat_map(with_its_twin).collect()
    }

    /// The dead-letter and parked queues with their bindings, even if failures are rejected.
    pub fn declare_set_aside(&self) -> Vec<Declaration> {
        self.as_sent(SideQueues { rejects: false, ..self.side.clone() }.declare_set_aside())
    }

    /// The route through the [retry exchange](Self::retry_exchange).
    pub fn declare_return_binding(&self) -> Vec<Declaration> {
        self.as_sent(self.side.declare_return_binding())
    }

    /// The route through the [inlet](Self::inlet).
    pub fn declare_inlet(&self) -> Vec<Declaration> {
        self.as_sent(self.side.declare_inlet())
    }

    /// The safe [twin](Self::twin_of) of a rung that has this name and wait. A twin is its own.
    pub fn twin(&self, rung: &str, wait: Duration) -> QueueShape {
        let twin = under_other_name(&Queue { name: rung.to_owned(), ..self.side.safe_rung(wait) });
        QueueShape::of(as_sent_to(self.version, &twin))
    }

    fn as_sent(&self, steps: impl IntoIterator<Item = topology::Declaration>) -> Vec<Declaration> {
        let convert = |step| match step {
            topology::Declaration::Exchange(it) => {
                Declaration::Exchange { name: it.name, kind: it.kind }
            }
            topology::Declaration::Queue(it) => {
                Declaration::Queue(QueueShape::of(as_sent_to(self.version, &it)))
            }
            topology::Declaration::Binding(it) => {
                Declaration::Binding { queue: it.destination, exchange: it.exchange, key: it.key }
            }
        };
        steps.into_iter().map(convert).collect()
    }
}
