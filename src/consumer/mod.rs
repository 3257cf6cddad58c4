//! Feeds a stack from a queue, and settles what it decides.
//!
//! `serve` is the running phase and `drain` the last. Both drive a `session`, which holds one
//! channel's deliveries, and the `handlers`, which outlive channels. `state` makes the
//! decisions, `admission` carries out those about starting, and `settle` those about ending.

mod admission;
mod drain;
mod handlers;
mod serve;
mod session;
mod settle;
mod state;
mod timer;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tower_rabbitmq_layers::{RetryPolicy, Source, Stack, driver::Driver};

use self::{handlers::Handlers, session::Session, state::intake::Intake};
use crate::{
    broker::{
        Broker,
        registry::{Activity, Registration},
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
    metrics: ConsumeMetrics,
    registration: Registration,
    declaring: tokio::sync::Mutex<()>,
}

struct Worker {
    context: Arc<Context>,
    intake: Intake,
    handlers: Handlers,
    session: Option<Session>,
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

    /// A bound for this consumer's drain that is shorter than the shutdown's.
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
            metrics: ConsumeMetrics::new(&queue),
            declaring: Default::default(),
            broker,
            driver,
            options,
            registration,
        });

        let mut worker = Worker {
            intake: Intake::new(context.options.prefetch, context.options.pause_after),
            handlers: Handlers::new(context.clone()),
            context: context.clone(),
            session: None,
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
        let another =
            |_| Self { options: self.options.clone(), ..Self::new(&self.broker, &self.queue) };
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
        if let Some(Activity::Resubscribing(_)) = self.registration.set(Activity::Subscribed) {
            self.broker
                .announcer()
                .announce(Event::Resubscribed { queue: self.source().queue().to_owned() });
        }
    }
}
