//! Reads, replays, exports and discards dead-lettered and parked messages. The `tower-rabbitmq`
//! command is built on this.
//!
//! ```
//! # use tower_rabbitmq::{replay::{Failures, Filter}, *};
//! # async fn replay(broker: Broker) -> Result<(), Error> {
//! let failures = Failures::of(&broker, "orders").filter(Filter::new().reason("timed out"));
//! println!("replayed {}", failures.replay().await?.matched);
//! # Ok(()) }
//! ```
//!
//! AMQP cannot look at a message without taking it. So every operation holds what it has seen,
//! unacked and without its body, until it ends; the broker then has those back in their order. It
//! sees the messages that were there when it began, so a replay ends even if they fail again at once.
//!
//! On a quorum queue each such return counts towards a delivery limit. Our own have none, unless a policy
//! sets one, which AMQP does not show. So there it returns nothing. It moves every message to the back of
//! the queue as a copy, which leaves them in their order unless it is stopped early.
//!
//! A message is removed only after its copy has been confirmed. If the future is dropped or the
//! process dies, each message is in one queue or both. A shutdown stops the work in good order.

mod account;
mod failure;
mod filter;
mod lines;
mod moving;
mod places;
mod room;
mod safety;
mod scan;
mod walk;

use std::{collections::BTreeMap, fmt, io, num::NonZeroU32, sync::Arc};

use tower_rabbitmq_layers::{BoxError, PublishError, RetryPolicy};

pub use self::{
    failure::{Failure, State},
    filter::Filter,
    room::Drops,
    safety::Looks,
};
use self::{places::Places, room::ShowDrops, walk::Action};
use crate::{
    broker::Broker,
    topology::{Partitions, QueueStatus, SideNames, rung::other_name},
    wire::{Content, Error, ErrorKind, Result},
};

/// The failed messages of one queue: those in `{queue}.dlq` and `{queue}.parked`, or in queues that
/// you name.
#[derive(Clone)]
#[must_use]
pub struct Failures {
    broker: Broker,
    places: Places,
    filter: Filter,
    limit: u64,
    rate: Option<NonZeroU32>,
    risk_delivery_limit: bool,
    /// By queue, what the management API has shown.
    shown: BTreeMap<String, Looks>,
    show_drops: Option<ShowDrops>,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

/// How far an operation has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The messages that were there to look at.
    pub total: u64,
    /// Those looked at so far.
    pub seen: u64,
    /// Those that passed the filter, and have been dealt with.
    pub matched: u64,
    /// Those that it has taken and left, and that are not back in their queue yet.
    pub held: u64,
    /// Those that it has moved to the back of their queue, as copies.
    pub moved: u64,
    /// Whether the shutdown ended it early.
    pub interrupted: bool,
    /// Those that passed the filter, and were left because they failed on another queue.
    pub of_other_queues: u64,
    /// Those that passed the filter, and were left because they do not say where they failed.
    pub of_unknown_queues: u64,
    /// Those that passed the filter, and were not replayed because their queue no longer exists.
    pub of_missing_queues: u64,
    /// Those that passed the filter, and were not replayed because they failed on a stream.
    pub of_streams: u64,
}

impl Failures {
    /// All failed messages of `queue`. If `broker` declared it with
    /// [side names](crate::Queue::side_names), it looks in those queues.
    pub fn of(broker: &Broker, queue: impl Into<String>) -> Self {
        let side = broker.declared().side_queues(&queue.into(), None);
        let mut failures = Self::of_any_queue(broker, side.names);
        failures.places.source = Some(side.source);
        failures
    }

    /// All messages in the dead-letter and parked queues that `names` gives. A replay sends each to
    /// the queue that it says it [failed on](Failure::failed_on), and leaves those that do not say.
    pub fn of_any_queue(broker: &Broker, names: SideNames) -> Self {
        Self {
            broker: broker.clone(),
            places: Places { source: None, partitions: None, names, assumes_source: false },
            filter: Filter::new(),
            limit: u64::MAX,
            rate: None,
            risk_delivery_limit: false,
            shown: BTreeMap::new(),
            show_drops: None,
            on_progress: None,
        }
    }

