//! Exchanges, queues and bindings. The [reference](crate::reference::topology) shows how to use those of others.

pub(crate) mod delay_queues;
pub(crate) mod order_aids;
pub(crate) mod rung;

mod binding;
mod declaration;
mod exchange;
mod partitions;
mod queue;
mod removal;
mod side_names;
mod side_queues;
mod stream;

use std::{collections::HashMap, fmt};

use tower_rabbitmq_layers::{RetryPolicy, slip::Pipeline};

pub use self::{
    binding::Binding,
    exchange::Exchange,
    queue::{Queue, QueueStatus},
    side_names::SideNames,
};
pub(crate) use self::{
    declaration::{Declaration, Subject},
    partitions::Partitions,
    queue::{
        DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DELIVERY_LIMIT, EXPIRES, LENGTH_LIMITS, MESSAGE_TTL,
        QUEUE_TYPE, Role,
    },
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
    /// In the order of the calls, and with their repeats.
    added: Vec<Declaration>,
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

    /// Adds a queue.
    ///
    /// A quorum queue drops a message that comes back too often, unless it has a dead-letter exchange.
    /// So one that has none is given `acemq.dlx`, and `{queue}.dlq` is added. That is left out if the
    /// queue exists without it, is [as written](Queue::as_written), or is told to shed old messages
    /// by `x-message-ttl` or the overflow `drop-head`, and if the login may not use those names.
    pub fn queue(self, queue: impl Into<Queue>) -> Self {
        let queue = queue.into();
        if !queue.needs_a_dead_letter_route() {
            let queue = queue
                .unless_it_exists(Queue::refusing_when_full)
                .unless_it_exists(Queue::outlasting_deploys);
            return self.with([Declaration::Queue(queue)]);
        }
        // A queue of failed messages is the end of the route, so it gets no limit to pass.
        if SideQueues::is_for_set_aside(&queue.name) && !queue.has(DELIVERY_LIMIT) {
            let queue =
                queue.unless_it_exists(|it| it.refusing_when_full().argument(DELIVERY_LIMIT, -1));
            return self.with([Declaration::Queue(queue)]);
        }
        let side = SideQueues { replicated: true, ..SideQueues::of_declared(&queue) };
        let queue = queue
            .unless_it_exists(|it| {
                side.wire(it).dead_lettering_at_least_once().refusing_when_full()
            })
            .unless_it_exists(Queue::outlasting_deploys);
        self.with([Declaration::Queue(Queue {
            added_route: side.declare_dead_letter_queue(),
            ..queue
        })])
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
    /// `policy` (64 at most), all as AceMQ declares them. Unless the queue is shared with AceMQ, prefer
    /// [`replicated_work_queue`](Self::replicated_work_queue).
    ///
    /// AceMQ's rungs are classic, and can drop a message. So they are left to it, and each gets a
    /// replicated twin for our retries, whose name ends in `.safe`.
    pub fn work_queue(self, queue: impl Into<Queue>, policy: &RetryPolicy) -> Self {
        let queue = Queue { is_shared: true, ..queue.into() };
        let side = SideQueues::of_declared(&queue);
        let mut queue = side.wire(queue).unless_it_exists(Queue::refusing_when_full);
        let replicated = queue.clone().dead_lettering_at_least_once();
        queue
            .other_arguments
            .extend([replicated.clone(), replicated.outlasting_deploys()].map(|it| it.arguments));
        self.with([Declaration::Queue(queue)]).with_side_queues(&side, policy)
    }

    /// Adds a queue with its dead-letter exchange, and with `{queue}.dlq`, `{queue}.parked` and the
    /// rungs of `policy` (64 at most) as quorum queues, which survive the loss of a node.
    ///
    /// A dead-letter or parked queue that exists with other arguments is used as it is, with a warning
    /// if it is unsafe. An unsafe rung is left alone, and gets a twin whose name ends in `.safe`.
    pub fn replicated_work_queue(self, queue: impl Into<Queue>, policy: &RetryPolicy) -> Self {
        let queue = queue.into();
        let side = SideQueues { replicated: true, ..SideQueues::of_declared(&queue) };
        let queue = side
            .wire(queue)
            .unless_it_exists(Queue::refusing_when_full)
            .unless_it_exists(Queue::dead_lettering_at_least_once)
            .unless_it_exists(Queue::outlasting_deploys);
        self.with([Declaration::Queue(queue)]).with_side_queues(&side, policy)
    }

    /// Adds a pipeline's exchange and, for each step, its queue and side queues, all as AceMQ declares
    /// them: as for a [`work_queue`](Self::work_queue), but a step's queue has no dead-letter exchange.
    /// Unless it is shared with AceMQ, prefer [`replicated_pipeline`](Self::replicated_pipeline).
    pub fn pipeline(self, pipeline: &Pipeline, policy: &RetryPolicy) -> Self {
        pipeline.steps().fold(self.with_bindings_of(pipeline), |topology, step| {
            let queue = Queue { is_shared: true, ..Queue::quorum(pipeline.queue(step)) };
            let side = SideQueues::of_declared(&queue);
            topology.with([Declaration::Queue(queue)]).with_side_queues(&side, policy)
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
        self.added.extend(steps);
        self
    }

    /// Each step once, with the bindings last.
    fn steps(&self) -> Vec<&Declaration> {
        let mut seen = HashMap::<_, Vec<_>>::new();
        let mut steps: Vec<_> = self.added.iter().collect();
        steps.retain(|&step| {
            let namesakes = seen.entry(step.names()).or_default();
            let is_new = !namesakes.contains(&step);
            namesakes.extend(is_new.then_some(step));
            is_new
        });
        steps.sort_by_key(|step| matches!(step, Declaration::Binding(_)));
        steps
    }

    pub(crate) fn checked_steps(&self) -> Result<Vec<Declaration>> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.steps().into_iter().map(|step| step.check().map(|()| step.clone())).collect()
    }

    pub(crate) fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.steps().into_iter().filter_map(|step| match step {
            Declaration::Exchange(exchange) => Some(exchange),
            _ => None,
        })
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.steps().into_iter().filter_map(|step| match step {
            Declaration::Queue(queue) => Some(queue),
            _ => None,
        })
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let added = self.queues().flat_map(|queue| &queue.added_route).cloned();
        self.clone().with(added).steps().iter().try_for_each(|step| writeln!(f, "{step}"))?;
        self.error.iter().try_for_each(|error| writeln!(f, "error: {error}"))
    }
}
