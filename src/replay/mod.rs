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
//! A message is removed only after its copy has been confirmed. If the future is dropped or the
//! process dies, each message is in one queue or both. A shutdown stops the work in good order.

mod failure;
mod filter;
mod lines;
pub(crate) mod safety;
mod scan;

use std::{collections::BTreeMap, fmt, io, num::NonZeroU32, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{MissedTickBehavior, interval};
use tower_rabbitmq_layers::{PublishError, RetryPolicy};

pub use self::{
    failure::{Failure, State},
    filter::Filter,
};
use self::{
    safety::{Looks, Safety},
    scan::{Scan, Seen},
};
use crate::{
    broker::Broker,
    topology::{QueueStatus, SideQueues},
    wire::{Content, Error, ErrorKind, Result},
};

/// The failed messages of one queue: those in `{queue}.dlq` and `{queue}.parked`.
#[derive(Clone)]
#[must_use]
pub struct Failures {
    broker: Broker,
    side: SideQueues,
    filter: Filter,
    limit: u64,
    rate: Option<NonZeroU32>,
    risk_delivery_limit: bool,
    /// By queue, what the management API has shown.
    shown: BTreeMap<String, Looks>,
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
    /// Whether the shutdown ended it early.
    pub interrupted: bool,
}

enum Action<'a> {
    Look(&'a mut (dyn FnMut(&Failure) -> io::Result<()> + Send)),
    Replay,
    Discard,
}

impl Failures {
    /// All failed messages of `queue`.
    pub fn of(broker: &Broker, queue: impl Into<String>) -> Self {
        Self {
            broker: broker.clone(),
            side: SideQueues::of(queue),
            filter: Filter::new(),
            limit: u64::MAX,
            rate: None,
            risk_delivery_limit: false,
            shown: BTreeMap::new(),
            on_progress: None,
        }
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

    /// Allows reading a queue that is not known to be classic. On a quorum queue every look counts
    /// as a delivery, and a message past the delivery limit (20 by default) is dropped.
    ///
    /// A queue that drops a message at the first look is refused even so. That is one with a limit
    /// of 0 or, before RabbitMQ 4.0, of -1. On those versions, a login that lacks the `configure`
    /// permission cannot rule that out, and so reads only classic queues.
    pub fn risk_delivery_limit(self, risk_delivery_limit: bool) -> Self {
        Self { risk_delivery_limit, ..self }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn shown(self, shown: BTreeMap<String, Looks>) -> Self {
        Self { shown, ..self }
    }

    /// Calls `report` as the work goes on.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    /// The name and status of the queue, its dead-letter and parked queues, and the rungs of `policy`.
    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// As [`Broker::queue_status`].
    pub async fn status(&self, policy: &RetryPolicy) -> Result<Vec<(String, Option<QueueStatus>)>> {
        let rungs = self.side.rungs_of(policy)?.into_iter().map(|delay| self.side.rung(delay));
        let mut all = Vec::new();
        for queue in [self.side.source.clone(), self.side.dead_letter(), self.side.parked()]
            .into_iter()
            .chain(rungs.collect::<Vec<_>>())
        {
            let status = self.broker.queue_status(&queue).await?;
            all.push((queue, status));
        }
        Ok(all)
    }

    /// Calls `look` for each, and leaves them where they are. An error from it ends the walk.
    /// Dropping the future puts back what it holds.
    ///
    /// # Errors
    /// That error; [`ErrorKind::NotFound`] if neither queue exists; [`ErrorKind::DeliveryLimit`]; or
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
    pub async fn replay(&self) -> Result<Progress> {
        self.require(&self.side.source).await?;
        self.run(Action::Replay).await
    }

    /// Deletes each, for good.
    /// Dropping the future keeps those not yet reached.
    ///
    /// # Errors
    /// As [`for_each`](Self::for_each).
    pub async fn discard(&self) -> Result<Progress> {
        self.run(Action::Discard).await
    }

    async fn run(&self, mut action: Action<'_>) -> Result<Progress> {
        let _hold = self.broker.shutdown().hold();
        let (mut progress, mut scans) = (Progress::default(), Vec::new());
        for state in self.filter.states() {
            let queue = self.queue_of(state);
            let shown = self.shown.get(&queue).copied();
            let safety = Safety { accepts_risk: self.risk_delivery_limit, shown };
            scans.extend(Scan::prepare(&self.broker, state, queue, safety).await?);
        }
        if scans.is_empty() {
            self.require(&self.side.source).await?;
        }
        progress.total = scans.iter().map(Scan::remaining).sum();

        for mut scan in scans {
            let walked = self.walk(&mut scan, &mut action, &mut progress).await;
            let returned = scan.give_back().await;
            walked.and(returned)?;
        }
        Ok(progress)
    }

    async fn walk(
        &self,
        scan: &mut Scan,
        action: &mut Action<'_>,
        progress: &mut Progress,
    ) -> Result<()> {
        let mut pace = self.rate.filter(|_| matches!(action, Action::Replay)).map(|rate| {
            // Timers are no finer than a millisecond, so a high rate goes in steps of several.
            let step = rate.get().div_ceil(100);
            let mut ticks = interval(Duration::from_secs(step.into()) / rate.get());
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            (step as usize, ticks)
        });

        while progress.matched < self.limit && scan.remaining() > 0 {
            let wanted = self.limit - progress.matched;
            let mut window =
                scan.next_window(if self.filter.passes_all() { wanted } else { u64::MAX }).await?;
            progress.seen += window.len() as u64;
            window.retain(|seen| {
                seen.failure.failed_on_queue(&self.side.source) && self.filter.passes(&seen.failure)
            });
            window.truncate(wanted.try_into().unwrap_or(usize::MAX));

            for step in window.chunks(pace.as_ref().map_or(usize::MAX, |(step, _)| *step)) {
                if let Some((_, ticks)) = &mut pace {
                    ticks.tick().await;
                }
                if self.broker.shutdown().is_triggered() {
                    break;
                }
                self.act(scan, action, step).await?;
                progress.matched += step.len() as u64;
                self.report(*progress);
            }
            self.report(*progress);
            if self.broker.shutdown().is_triggered() {
                progress.interrupted = true;
                break;
            }
        }
        Ok(())
    }

    async fn act(&self, scan: &mut Scan, action: &mut Action<'_>, step: &[Seen]) -> Result<()> {
        let results = match action {
            Action::Look(look) => {
                let looked = step.iter().try_for_each(|seen| look(&seen.failure));
                return looked
                    .map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot write", error));
            }
            Action::Discard => vec![Ok(()); step.len()],
            Action::Replay => {
                let (from, to) = (self.queue_of(scan.state), &self.side.source);
                let mut copies = Vec::new();
                for seen in step {
                    copies.push(
                        self.publish(|frame_size| seen.failure.replayed(&from, to, frame_size)),
                    );
                }
                // A long list is polled in order, too.
                join_all(copies).await
            }
        };
        scan.remove(
            step.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(seen, _)| seen),
        )?;
        results.into_iter().collect()
    }

    async fn publish(&self, content: impl FnOnce(usize) -> Content) -> Result<()> {
        let make = |frame_size| Ok::<_, PublishError>(content(frame_size));
        let sent = self.broker.outbound().send(true, make).await;
        sent.map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot publish", error))
    }

    fn queue_of(&self, state: State) -> String {
        match state {
            State::Dead => self.side.dead_letter(),
            State::Parked => self.side.parked(),
        }
    }

    async fn require(&self, queue: &str) -> Result<()> {
        let missing =
            || Error::new(ErrorKind::NotFound, format_args!("there is no queue {queue:?}"));
        self.broker.queue_status(queue).await?.map(drop).ok_or_else(missing)
    }

    fn report(&self, progress: Progress) {
        self.on_progress.iter().for_each(|report| report(progress));
    }
}

impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failures")
            .field("queue", &self.side.source)
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
