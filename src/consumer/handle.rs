use std::sync::{Arc, atomic::Ordering::Relaxed};

use serde::Serialize;

use super::control::{Control, Group, Member};
use crate::{
    broker::registry::Activity,
    wire::{Error, ErrorKind, Report, Result},
};

/// Steers a [`Consumer`](crate::Consumer), all the subscriptions of its group, or the
/// [reader](crate::stream::Reader) of a stream. Clones share it.
///
/// It works before the consumer runs too, so a consumer can start paused.
///
/// ```
/// # use tower_rabbitmq::*;
/// # async fn steer(broker: Broker, orders: impl Stack) -> Result<(), Error> {
/// let consumer = Consumer::new(&broker, "orders");
/// let handle = consumer.handle();
/// tokio::spawn(consumer.run(orders));
///
/// handle.pause();
/// handle.set_prefetch(10)?;
/// handle.resume();
/// println!("{}", handle.stop().await?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct ConsumerHandle(pub(super) Arc<Control>);

/// What a consumer is doing. The counts are those of its whole group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Its state; in a group, the one furthest from consuming.
    pub state: ConsumerState,
    /// The prefetch of each subscription, as it was last set.
    pub prefetch: u16,
    /// The deliveries that have not been given to the stack yet.
    pub waiting: usize,
    /// The deliveries that the stack has.
    pub running: usize,
    /// The deliveries that the stack has answered, and that wait out a backoff or wait for a confirm.
    pub settling: usize,
    /// The deliveries whose forwards keep failing.
    pub stuck: usize,
}

/// The states of a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ConsumerState {
    /// It takes messages as they come.
    Consuming,
    /// It has not subscribed yet.
    Starting,
    /// Its stack is not ready, as when a breaker is open.
    Unready,
    /// It has lost its subscription, and is making another.
    Resubscribing,
    /// It has been [paused](ConsumerHandle::pause).
    Paused,
    /// It starts nothing more, and finishes what is running.
    Draining,
    /// It has drained, or was dropped.
    Stopped,
    /// It ended with an error, which [`ConsumerHandle::stopped`] gives.
    Failed,
}

impl ConsumerHandle {
    /// The consumer's queue.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// Starts nothing more until it is [resumed](Self::resume). Running handlers finish, as does a
    /// batch that is being gathered. Health shows the pause, and stays ready.
    ///
    /// The consumer unsubscribes and hands back what waits, so that other replicas can have it. It keeps
    /// its subscription and those messages if it is ordered or exclusive, if the queue has a single
    /// active consumer or could be deleted without one, or if the login may not read the queue's arguments.
    pub fn pause(&self) {
        self.wish(|group| group.is_paused = true);
    }

    /// Ends a [pause](Self::pause).
    pub fn resume(&self) {
        self.wish(|group| group.is_paused = false);
    }

    /// Changes the [prefetch](crate::Consumer::prefetch), of which the least is 1. The consumer hands
    /// nothing back, so a lower one takes hold as it works off what it has. A quorum queue takes back what was
    /// on its way at that moment, and delivers it again.
    ///
    /// # Errors
    /// [`ErrorKind::Conflict`] if the consumer is ordered, exclusive or a single active one, since a new
    /// prefetch takes a new subscription.
    pub fn set_prefetch(&self, prefetch: u16) -> Result<()> {
        let Control { queue, group, .. } = &*self.0;
        let is_ordered =
            group.read(|group| group.members.iter().any(|it| it.driver.source().is_ordered()));
        let obstacle = if is_ordered {
            "its consumer is ordered"
        } else if self.0.cancel_cost().hands_over() {
            "it has an exclusive or single active consumer"
        } else {
            self.wish(|group| group.prefetch = prefetch.max(1));
            return Ok(());
        };
        let text = format_args!("cannot change the prefetch of {queue:?}, because {obstacle}");
        Err(Error::new(ErrorKind::Conflict, text))
    }

