//! A consumer's settings.

use std::time::Duration;

use tower_rabbitmq_layers::{
    HeaderValue, RetryPolicy, Shutdown, format::limits::DEFAULT_CONSUMER_TIMEOUT,
};

use super::{Consumer, settle::OnFailure};
use crate::{
    broker::Broker,
    topology::{Partitions, SideNames, SideQueues},
    transport::{CONSUMER_PRIORITY, Terms},
};

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) declare: bool,
    pub(super) side_names: Option<SideNames>,
    pub(super) reject_failures: bool,
    pub(super) terms: Terms,
    pub(super) rungs: Option<RetryPolicy>,
    pub(super) accepts_lossy_rungs: bool,
    pub(super) drain_bound: Option<Duration>,
    pub(super) wait_out_backoff: bool,
    pub(super) pause_after: Duration,
    /// Half of the consumer timeout, which leaves the other half for the run.
    pub(super) longest_wait: Duration,
    pub(super) reject_uncopyable: bool,
    pub(super) check_at_start: bool,
    pub(super) parks_culprits: bool,
    pub(super) accepts_replies: bool,
    pub(super) must_be_alone: bool,
    /// Whether the stack is asked if it does, before the first subscription.
    pub(super) may_keep_order: bool,
    pub(super) stop_when_idle: Option<Duration>,
    pub(super) shutdown: Option<Shutdown>,
    pub(super) drains_others: bool,
    /// Whether it is added to a supervisor that runs already.
    pub(super) joins_late: bool,
    /// How many consumers its group has.
    pub(super) subscriptions: usize,
    /// Set for the reader of a stream.
    pub(super) on_stream_failure: Option<OnFailure>,
    /// Set for one that has a name.
    pub(super) scope: Option<String>,
    /// Set for a group that consumes a partitioned queue, and the member's own among those.
    pub(super) partitions: Option<Partitions>,
    pub(super) partition: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            declare: true,
            side_names: None,
            reject_failures: false,
            terms: Terms::default(),
            rungs: None,
            accepts_lossy_rungs: false,
            drain_bound: None,
            wait_out_backoff: false,
            pause_after: Duration::from_secs(5),
            longest_wait: DEFAULT_CONSUMER_TIMEOUT / 2,
            reject_uncopyable: false,
            check_at_start: true,
            parks_culprits: true,
            accepts_replies: false,
            must_be_alone: false,
            may_keep_order: false,
            stop_when_idle: None,
            shutdown: None,
            drains_others: true,
            joins_late: false,
            subscriptions: 1,
            on_stream_failure: None,
            scope: None,
            partitions: None,
            partition: None,
        }
    }
}

impl Options {
    /// The token that the consumer stops with.
    pub(super) fn stage<'a>(&'a self, broker: &'a Broker) -> &'a Shutdown {
        self.shutdown.as_ref().unwrap_or(broker.shutdown())
    }

    pub(super) fn side_queues(&self, broker: &Broker, queue: &str) -> SideQueues {
        let side = broker.declared().side_queues(queue, self.side_names.as_ref());
        SideQueues { rejects: self.reject_failures, ..side }
    }
}

/// Settings.
impl Consumer {
    /// How many deliveries it holds at once: waiting, running or in a short backoff. The default is
    /// 100, and the least 1.
    pub fn prefetch(self, prefetch: u16) -> Self {
        self.membership.control.group.update(|group| group.prefetch = prefetch.max(1));
        self
    }

    /// Whether it declares `{queue}.dlq`, `{queue}.parked` and rungs, as it does by default. Turn
    /// that off where an operator owns the queues. It then [checks](Self::check) that they are there.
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
    /// exchange, or that routes nowhere, the message is dropped.**
    /// `tower-rabbitmq doctor --reject-failures` checks this.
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

    /// Whether retries may wait on an existing rung that is not known to dead-letter at least once, such
    /// as a classic one. **That drops them if the broker restarts, or the queue is full, when their
    /// wait ends.**
    pub fn accept_lossy_rungs(mut self, accept: bool) -> Self {
        self.options.accepts_lossy_rungs = accept;
        self
    }

    /// A bound for this consumer's drain that is shorter than the shutdown's. It counts from the
    /// start of the drain, and so leaves out any lead time.
    pub fn drain_bound(mut self, bound: Duration) -> Self {
        self.options.drain_bound = Some(bound);
        self
    }

    /// Whether the drain waits for a short backoff to end, within the bound. By default the message
    /// is handed back at once, at the attempt that just failed. A wait that the handler asked for goes on.
    pub fn wait_out_backoff(mut self, wait: bool) -> Self {
        self.options.wait_out_backoff = wait;
        self
    }

    /// How long the stack may be unready, with no handler running, before the consumer pauses: it
    /// unsubscribes and hands back all deliveries but one, until that one can run. The default is 5 s.
    /// Where a [pause](crate::control::ConsumerHandle::pause) keeps its deliveries, this one does too.
    pub fn pause_when_unready(mut self, duration: Duration) -> Self {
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

    /// Whether it runs messages that a [`ReplyLayer`](crate::reply::ReplyLayer) sent. By default it parks
    /// them, since a caller may name any queue for its reply, and could so have a reply taken for work.
    pub fn accept_replies(mut self, accept: bool) -> Self {
        self.options.accepts_replies = accept;
        self
    }

    /// Whether it subscribes only once its [check](Self::check) has passed, as it does by default. Turn
    /// that off if the consumer declares nothing, and its stack uses no `{queue}.dlq` or `{queue}.parked`.
    pub fn check_at_start(mut self, check: bool) -> Self {
        self.options.check_at_start = check;
        self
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

    /// For a stack that reads no body, so that no message of its queue can be what crashes the process.
    pub(crate) fn parking_no_culprit(mut self) -> Self {
        self.options.parks_culprits = false;
        self
    }

    /// Refuses a queue that is seen to let other consumers work beside this one.
    pub(crate) fn only_alone(mut self) -> Self {
        self.options.must_be_alone = true;
        self.options.may_keep_order = true;
        self
    }

    pub(crate) fn declares(&self) -> bool {
        self.options.declare
    }

    /// A message may have waited for half of the consumer timeout, so this is the other half.
    pub(crate) fn longest_run(&self) -> Duration {
        self.options.longest_wait
    }

    pub(crate) fn drains_others(&self) -> bool {
        self.options.drains_others
    }

    pub(crate) fn joins_late(&self) -> bool {
        self.options.joins_late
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
}
