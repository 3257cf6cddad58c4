//! Feeds a stack from a queue, and settles what it decides.
//!
//! `serve` is the running phase and `drain` the last. Both drive a `session`, which holds one
//! channel's deliveries, and the `handlers`, which outlive channels. `state` makes the
//! decisions, `admission` carries out those about starting, and `settle` those about ending.

mod admission;
mod check;
mod drain;
mod handlers;
mod receive;
mod serve;
mod session;
mod settle;
mod state;
mod timer;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tower_rabbitmq_layers::{
    RetryPolicy, Source, Stack, driver::Driver, format::limits::DEFAULT_CONSUMER_TIMEOUT,
};

use self::{handlers::Handlers, session::Session, settle::ReturnRoute, state::intake::Intake};
use crate::{
    broker::{
        Broker,
        registry::{Activity, Registration},
        stuck::StuckForwards,
    },
    link::Event,
    telemetry::ConsumeMetrics,
    topology::SideQueues,
    transport::memory::ExpectedConsumer,
    wire::{Report, Reports, Result},
};

/// Feeds one queue's deliveries to a [`Stack`] until the shutdown, and then drains.
///
/// Each delivery runs in a task of its own, so without a concurrency limit in the stack as many run
/// at once as the prefetch allows. From the moment it is made, readiness waits for it to subscribe.
#[derive(Debug)]
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer {
    broker: Broker,
    queue: String,
    options: Options,
    registration: Registration,
    _expected: Option<ExpectedConsumer>,
}

#[derive(Clone, Debug)]
struct Options {
    prefetch: u16,
    declare: bool,
    rungs: Option<RetryPolicy>,
    drain_bound: Option<Duration>,
    wait_out_backoff: bool,
    pause_after: Duration,
    /// Half of the consumer timeout, which leaves the other half for the run.
    longest_wait: Duration,
    reject_uncopyable: bool,
    check_at_start: bool,
    drains_others: bool,
    /// How many consumers its group has.
    subscriptions: usize,
}

/// What the parts of a running consumer share.
struct Context {
    broker: Broker,
    driver: Driver,
    side: SideQueues,
    options: Options,
    metrics: Arc<ConsumeMetrics>,
    registration: Registration,
    stuck: Arc<StuckForwards>,
    declaring: tokio::sync::Mutex<()>,
    return_route: ReturnRoute,
}

struct Worker {
    context: Arc<Context>,
    intake: Intake,
    handlers: Handlers,
    session: Option<Session>,
    /// How many it has begun.
    sessions: u64,
}

impl Consumer {
    /// A consumer of `queue`, which must exist.
    pub fn new(broker: &Broker, queue: impl Into<String>) -> Self {
        let queue = queue.into();
        let options = Options {
            prefetch: 100,
            declare: true,
            rungs: None,
            drain_bound: None,
            wait_out_backoff: false,
            pause_after: Duration::from_secs(5),
            longest_wait: DEFAULT_CONSUMER_TIMEOUT / 2,
            reject_uncopyable: false,
            check_at_start: true,
            drains_others: true,
            subscriptions: 1,
        };
        Self {
            registration: broker.registry().register(&queue),
            _expected: broker.memory().map(|memory| memory.expect_consumer(&queue)),
            broker: broker.clone(),
            queue,
            options,
        }
    }

    /// How many deliveries it holds at once: waiting, running or in a short backoff. The default is
    /// 100, and the least 1.
    pub fn prefetch(mut self, prefetch: u16) -> Self {
        self.options.prefetch = prefetch.max(1);
        self
    }

    /// Whether it declares `{queue}.dlq`, `{queue}.parked` and rungs, as it does by default. Turn
    /// that off where an operator owns the queues; a missing rung is then waited out in process.
    pub fn declare(mut self, declare: bool) -> Self {
        self.options.declare = declare;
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
    /// [declare](Self::declare), also if its dead-letter or parked queue is missing, or the exchange
    /// that its [rungs](Self::rungs) need. The error names each, and its remedy.
    pub async fn check(&self) -> Result<()> {
        check::check(&self.broker, &self.queue, &self.options).await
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
        let Self { broker, queue, options, registration, _expected } = self;
        let driver = Driver::new(
            &queue,
            options.prefetch,
            options.subscriptions,
            broker.shutdown(),
            options.drain_bound,
        );
        let shutdown = driver.source().shutdown().clone();
        let _hold = shutdown.hold();
        registration.update(|entry| entry.source = Some(driver.source().clone()));
        let context = Arc::new(Context {
            side: broker.declared().side_queues(&queue),
            metrics: Arc::new(ConsumeMetrics::new(&queue)),
            stuck: registration.update(|entry| entry.stuck.clone()),
            declaring: Default::default(),
            return_route: ReturnRoute::default(),
            broker,
            driver,
            options,
            registration,
        });
        context.driver.set_observer(Arc::downgrade(&context.metrics) as _);
        context.zero_failure_counters();

        let mut worker = Worker {
            intake: Intake::new(
                context.options.prefetch,
                context.options.pause_after,
                context.options.longest_wait,
            ),
            handlers: Handlers::new(context.clone()),
            context: context.clone(),
            session: None,
            sessions: 0,
        };
        let mut reports = Reports::default();
        tokio::select! {
            biased;
            () = shutdown.draining() => {}
            Err(failure) = worker.serve(stack) => {
                tracing::error!(queue, %failure, "the consumer failed");
                context.registration.set(Activity::Failed(failure.clone()));
                if context.options.drains_others {
                    context.broker.shutdown().trigger();
                }
                reports.add(Err(failure));
            }
            never = context.check_until_mended() => match never {},
        }
        reports.add(Ok(worker.drain().await.into()));
        reports.into_result()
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
        let options = Options { check_at_start: false, ..self.options.clone() };
        let another = |_| Self { options: options.clone(), ..Self::new(&self.broker, &self.queue) };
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

impl Context {
    fn source(&self) -> &Source {
        self.driver.source()
    }

    fn note_subscribed(&self) {
        let queue = self.source().queue();
        match self.registration.set(Activity::Subscribed) {
            Some(Activity::Starting) => {
                tracing::info!(queue, prefetch = self.source().prefetch(), "subscribed");
            }
            Some(Activity::Resubscribing(_)) => {
                self.broker.announcer().announce(Event::Resubscribed { queue: queue.to_owned() });
            }
            _ => {}
        }
    }
}
