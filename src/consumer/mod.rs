//! Feeds a stack from a queue or a stream, and settles what it decides.
//!
//! The `engine` has a consumer's life, which ends in the `drain`. Both drive a `session`, which holds the
//! deliveries of one `subscription`, and the `handlers`, which outlive sessions. `queue` and `stream`
//! are the two kinds of subscription. `state` makes the decisions, `admission` carries out those
//! about starting, and `settle` those about ending.

mod admission;
mod check;
mod clean_returns;
mod context;
mod control;
mod deliveries;
mod depths;
mod drain;
mod engine;
mod facts;
mod gathering;
mod handle;
mod handlers;
mod idle;
mod options;
mod orphans;
mod partitions;
mod queue;
mod screening;
mod session;
mod settle;
mod state;
pub(crate) mod stream;
mod subscription;
mod timer;
mod trial;

use std::{any::type_name, sync::Arc};

use futures_util::stream::FuturesUnordered;
use tower_rabbitmq_layers::{Shutdown, Stack, keyed::OrderByKey};

pub use self::handle::{ConsumerHandle, ConsumerState, Status};
pub(crate) use self::trial::try_suspects_in_turn;
use self::{
    context::Context,
    control::{Control, Group, Membership},
    facts::QueueFacts,
    options::Options,
    queue::QueueSubscriber,
    subscription::Subscriber,
};
use crate::{
    broker::{Broker, registry::Registration},
    transport::memory::ExpectedConsumer,
    watched::Watched,
    wire::{BrokerVersion, Report, Reports, Result},
};

const DEFAULT_PREFETCH: u16 = 100;

/// Feeds one queue's deliveries to a [`Stack`] until the shutdown, and then drains.
///
/// It needs no layer to keep its messages. It asks the broker what its queue is, stays under the
/// delivery limit, and parks a message that keeps crashing the process.
///
/// Each delivery runs in a task of its own, so without a concurrency limit in the stack as many run
/// at once as the prefetch allows. From the moment it is made, readiness waits for it to subscribe.
#[derive(Debug)]
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    broker: Broker,
    options: Options,
    subscriber: Arc<dyn Subscriber>,
    registration: Registration,
    membership: Membership,
    _expected: Option<ExpectedConsumer>,
}

impl Consumer {
    /// A consumer of `queue`, which must exist.
    pub fn new(broker: &Broker, queue: impl Into<String>) -> Self {
        let queue = queue.into();
        let declared = broker.declared().queue(&queue);
        let facts = declared.map(|it| QueueFacts::of(it, BrokerVersion::default()));
        let control = Control {
            queue,
            facts: Arc::new(facts.unwrap_or_default()).into(),
            orphans: Default::default(),
            trials: Default::default(),
            group: Watched::new(Group { prefetch: DEFAULT_PREFETCH, ..Group::default() }),
        };
        Self::in_group(broker, Arc::new(control), Options::default())
    }

    fn in_group(broker: &Broker, control: Arc<Control>, options: Options) -> Self {
        Self {
            registration: broker.registry().register(&control.queue),
            _expected: broker.memory().map(|memory| {
                memory.expect_consumer(options.partition.as_ref().unwrap_or(&control.queue))
            }),
            broker: broker.clone(),
            membership: Membership::of(control),
            options,
            subscriber: Arc::new(QueueSubscriber),
        }
    }

    /// Another subscription of the same group.
    fn sibling(&self, options: Options) -> Self {
        let member = Self::in_group(&self.broker, self.membership.control.clone(), options);
        if member.options.joins_late { member.joining_late() } else { member }
    }

    /// One more place in its group, which does not end before that is given up.
    pub(crate) fn membership(&self) -> Membership {
        Membership::of(self.membership.control.clone())
    }

    pub(crate) fn stage(&self) -> &Shutdown {
        self.options.stage(&self.broker)
    }

    /// A handle that pauses, resizes, stops and observes it.
    pub fn handle(&self) -> ConsumerHandle {
        ConsumerHandle(self.membership.control.clone())
    }

    /// Looks for what would keep failed messages from leaving the queue, and changes nothing.
    /// [`run`](Self::run) does the same before it subscribes. Dropping the future has no effect.
    ///
    /// # Errors
    /// If the login may not publish to a queue by name. If the consumer does not
    /// [declare](Self::declare), also if its dead-letter or parked queue is missing, or if one of its
    /// [rungs](Self::rungs) is missing or can drop messages. The error names each, and its remedy.
    pub async fn check(&self) -> Result<()> {
        check::check(&self.broker, &self.membership.control.queue, &self.options).await
    }

    /// Consumes until the shutdown, drains, and reports.
    ///
    /// Dropping the future aborts the handlers and closes the channel; the broker has every
    /// unsettled message again.
    ///
    /// # Errors
    /// If the queue is missing or the [check](Self::check) fails at the start, the broker refuses for
    /// good, the stack's `poll_ready` fails, or the drain is cut short. The error has the [report](crate::Error::report).
    pub async fn run(mut self, stack: impl Stack) -> Result<Report> {
        self.options.may_keep_order = may_keep_order(&stack);
        engine::run(self, Ok(()), stack).await
    }

    /// As [`run`](Self::run), once `preparation` is done. Its failure is the consumer's.
    pub(crate) async fn run_after(
        self,
        preparation: impl Future<Output = Result<()>>,
        stack: impl Stack,
    ) -> Result<Report> {
        let prepared = self.prepare(preparation).await;
        engine::run(self, prepared, stack).await
    }

    /// A drain or a stop cuts it short, and that is no failure.
    async fn prepare(&self, preparation: impl Future<Output = Result<()>>) -> Result<()> {
        let group = &self.membership.control.group;
        tokio::select! {
            biased;
            () = self.stage().draining() => Ok(()),
            () = group.wait_for(|group| group.is_stopping.then_some(())) => Ok(()),
            prepared = preparation => prepared,
        }
    }

    /// Runs `subscriptions` consumers of the queue, at least one, and gives one report.
    pub(crate) fn run_group(
        mut self,
        subscriptions: usize,
        stack: impl Stack + Clone,
    ) -> impl Future<Output = Result<Report>> {
        self.options.subscriptions = subscriptions.max(1);
        // That is the whole group's, so one member does it.
        let options = Options { stop_when_idle: None, ..self.options.clone() };
        let another = |_| self.sibling(options.clone());
        let others: Vec<_> = (1..subscriptions).map(another).collect();
        let members = others.into_iter().chain([self]).map(|it| it.run(stack.clone()));
        Reports::of_all(FuturesUnordered::from_iter(members))
    }
}

/// Only a stack's readiness tells for sure whether it keeps order. But asking for that can take a permit of
/// a shared limit, which only a call gives back. So the type's name decides which stacks are asked early.
fn may_keep_order<S>(_: &S) -> bool {
    is_built_from::<S, OrderByKey<(), ()>>()
}

/// Whether the generic type of `Part` is among those that `S` is made of. A boxed stack hides its parts.
pub(crate) fn is_built_from<S, Part>() -> bool {
    type_name::<Part>().split_once('<').is_some_and(|(part, _)| type_name::<S>().contains(part))
}
