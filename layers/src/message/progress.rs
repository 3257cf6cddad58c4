//! How far a delivery has come, as the layers and the consumer tell one another.

use std::{
    sync::atomic::Ordering::{Acquire, Release},
    time::Duration,
};

use bytes::Bytes;

use super::Message;
use crate::{format::names, settle::Settlement};

/// A deferred message holds a prefetch slot while it pauses, so a longer pause delays those behind it.
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Unmarked,
    Waiting,
    Started,
}

/// Starting and ending.
impl Message {
    /// Claims the start of the work on this message. If this is false, the drain or a pause has begun
    /// or the delivery's channel is gone, and the answer should be [`Outcome::requeue`](crate::Outcome::requeue).
    ///
    /// [`handler`](crate::handler()) and [`from_fn`](crate::from_fn()) call this. Call it in a
    /// service of your own that ends a stack: from then on a timeout costs an attempt. Before it, a
    /// timeout is taken for queueing and defers the message, [ten times](Self::deferred_timeouts) at most.
    #[must_use]
    pub fn try_start(&self) -> bool {
        if self.is_withdrawn() {
            return false;
        }
        // In a pause too, since a `from_fn` runs whatever the answer, and its time must count.
        self.set_progress(Progress::Started);
        !self.source().is_paused()
    }

    /// Says that the message only waits for its turn, so that a timeout now costs nothing, however
    /// often it happens. Call [`mark_unstarted`](Self::mark_unstarted) before you pass it inward.
    pub fn mark_waiting(&self) {
        self.set_progress(Progress::Waiting);
    }

    /// Takes back [`try_start`](Self::try_start) or [`mark_waiting`](Self::mark_waiting), and leaves
    /// it to the services further in to say when the work starts.
    pub fn mark_unstarted(&self) {
        self.set_progress(Progress::Unmarked);
    }

    /// How often a timeout has deferred this message while nothing had said whether it was waiting
    /// or running. From ten on, such a timeout costs an attempt.
    pub fn deferred_timeouts(&self) -> u32 {
        self.envelope.count(names::TIMEOUTS, 0)
    }

    /// `first`, doubled for each time in a row that this message has been deferred, up to 2 s. A
    /// layer that waits this long before it defers does not copy a backlog round and round.
    pub fn backed_off(&self, first: Duration) -> Duration {
        match self.deferrals() {
            0 => first,
            deferrals => {
                let doubled = first
                    .max(Duration::from_millis(1))
                    .saturating_mul(2_u32.saturating_pow(deferrals));
                doubled.min(LONGEST_BACKOFF).max(first)
            }
        }
    }

    /// Whether work on this message should no longer begin: the drain has, or it is [settled](Self::settled).
    pub fn is_withdrawn(&self) -> bool {
        self.is_stand_in
            || self.delivery().settlement.initialized()
            || self.source().shutdown().is_draining()
    }

    /// Resolves when [`is_withdrawn`](Self::is_withdrawn) turns true. A layer that waits before it
    /// calls the inner service should also wait on this. Dropping it has no effect.
    pub async fn withdrawn(&self) {
        tokio::select! {
            biased;
            () = self.source().shutdown().draining() => {}
            () = self.settled() => {}
        }
    }

    /// Resolves when the consumer is done with this delivery: it was acked or handed back, or its
    /// channel died and the broker has it again. Dropping it has no effect.
    pub async fn settled(&self) {
        self.settlement().await;
    }

    /// Resolves when the consumer is done with this delivery, and says how it ended. Dropping it has
    /// no effect.
    ///
    /// That is only after the stack has answered, so await it in a task of its own. For work that
    /// must come before the ack, see [`Outcome::before_ack`](crate::Outcome::before_ack).
    pub async fn settlement(&self) -> Settlement {
        *self.delivery().settlement.wait().await
    }

    /// The message with no body, and [withdrawn](Self::is_withdrawn).
    ///
    /// A ready service may hold a permit of a shared limit, and only a call frees it. So a layer that
    /// answers by itself, and cannot drop its inner service, calls that with a stand-in and drops
    /// the future unpolled.
    #[must_use]
    pub fn stand_in(&self) -> Self {
        let mut stand_in = self.clone();
        stand_in.set_body(Bytes::new());
        stand_in.is_stand_in = true;
        stand_in
    }

    pub(crate) fn deferrals(&self) -> u32 {
        self.envelope.count(names::DEFERRALS, 0)
    }

    pub(crate) fn progress(&self) -> Progress {
        [Progress::Unmarked, Progress::Waiting, Progress::Started]
            [usize::from(self.delivery().progress.load(Acquire))]
    }

    /// Only the first call counts.
    pub(crate) fn set_settlement(&self, settlement: Settlement) {
        let _ = self.delivery().settlement.set(settlement);
    }

    fn set_progress(&self, progress: Progress) {
        self.delivery().progress.store(progress as u8, Release);
    }
}

/// For layers that decide what becomes of failures.
impl Message {
    /// Tells the services further in that this layer may yet overturn a failure, by retrying or
    /// deferring it. They then [postpone](crate::Outcome::postpone) what suits only a dead letter, and
    /// this layer must [apply](crate::Outcome::apply_postponed) that once it has decided.
    pub fn mark_provisional(&mut self) {
        self.is_provisional = true;
    }

    /// Whether a layer further out has called [`mark_provisional`](Self::mark_provisional).
    pub fn is_provisional(&self) -> bool {
        self.is_provisional
    }

    /// Says that a retry layer has this message. If it then ends in a timeout that no retry layer
    /// saw, the consumer warns that the two are in the wrong order.
    pub fn expect_retries(&self) {
        self.delivery().expects_retries.store(true, Release);
    }

    pub(crate) fn expects_retries(&self) -> bool {
        self.delivery().expects_retries.load(Acquire)
    }
}