    /// Looks in the queues of these names, in place of the usual ones. A dead-letter or parked queue
    /// that is named must exist.
    pub fn side_names(mut self, names: SideNames) -> Self {
        self.places.names = names;
        self
    }

    /// Takes a message that does not say where it failed to be this queue's.
    ///
    /// That is done anyway in a queue that is named after this one, such as `orders_error` for
    /// `orders`. Any other may be shared, so by default such messages are left where they are.
    pub fn assume_queue(mut self, assume: bool) -> Self {
        self.places.assumes_source = assume;
        self
    }

    /// The names of the queues that it looks in.
    pub fn queues(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.filter.states().into_iter().filter_map(|state| self.places.queue(state)).collect();
        names.dedup();
        names
    }

    /// Only those that pass `filter`.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// Only the first so many that pass the filter: dead letters before parked ones, oldest first.
    pub fn limit(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Replays at most this many a second. The whole must take less than the broker's consumer
    /// timeout (30 minutes) if the filter passes over any.
    pub fn rate(self, per_second: NonZeroU32) -> Self {
        Self { rate: Some(per_second), ..self }
    }

    /// Allows reading a queue that may have a delivery limit, and makes no copies. On a quorum queue every
    /// look then counts as a delivery, and a message past the limit (20 by default) is dropped.
    ///
    /// A queue that drops a message at the first look is refused even so. That is one with a limit
    /// of 0 or, before RabbitMQ 4.0, of -1. On those versions, a login that lacks the `configure`
    /// permission cannot rule that out, and so reads only classic queues.
    pub fn risk_delivery_limit(self, risk_delivery_limit: bool) -> Self {
        Self { risk_delivery_limit, ..self }
    }

    /// Says what looking does to the messages of `queue`, as the management API has shown. Only that sees policies.
    pub fn shown(mut self, queue: impl Into<String>, looks: Looks) -> Self {
        self.shown.insert(queue.into(), looks);
        self
    }

    /// Has a replay ask `show` what each queue that it sends to would drop. Otherwise it reads the queue's
    /// arguments, which takes the `configure` permission and shows no policy.
    pub fn drops_shown_by<F>(self, show: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Drops, BoxError>> + Send + 'static,
    {
        Self { show_drops: Some(Arc::new(move |queue| Box::pin(show(queue)))), ..self }
    }

    /// Calls `report` as the work goes on.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    /// The name and status of the queue, its dead-letter and parked queues, and the rungs of `policy`
    /// with their twins. A partitioned queue has the messages of all its partitions, and the consumers of
    /// the one that has fewest. A queue of which the login may not ask is left out.
    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// As [`Broker::queue_status`].
    pub async fn status(&self, policy: &RetryPolicy) -> Result<Vec<(String, Option<QueueStatus>)>> {
        let partitions = self.find_partitions().await?;
        let mut all = Vec::new();
        if let Some(partitions) = &partitions {
            all.push((partitions.name().to_owned(), self.status_of_all(partitions).await?));
        }
        let mut names =
            Vec::from_iter(self.places.source().filter(|_| all.is_empty()).map(str::to_owned));
        names.extend(
            [State::Dead, State::Parked].into_iter().filter_map(|it| self.places.queue(it)),
        );
        names.dedup();
        for queue in names {
            all.extend(self.visible_status(&queue).await?.map(|status| (queue, status)));
        }
        let Some(side) = self.places.side().filter(|_| partitions.is_none()) else {
            return Ok(all);
        };
        for rung in side.rungs_of(policy)?.into_iter().map(|delay| side.rung(delay)) {
            let twin = other_name(&rung);
            let Some(usual) = self.visible_status(&rung).await? else { continue };
            let other = self.visible_status(&twin).await?.flatten();
            if usual.is_some() || other.is_none() {
                all.push((rung, usual));
            }
            all.extend(other.map(|status| (twin, Some(status))));
        }
        Ok(all)
    }

    /// Calls `look` for each, and leaves them where they are. An error from it ends the walk.
    /// Dropping the future puts back what it holds.
    ///
    /// # Errors
    /// That error; [`ErrorKind::NotFound`] if neither queue exists, or one that you named does not;
    /// [`ErrorKind::DeliveryLimit`]; or
    /// a lost connection. Every other operation can fail in these ways too.
    pub async fn for_each(
        &self,
        mut look: impl FnMut(&Failure) -> io::Result<()> + Send,
    ) -> Result<Progress> {
        self.run(Action::Look(&mut look)).await
    }

    /// Sends each back to the queue that it failed on, and no other, at attempt 1. Its first-seen
    /// time is kept, so an age limit still applies.
    /// If the future is dropped, the last few may be in both queues.
    ///
    /// # Errors
    /// [`ErrorKind::Transfer`] if the queue refuses one. That one and the rest stay where they were.
    /// [`ErrorKind::NoRoom`] if the queue would [drop](Drops) messages.
    /// [`ErrorKind::InvalidInput`] if the queue is a stream, all of whose readers would get them again.
    pub async fn replay(&self) -> Result<Progress> {
        self.run(Action::Replay).await
    }

    /// Counts what [`replay`](Self::replay) would send, and sends nothing.
    /// Dropping the future puts back what it holds.
    ///
    /// # Errors
    /// As [`for_each`](Self::for_each).
    pub async fn dry_run(&self) -> Result<Progress> {
        self.run(Action::DryRun).await
    }

    /// Deletes each, for good.
    /// Dropping the future keeps those not yet reached.
    ///
    /// # Errors
    /// As [`for_each`](Self::for_each).
    pub async fn discard(&self) -> Result<Progress> {
        self.run(Action::Discard).await
    }

    async fn publish(&self, content: impl FnOnce(usize) -> Content) -> Result<()> {
        let make = |frame_size| Ok::<_, PublishError>(content(frame_size));
        let sent = self.broker.outbound().send(true, make).await;
        sent.map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot publish", error))
    }

    async fn find_partitions(&self) -> Result<Option<Partitions>> {
        let Some(source) = self.places.source() else { return Ok(None) };
        self.broker.find_partitions(source).await
    }

    async fn visible_status(&self, queue: &str) -> Result<Option<Option<QueueStatus>>> {
        match self.broker.queue_status(queue).await {
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(None),
            status => status.map(Some),
        }
    }

    async fn status_of_all(&self, partitions: &Partitions) -> Result<Option<QueueStatus>> {
        let mut all = QueueStatus { messages: 0, consumers: u32::MAX };
        for queue in partitions.queues() {
            let Some(one) = self.broker.queue_status(&queue).await? else { return Ok(None) };
            all.messages = all.messages.saturating_add(one.messages);
            all.consumers = all.consumers.min(one.consumers);
        }
        Ok(Some(all))
    }

    async fn require_source(&self) -> Result<()> {
        match self.places.source() {
            Some(source) if self.places.partitions.is_none() => self.require(source).await,
            _ => Ok(()),
        }
    }

    async fn require(&self, queue: &str) -> Result<()> {
        if self.may_exist(queue).await? { Ok(()) } else { Err(missing(queue)) }
    }

    /// Newer brokers answer only a login that has a permission on the queue. A copy for one that is
    /// missing after all comes back, and its message stays.
    async fn may_exist(&self, queue: &str) -> Result<bool> {
        Ok(self.visible_status(queue).await? != Some(None))
    }

    fn report(&self, progress: Progress) {
        self.on_progress.iter().for_each(|report| report(progress));
    }
}

fn missing(queue: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("there is no queue {queue:?}"))
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failures")
            .field("queue", &self.places.source())
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
