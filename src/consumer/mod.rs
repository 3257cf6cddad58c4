//! Feeds a stack from a queue, and settles what it decides.
//!
//! `run` has a consumer's life, in which `serve` is the running phase and `drain` the last. Both drive a `session`, which holds one
//! channel's deliveries, and the `handlers`, which outlive channels. `state` makes the
//! decisions, `admission` carries out those about starting, and `settle` those about ending.

mod admission;
mod check;
mod control;
mod drain;
mod handle;
mod handlers;
mod idle;
mod receive;
mod run;
mod serve;
mod session;
mod settle;
mod state;
mod timer;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tower_rabbitmq_layers::{
    HeaderValue, RetryPolicy, Shutdown, Stack, format::limits::DEFAULT_CONSUMER_TIMEOUT,
};

pub use self::handle::{ConsumerHandle, ConsumerState, Status};
use self::{
    control::{Control, Group, Membership},
    run::{Context, Worker},
};
use crate::{
    broker::{Broker, registry::Registration},
    topology::{SideNames, SideQueues},
    transport::{CONSUMER_PRIORITY, Terms, memory::ExpectedConsumer},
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

#[derive(Clone, Debug)]
struct Options {
    declare: bool,
    side_names: Option<SideNames>,
    reject_failures: bool,
    terms: Terms,
    rungs: Option<RetryPolicy>,
    drain_bound: Option<Duration>,
    wait_out_backoff: bool,
    pause_after: Duration,
    /// Half of the consumer timeout, which leaves the other half for the run.
    longest_wait: Duration,
    reject_uncopyable: bool,
    check_at_start: bool,
    stop_when_idle: Option<Duration>,
    shutdown: Option<Shutdown>,
    drains_others: bool,
    /// Whether it is added to a supervisor that runs already.
    joins_late: bool,
    /// How many consumers its group has.
    subscriptions: usize,
}

impl Consumer {
    /// A consumer of `queue`, which must exist.
    pub fn new(broker: &Broker, queue: impl Into<String>) -> Self {
        let options = Options {
            declare: true,
            side_names: None,
            reject_failures: false,
            terms: Terms::default(),
            rungs: None,
            drain_bound: None,
            wait_out_backoff: false,
            pause_after: Duration::from_secs(5),
            longest_wait: DEFAULT_CONSUMER_TIMEOUT / 2,
            reject_uncopyable: false,
            check_at_start: true,
            stop_when_idle: None,
            shutdown: None,
            drains_others: true,
            joins_late: false,
            subscriptions: 1,
        };
        let control = Control {
            queue: queue.into(),
            declared: broker.declared().clone(),
            group: Watched::new(Group { prefetch: DEFAULT_PREFETCH, ..Group::default() }),
        };
        Self::in_group(broker, Arc::new(control), options)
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

    /// How many deliveries it holds at once: waiting, running or in a short backoff. The default is
    /// 100, and the least 1.
    pub fn prefetch(self, prefetch: u16) -> Self {
        self.membership.control.group.update(|group| group.prefetch = prefetch.max(1));
        self
    }

    /// Whether it declares `{queue}.dlq`, `{queue}.parked` and rungs, as it does by default. Turn
    /// that off where an operator owns the queues; a missing rung is then waited out in process.
    pub fn declare(mut self, declare: bool) -> Self {
        self.options.declare = declare;
        self
    }

    /// Uses side queues and exchanges of these names. By default it uses those that its broker
    /// [declared](crate::Queue::side_names) the queue with, and otherwise the usual ones.
    pub fn side_names(mut self, names: SideNames) -> Self {
        self.options.side_names = Some(names);
        self
    }

    /// Whether it leaves dead-lettering to the queue's own arguments or policy. It then rejects what it
    /// would have copied to the dead-letter or parked queue, unless that queue is [named](Self::side_names).
    ///
    /// The reason is logged, and the message does not carry it. **If the queue has no dead-letter
    /// exchange, or that routes nowhere, the message is dropped.** `tower-rabbitmq doctor` checks this.
    pub fn reject_failures(mut self, reject: bool) -> Self {
        self.options.reject_failures = reject;
        self
    }

    /// Its priority among the queue's consumers. One of a lower priority gets messages only while all
    /// those above it have their prefetch. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.argument(CONSUMER_PRIORITY, priority)
    }

    /// Sets an argument of its subscription.
    pub fn argument(mut self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        self.options.terms.arguments.insert(name, value);
        self
    }

    /// Whether it must be the only consumer of its classic queue. It fails to start if there is another,
    /// and waits its turn if one has come between after a reconnect. For replicas that stand by, and
    /// for a quorum queue, use a [single active consumer](crate::Queue::single_active_consumer).
    pub fn exclusive(mut self, is_exclusive: bool) -> Self {
        self.options.terms.is_exclusive = is_exclusive;
        self.membership.control.group.update(|group| group.is_exclusive = is_exclusive);
        self
    }

    /// Declares the rungs of `policy` at start-up, so that a clash shows then. Otherwise each is
    /// declared on first use.
    pub fn rungs(mut self, policy: &RetryPolicy) -> Self {
        self.options.rungs = Some(policy.clone());
        self
    }

    /// A bound for this consumer's drain that is shorter than the shutdown's. It counts from the
    /// start of the drain, and so leaves out any lead time.
    pub fn drain_bound(mut self, bound: Duration) -> Self {
        self.options.drain_bound = Some(bound);
        self
    }

    /// Whether the drain waits for a short backoff to end, within the bound. By default the message
    /// is handed back at once, at the attempt that just failed.
    pub fn wait_out_backoff(mut self, wait: bool) -> Self {
        self.options.wait_out_backoff = wait;
        self
    }

    /// How long the stack may be unready, with no handler running, before the consumer pauses: it
    /// unsubscribes and hands back all deliveries but one, until that one can run. The default is 5 s.
    pub fn pause_after(mut self, duration: Duration) -> Self {
        self.options.pause_after = duration;
        self
    }

    /// The broker's consumer timeout, if that is not RabbitMQ's 30 minutes. It counts from the
    /// delivery, so a message that has waited for half of it without starting is handed back, and
    /// the prefetch is narrowed. The least is 1 s.
    pub fn consumer_timeout(mut self, timeout: Duration) -> Self {
        self.options.longest_wait = timeout.max(Duration::from_secs(1)) / 2;
        self
    }

    /// Whether a message that is too large to be copied to the dead-letter or parked queue is rejected.
    /// By default it is held, and named in health.
    ///
    /// The broker sends a rejected message to the queue's own dead-letter exchange, with no reason.
    /// **If the queue has none, the message is dropped.**
    pub fn reject_uncopyable(mut self, reject: bool) -> Self {
        self.options.reject_uncopyable = reject;
        self
    }

    /// Whether it makes its [check](Self::check) when it starts, as it does by default. What that
    /// finds is logged and degrades health until it is mended, and the consumer runs all the same.
    /// Turn it off if the consumer declares nothing, and its stack uses no `{queue}.dlq` or `{queue}.parked`.
    pub fn check_at_start(mut self, check: bool) -> Self {
        self.options.check_at_start = check;
        self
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

    /// Stops by itself once its queue is empty and it has held nothing for `duration`: no message that
    /// is prefetched, running or in a short backoff. Messages that wait on rungs are not waited for.
    ///
    /// The rest of the process goes on. A paused consumer is not idle.
    pub fn stop_when_idle(mut self, duration: Duration) -> Self {
        self.options.stop_when_idle = Some(duration);
        self
    }

    /// Stops by itself as soon as it [is idle](Self::stop_when_idle), which takes about half a second to see.
    pub fn stop_when_empty(self) -> Self {
        self.stop_when_idle(Duration::ZERO)
    }

    /// Drains with `shutdown` in place of the broker's token. That should be a
    /// [next stage](Shutdown::next_stage) or a [child](Shutdown::child) of the broker's.
    pub fn stop_with(mut self, shutdown: &Shutdown) -> Self {
        self.options.shutdown = Some(shutdown.clone());
        self
    }

    pub(crate) fn joining_late(mut self) -> Self {
        self.options.joins_late = true;
        self.registration.update(|entry| entry.is_awaited = false);
        self
    }

    /// Whether its failure triggers the shared shutdown, as it does by default.
    pub fn shutdown_on_failure(mut self, trigger: bool) -> Self {
        self.options.drains_others = trigger;
        self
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

impl Options {
    fn side_queues(&self, broker: &Broker, queue: &str) -> SideQueues {
        let side = broker.declared().side_queues(queue, self.side_names.as_ref());
        SideQueues { rejects: side.rejects || self.reject_failures, ..side }
    }
}