    /// Drains this consumer alone, within its [bound](crate::Consumer::drain_bound), and then gives
    /// what [`stopped`](Self::stopped) does. Once the future has been polled, dropping it does not
    /// end the drain. A handler or a worker's task that awaits this for its own consumer waits for itself, until the bound.
    ///
    /// # Errors
    /// As [`Consumer::run`](crate::Consumer::run).
    pub async fn stop(&self) -> Result<Report> {
        self.begin_to_stop();
        self.stopped().await
    }

    /// Resolves when the consumer has ended for any reason, with what [`run`](crate::Consumer::run)
    /// gave. The report is empty if the consumer was dropped. Dropping the future has no effect.
    ///
    /// # Errors
    /// As [`Consumer::run`](crate::Consumer::run).
    pub async fn stopped(&self) -> Result<Report> {
        self.0.group.wait_for(Group::result).await
    }

    /// What the consumer is doing. It makes no round trip.
    pub fn status(&self) -> Status {
        self.0.group.read(|group| {
            let sum = |count: fn(&Member) -> usize| group.members.iter().map(|it| count(it)).sum();
            Status {
                state: state_of(group),
                prefetch: group.prefetch,
                waiting: sum(|member| member.counts.waiting.load(Relaxed)),
                running: sum(|member| member.counts.running.load(Relaxed)),
                settling: sum(|member| member.counts.settling.load(Relaxed)),
                stuck: sum(|member| member.stuck.count_from(0)),
            }
        })
    }

    pub(crate) fn begin_to_stop(&self) {
        self.wish(|group| group.is_stopping = true);
    }

    /// Stops it for a failure that is not its own, which health then shows as if it were.
    pub(crate) fn fail(&self, failure: &Error) {
        self.wish(|group| {
            if !std::mem::replace(&mut group.is_stopping, true) {
                group.failure = Some(failure.clone());
            }
        });
    }

    /// Resolves at its first subscription, while other partitions may still lack theirs.
    pub(crate) async fn may_have_messages(&self) {
        self.0.group.wait_for(|group| (!group.subscribed.is_empty()).then_some(())).await;
    }

    pub(crate) fn has_started(&self) -> bool {
        self.0.group.read(|group| group.has_started)
    }

    /// Resolves once it has subscribed, or has ended without ever doing so.
    pub(crate) async fn started(&self) -> Result<()> {
        let drained =
            || Error::new(ErrorKind::Shutdown, "the consumer was stopped before it subscribed");
        let verdict = |group: &Group| match group.has_started {
            true => Some(Ok(())),
            false => Some(Err(group.result()?.err().unwrap_or_else(drained))),
        };
        self.0.group.wait_for(verdict).await
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.group.read(|group| group.memberships == 0)
    }

    fn wish(&self, change: impl FnOnce(&mut Group)) {
        self.0.group.update(|group| {
            change(group);
            group.apply();
        });
    }
}

pub(super) fn state_of(group: &Group) -> ConsumerState {
    let of_member = |member: &Arc<Member>| match member.registration.activity() {
        _ if member.driver.source().shutdown().is_draining() => ConsumerState::Draining,
        _ if group.is_paused => ConsumerState::Paused,
        Some(Activity::Starting) | None => ConsumerState::Starting,
        Some(Activity::Paused) => ConsumerState::Unready,
        Some(Activity::Resubscribing(_)) => ConsumerState::Resubscribing,
        Some(Activity::Subscribed) => ConsumerState::Consuming,
        Some(Activity::Failed(_)) => ConsumerState::Draining,
    };
    match group.result() {
        Some(Ok(_)) => ConsumerState::Stopped,
        Some(Err(_)) => ConsumerState::Failed,
        None => group.members.iter().map(of_member).max_by_key(|&state| state as u8).unwrap_or(
            if group.has_started { ConsumerState::Draining } else { ConsumerState::Starting },
        ),
    }
}
