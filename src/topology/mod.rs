//! Exchanges, queues and bindings. The [guide](crate::guide::topology) shows how to use those of others.

pub(crate) mod delay_queues;

mod binding;
mod declaration;
mod exchange;
mod queue;
mod removal;
mod side_names;
mod side_queues;
mod stream;

use std::fmt;

use tower_rabbitmq_layers::{RetryPolicy, slip::Pipeline};

pub use self::{
    binding::Binding,
    exchange::Exchange,
    queue::{Queue, QueueStatus},
    side_names::SideNames,
};
pub(crate) use self::{
    declaration::Declaration,
    queue::{DELIVERY_LIMIT, EXPIRES, QUEUE_TYPE, Role},
    removal::Removal,
    side_queues::{RETRY_EXCHANGE, SideQueues},
    stream::{MAX_AGE, MAX_BYTES, SEGMENT_BYTES, parse_age},
};
use crate::wire::{Error, Result};

/// Exchanges, queues and bindings, for [`Broker::declare`](crate::Broker::declare) or
/// [`Broker::verify`](crate::Broker::verify). Its `Display` is the plan, a step a line.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq::{Exchange, RetryPolicy, Topology};
/// let topology = Topology::new()
///     .exchange(Exchange::topic("shop"))
///     .work_queue("orders", &RetryPolicy::fixed(3, Duration::from_secs(60)))
///     .bind("orders", "shop", "order.*");
/// assert!(topology.to_string().contains(r#"classic queue "orders.retry.1m""#));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Topology {
    steps: Vec<Declaration>,
    error: Option<Error>,
}

impl Topology {
    /// An empty topology.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange.
    pub fn exchange(self, exchange: Exchange) -> Self {
        self.with([Declaration::Exchange(exchange)])
    }

    /// Adds a queue and nothing else.
    pub fn queue(self, queue: impl Into<Queue>) -> Self {
        self.with([Declaration::Queue(queue.into())])
    }

    /// Binds `queue` to `exchange` for `routing_key`.
    pub fn bind(
        self,
        queue: impl Into<String>,
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
    ) -> Self {
        self.with([Declaration::binding(queue, exchange, routing_key)])
    }

    /// Adds a binding that has arguments, or that leads to another exchange.
    pub fn binding(self, binding: Binding) -> Self {
        self.with([Declaration::Binding(binding)])
    }

    /// Adds a queue with its dead-letter exchange, `{queue}.dlq`, `{queue}.parked` and the rungs of
    /// `policy` (64 at most). The side queues are classic, as AceMQ's are. Unless the queue is shared
    /// with AceMQ, prefer [`replicated_work_queue`](Self::replicated_work_queue).
    ///
    /// A side queue that exists with other arguments is used as it is, with a warning if it is unsafe.
    pub fn work_queue(self, queue: impl Into<Queue>, policy: &RetryPolicy) -> Self {
        self.with_work_queue(queue.into(), policy, false)
    }

    /// As [`work_queue`](Self::work_queue), with side queues that are quorum queues and survive the
    /// loss of a node. AceMQ's libraries can share them only with their own declaring turned off.
    pub fn replicated_work_queue(self, queue: impl Into<Queue>, policy: &RetryPolicy) -> Self {
        self.with_work_queue(queue.into(), policy, true)
    }

    /// Adds a pipeline's exchange and, for each step, its queue and side queues, all as AceMQ
    /// declares them: a step's queue has no dead-letter exchange, and its side queues are classic.
    /// Unless it is shared with AceMQ, prefer [`replicated_pipeline`](Self::replicated_pipeline).
    pub fn pipeline(self, pipeline: &Pipeline, policy: &RetryPolicy) -> Self {
        pipeline.steps().fold(self.with_bindings_of(pipeline), |topology, step| {
            let queue = pipeline.queue(step);
            topology.queue(&queue).with_side_queues(&SideQueues::of(queue), policy)
        })
    }

    /// Adds a pipeline's exchange, and a [`replicated_work_queue`](Self::replicated_work_queue) for
    /// each step.
    pub fn replicated_pipeline(self, pipeline: &Pipeline, policy: &RetryPolicy) -> Self {
        pipeline.steps().fold(self.with_bindings_of(pipeline), |topology, step| {
            topology.replicated_work_queue(pipeline.queue(step), policy)
        })
    }

    fn with_bindings_of(self, pipeline: &Pipeline) -> Self {
        let binding = |step| Declaration::binding(pipeline.queue(step), pipeline.name(), step);
        self.exchange(Exchange::direct(pipeline.name())).with(pipeline.steps().map(binding))
    }

    fn with_work_queue(self, queue: Queue, policy: &RetryPolicy, replicated: bool) -> Self {
        let side = SideQueues { replicated, ..SideQueues::of_declared(&queue) };
        self.queue(side.wire(queue)).with_side_queues(&side, policy)
    }

    fn with_side_queues(self, side: &SideQueues, policy: &RetryPolicy) -> Self {
        match side.check_names() {
            Ok(()) => self.with(side.declare_set_aside()).with_rungs(side, policy),
            Err(error) => Self { error: Some(error), ..self },
        }
    }

    pub(crate) fn with_rungs(self, side: &SideQueues, policy: &RetryPolicy) -> Self {
        match side.declare_rungs(policy) {
            Ok(rungs) if rungs.is_empty() => self,
            Ok(rungs) => self.with(side.declare_return_binding()).with(rungs),
            Err(error) => Self { error: Some(error), ..self },
        }
    }

    pub(crate) fn with(mut self, steps: impl IntoIterator<Item = Declaration>) -> Self {
        for step in steps {
            if !self.steps.contains(&step) {
                self.steps.push(step);
            }
        }
        // Bindings go last, so the order of the calls does not matter.
        self.steps.sort_by_key(|step| matches!(step, Declaration::Binding(_)));
        self
    }

    pub(crate) fn checked_steps(&self) -> Result<&[Declaration]> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.steps.iter().try_for_each(Declaration::check)?;
        Ok(&self.steps)
    }

    pub(crate) fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.steps.iter().filter_map(|step| match step {
            Declaration::Exchange(exchange) => Some(exchange),
            _ => None,
        })
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.steps.iter().filter_map(|step| match step {
            Declaration::Queue(queue) => Some(queue),
            _ => None,
        })
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| writeln!(f, "{step}"))?;
        self.error.iter().try_for_each(|error| writeln!(f, "error: {error}"))
    }
}
