//! What the parts of a running consumer share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tower_rabbitmq_layers::{Source, driver::Driver};

use super::{
    Options,
    clean_returns::CleanReturns,
    control::{Control, Counts, Member, Membership, Tally},
    settle::{Copying, Rungs},
};
use crate::{
    broker::{
        Broker,
        registry::{Activity, Registration},
    },
    link::Event,
    telemetry::ConsumeMetrics,
    topology::{Partitions, SideQueues},
    wire::Error,
};

pub(super) struct Context {
    pub(super) broker: Broker,
    pub(super) control: Arc<Control>,
    pub(super) member: Arc<Member>,
    pub(super) side: SideQueues,
    pub(super) options: Options,
    pub(super) metrics: Arc<ConsumeMetrics>,
    pub(super) copying: Copying,
    pub(super) rungs: Rungs,
    pub(super) clean_returns: CleanReturns,
    has_inlet: AtomicBool,
}

impl Context {
    pub(super) fn begin(
        broker: Broker,
        options: Options,
        registration: Registration,
        membership: &mut Membership,
    ) -> Arc<Self> {
        let control = membership.control.clone();
        let queue = &options.partition.clone().unwrap_or_else(|| control.queue.clone());
        let prefetch = control.group.read(|group| group.prefetch);
        let shutdown = options.stage(&broker);
        let driver =
            Driver::new(queue, prefetch, options.subscriptions, shutdown, options.drain_bound);
        driver.set_max_message_size(broker.outbound().max_message_size);
        driver.set_virtual_host(broker.virtual_host());
        // A message is the same in whichever partition it is, also after their number has changed.
        if options.partition.is_some() {
            driver.set_scope(&control.queue);
        }
        if let Some(scope) = &options.scope {
            broker.registry().forget_failures(scope);
            driver.set_scope(scope);
            registration.update(|entry| entry.queue.clone_from(scope));
        }
        registration.update(|entry| {
            entry.source = Some(driver.source().clone());
            entry.is_a_reader = options.on_stream_failure.is_some();
        });
        let stuck = registration.update(|entry| entry.stuck.clone());
        let member = Arc::new(Member { driver, registration, stuck, counts: Counts::default() });
        membership.begin(member.clone());

        let context = Arc::new(Self {
            side: options.side_queues(&broker, queue),
            metrics: Arc::new(ConsumeMetrics::new(&control.queue)),
            copying: Copying::default(),
            rungs: Rungs::default(),
            clean_returns: CleanReturns::default(),
            has_inlet: AtomicBool::new(false),
            control,
            broker,
            member,
            options,
        });
        context.member.driver.set_observer(Arc::downgrade(&context.metrics) as _);
        context
    }

    pub(super) fn source(&self) -> &Source {
        self.member.driver.source()
    }

    /// The queues that its group consumes.
    pub(super) fn queues(&self) -> Vec<String> {
        let partitions = self.options.partitions.as_ref();
        partitions.map_or_else(|| vec![self.control.queue.clone()], Partitions::queues)
    }

    /// Returns the activity before.
    pub(super) fn set_activity(&self, activity: Activity) -> Option<Activity> {
        if matches!(activity, Activity::Subscribed) {
            let queues = self.options.partitions.as_ref().map_or(1, Partitions::count);
            self.control.group.update(|group| {
                group.subscribed.insert(self.source().queue().to_owned());
                group.has_started = group.subscribed.len() == queues;
            });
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

    pub(super) fn note_lost(&self, cause: Error, has_subscribed: bool) {
        let queue = self.source().queue().to_owned();
        if has_subscribed
            && !matches!(
                self.set_activity(Activity::Resubscribing(cause.clone())),
                Some(Activity::Resubscribing(_))
            )
        {
            self.broker.announcer().announce(Event::SubscriptionLost { queue, cause });
        } else {
            tracing::warn!(queue, %cause, "not subscribed yet");
            if !has_subscribed {
                self.member.registration.note_obstacle(cause);
            }
        }
    }

    /// Tells the handles and the metrics what the consumer holds.
    pub(super) fn show_counts(
        &self,
        running: usize,
        Tally { waiting, settling, unsettled }: Tally,
    ) {
        let counts = &self.member.counts;
        counts.waiting.store(waiting, Relaxed);
        counts.running.store(running, Relaxed);
        counts.settling.store(settling, Relaxed);
        counts.unsettled.store(unsettled, Relaxed);
        self.metrics.waiting.set(waiting);
        self.metrics.settling.set(settling);
    }

    pub(super) fn is_being_added(&self) -> bool {
        self.options.joins_late && !self.control.group.read(|group| group.has_started)
    }

    /// Whether copies can go back through the queue's [inlet](crate::topology::rung).
    pub(super) fn has_inlet(&self) -> bool {
        self.has_inlet.load(Relaxed)
    }

    pub(super) fn set_has_inlet(&self, has_inlet: bool) {
        self.has_inlet.store(has_inlet, Relaxed);
    }

    /// The side queues that suit what is now known of the queue.
    pub(super) fn side_queues(&self) -> SideQueues {
        let side = self.side.clone();
        let is_ours_to_choose =
            !side.is_shared && self.broker.declared().queue(&side.dead_letter()).is_none();
        SideQueues {
            replicated: side.replicated
                || (is_ours_to_choose && self.control.facts().is_replicated()),
            keeps_keys: self.has_inlet(),
            ..side
        }
    }
}
