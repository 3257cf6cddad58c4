//! Feeds a stack from a queue, and settles what it decides.
//!
//! `run` has a consumer's life, in which `serve` is the running phase and `drain` the last. Both drive a `session`, which holds one
//! channel's deliveries, and the `handlers`, which outlive channels. `state` makes the
//! decisions, `admission` carries out those about starting, and `settle` those about ending.
//! `stream` has the reader of a stream, which shares the `admission`, the `handlers` and `settle`.

mod admission;
mod check;
mod control;
mod deliveries;
mod drain;
mod gathering;
mod handle;
mod handlers;
mod idle;
mod options;
mod receive;
mod run;
mod serve;
mod session;
mod settle;
mod state;
pub(crate) mod stream;
mod timer;

use std::sync::Arc;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tower_rabbitmq_layers::Stack;

pub use self::handle::{ConsumerHandle, ConsumerState, Status};
use self::{
    control::{Control, Group, Membership},
    options::Options,
    run::{Context, Worker},
};
use crate::{
    broker::{Broker, registry::Registration},
    transport::memory::ExpectedConsumer,
    watched::Watched,
    wire::{Report, Reports, Result},
};

const DEFAULT_PREFETCH: u16 = 100;

/// Feeds one queue's deliveries to a [`Stack`] until the shutdown, and then drains.
///
/// Each delivery runs in a task of its own, so without a concurrency limit in the stack as many run
/// at once as the prefetch allows. From the moment it is made, readiness waits for it to subscribe.
#[derive(Debug)]
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    broker: Broker,
    options: Options,
    registration: Registration,
    membership: Membership,
    _expected: Option<ExpectedConsumer>,
}

impl Consumer {
    /// A consumer of `queue`, which must exist.
    pub fn new(broker: &Broker, queue: impl Into<String>) -> Self {
        let control = Control {
            queue: queue.into(),
            declared: broker.declared().clone(),
            group: Watched::new(Group { prefetch: DEFAULT_PREFETCH, ..Group::default() }),
        };
        Self::in_group(broker, Arc::new(control), Options::default())
    }

    fn in_group(broker: &Broker, control: Arc<Control>, options: Options) -> Self {
        Self {
            registration: broker.registry().register(&control.queue),
            _expected: broker.memory().map(|memory| memory.expect_consumer(&control.queue)),
            broker: broker.clone(),
            membership: Membership::of(control),
            options,
        }
    }

    /// A handle that pauses, resizes, stops and observes it.
    pub fn handle(&self) -> ConsumerHandle {
        ConsumerHandle(self.membership.control.clone())
    }

    /// Looks for what would keep failed messages from leaving the queue, and changes nothing. Call it
    /// before [`run`](Self::run) to refuse to start in that case. Dropping the future has no effect.
    ///
    /// # Errors
    /// If the login may not publish to a queue by name. If the consumer does not
    /// [declare](Self::declare), also if its dead-letter or parked queue is missing, or one of its
    /// [rungs](Self::rungs) or their exchange. The error names each, and its remedy.
    pub async fn check(&self) -> Result<()> {
        check::check(&self.broker, &self.membership.control.queue, &self.options).await
    }

    /// Consumes until the shutdown, drains, and reports.
    ///
    /// Dropping the future aborts the handlers and closes the channel; the broker has every
    /// unsettled message again.
    ///
    /// # Errors
    /// If the queue is missing at the start, the broker refuses for good, the stack's `poll_ready`
    /// fails, or the drain is cut short. The error has the [report](crate::Error::report).
    pub async fn run(self, stack: impl Stack) -> Result<Report> {
        run::run(self, stack).await
    }

    /// Runs `subscriptions` consumers of the queue, at least one, each with a channel, the prefetch
    /// and a clone of `stack`, and gives one report. Dropping it is as for [`run`](Self::run).
    ///
    /// # Errors
    /// The first of any of them.
    pub fn run_group(
        mut self,
        subscriptions: usize,
        stack: impl Stack + Clone,
    ) -> impl Future<Output = Result<Report>> {
        self.options.subscriptions = subscriptions.max(1);
        // These two are the whole group's, so one member does them.
        let options =
            Options { check_at_start: false, stop_when_idle: None, ..self.options.clone() };
        let another = |_| {
            let member =
                Self::in_group(&self.broker, self.membership.control.clone(), options.clone());
            if options.joins_late { member.joining_late() } else { member }
        };
        let others: Vec<_> = (1..subscriptions).map(another).collect();
        let mut members: FuturesUnordered<_> =
            others.into_iter().chain([self]).map(|it| it.run(stack.clone())).collect();
        async move {
            let mut reports = Reports::default();
            while let Some(result) = members.next().await {
                reports.add(result);
            }
            reports.into_result()
        }
    }
}
