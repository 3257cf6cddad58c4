//! A consumer's life: it serves until the shutdown or a failure, and then drains.

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
};

use tower_rabbitmq_layers::{Source, Stack, driver::Driver};

use super::{
    Consumer, Options,
    admission::Admission,
    control::{Control, Counts, Member, Membership},
    gathering::Gathering,
    handlers::Handlers,
    session::Session,
    settle::Rungs,
    state::intake::Intake,
};
use crate::{
    broker::{
        Broker,
        registry::{Activity, Registration},
    },
    hand_over,
    link::Event,
    telemetry::ConsumeMetrics,
    topology::SideQueues,
    wire::{Error, Report, Reports, Result},
};

/// What the parts of a running consumer share.
pub(super) struct Context {
    pub(super) broker: Broker,
    pub(super) control: Arc<Control>,
    pub(super) member: Arc<Member>,
    pub(super) side: SideQueues,
    pub(super) options: Options,
    pub(super) metrics: Arc<ConsumeMetrics>,
    pub(super) declaring: tokio::sync::Mutex<()>,
    pub(super) has_warned_of_key: AtomicBool,
    pub(super) rungs: Rungs,
    /// Whether copies can go back through the queue's [inlet](crate::topology::rung).
    pub(super) has_inlet: AtomicBool,
}

pub(super) struct Engine {
    pub(super) context: Arc<Context>,
    pub(super) intake: Intake,
    pub(super) handlers: Handlers,
    pub(super) session: Option<Session>,
    pub(super) paused_acks: Gathering,
    /// How many it has begun.
    pub(super) sessions: u64,
}

pub(super) async fn run(
    consumer: Consumer,
    prepared: Result<()>,
    stack: impl Stack,
) -> Result<Report> {
    let Consumer { broker, options, registration, mut membership, _expected } = consumer;
    let context = Context::begin(broker, options, registration, &mut membership);
    let _hold = context.source().shutdown().hold();
    let result =
        hand_over::together(pin!(Engine::new(context).serve_and_drain(prepared, stack))).await;
    membership.end(result.clone());
    result
}

impl Engine {
    fn new(context: Arc<Context>) -> Self {
        let Options { pause_after, longest_wait, .. } = context.options;
        Self {
            intake: Intake::new(context.source().prefetch(), pause_after, longest_wait),
            handlers: Handlers::new(context.clone()),
            context,
            session: None,
            paused_acks: Gathering::default(),
            sessions: 0,
        }
    }

    async fn serve_and_drain(mut self, prepared: Result<()>, stack: impl Stack) -> Result<Report> {
        let context = self.context.clone();
        let mut admission = Admission::new(context.clone(), stack);
        let mut reports = Reports::default();
        tokio::select! {
            biased;
            () = context.source().shutdown().draining() => {}
            Err(failure) = async { prepared?; self.serve(&mut admission).await } => {
                context.note_failure(&failure);
                reports.add(Err(failure));
            }
            never = context.stop_when_idle() => match never {},
        }
        // Dropping the service gives up its place in line at any shared limit.
        let unasked = Some(admission).filter(|admission| !admission.has_been_asked());
        reports.add(Ok(self.drain(unasked).await.into()));
        reports.into_result()
    }
}

impl Context {
    pub(super) fn begin(
        broker: Broker,
        options: Options,
        registration: Registration,
        membership: &mut Membership,
    ) -> Arc<Self> {
        let control = membership.control.clone();
        let queue = &control.queue.clone();
        let prefetch = control.group.read(|group| group.prefetch);
        let shutdown = options.shutdown.as_ref().unwrap_or(broker.shutdown());
        let driver =
            Driver::new(queue, prefetch, options.subscriptions, shutdown, options.drain_bound);
        driver.set_max_message_size(broker.outbound().max_message_size);
        registration.update(|entry| entry.source = Some(driver.source().clone()));
        let stuck = registration.update(|entry| entry.stuck.clone());
        let member = Arc::new(Member { driver, registration, stuck, counts: Counts::default() });
        membership.begin(member.clone());

        let context = Arc::new(Self {
            side: options.side_queues(&broker, queue),
            metrics: Arc::new(ConsumeMetrics::new(queue)),
            declaring: Default::default(),
            has_warned_of_key: AtomicBool::new(false),
            rungs: Rungs::default(),
            has_inlet: AtomicBool::new(false),
            control,
            broker,
            member,
            options,
        });
        context.member.driver.set_observer(Arc::downgrade(&context.metrics) as _);
        context.zero_failure_counters();
        context
    }

    pub(super) fn source(&self) -> &Source {
        self.member.driver.source()
    }

    /// Returns the activity before.
    pub(super) fn set_activity(&self, activity: Activity) -> Option<Activity> {
        if matches!(activity, Activity::Subscribed) {
            self.control.group.update(|group| group.has_started = true);
        }
        self.member.registration.set(activity)
    }

    pub(super) fn note_subscribed(&self) {
        let queue = self.source().queue();
        match self.set_activity(Activity::Subscribed) {
            Some(Activity::Resubscribing(_)) => {
                self.broker.announcer().announce(Event::Resubscribed { queue: queue.to_owned() });
            }
            Some(Activity::Starting) => {
                let paused = self.source().is_paused().then_some(true);
                tracing::info!(queue, prefetch = self.source().prefetch(), paused, "subscribed");
            }
            _ => {}
        }
    }

    fn note_failure(&self, failure: &Error) {
        tracing::error!(queue = self.source().queue(), %failure, "the consumer failed");
        self.set_activity(Activity::Failed(failure.clone()));
        // Whoever adds a consumer to a running service is told if it cannot start.
        if self.options.drains_others && !self.is_being_added() {
            self.broker.shutdown().trigger();
        }
    }

    pub(super) fn is_being_added(&self) -> bool {
        self.options.joins_late && !self.control.group.read(|group| group.has_started)
    }
}
