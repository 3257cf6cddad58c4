//! Whether a message is working or only waiting.
//!
//! tower's timeout gives one error for a slow handler and for a long queue, and only the first should
//! cost an attempt. So whatever makes a message wait, or starts its work, says so here.

use std::{
    sync::atomic::{
        AtomicBool, AtomicU8,
        Ordering::{AcqRel, Acquire, Release, SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Message, interrupted::NextRun};
use crate::format::names;

/// A deferred message holds a prefetch slot while it pauses, so a longer pause delays those behind it.
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttemptState {
    Unmarked,
    Waiting,
    Started,
}

#[derive(Default)]
pub(super) struct Attempt {
    /// A [`AttemptState`].
    progress: AtomicU8,
    /// From the consumer's call until the stack has answered or been dropped.
    is_with_the_stack: AtomicBool,
    rerun: Mutex<Option<Rerun>>,
    /// It outlasts a call of the stack, which a timeout further out may drop in a wait.
    next_run: Mutex<Option<NextRun>>,
}

/// The latest run in place within one call of the stack.
#[derive(Clone, Copy)]
pub(crate) enum Rerun {
    Awaited,
    Began(Instant),
}

/// Waiting and starting.
impl Message {
    /// Awaits what the message needs before its work can start, such as its turn. A timeout meanwhile
    /// costs no attempt, however often it happens.
    ///
    /// It gives `None` once the message [is withdrawn](Self::is_withdrawn), and the answer should then
    /// be [`Outcome::requeue`](crate::Outcome::requeue). Dropping it drops `needed`.
    pub async fn wait<T>(&self, needed: impl Future<Output = T>) -> Option<T> {
        self.set_progress(AttemptState::Waiting);
        let got = tokio::select! {
            biased;
            () = self.source().shutdown().draining() => return None,
            _ = self.settlement() => return None,
            got = needed => got,
        };
        // A batch starts its members from another task, while they wait for its answer.
        let (waiting, unmarked) = (AttemptState::Waiting as u8, AttemptState::Unmarked as u8);
        let _ = self.attempt().progress.compare_exchange(waiting, unmarked, AcqRel, Acquire);
        Some(got)
    }

    /// Says that the work begins, and gives whether it [may](Self::may_start). If not, the answer
    /// should be [`Outcome::requeue`](crate::Outcome::requeue).
    ///
    /// [`handler`](crate::handler()) and [`from_fn`](crate::from_fn()) call this. Call it in a
    /// service of your own that ends a stack: from then on a timeout costs an attempt. Before it, a
    /// timeout is taken for queueing and defers the message, [ten times](Self::deferred_timeouts) at most.
    #[must_use]
    pub fn try_start(&self) -> bool {
        // Unless it is withdrawn, a `from_fn` goes on whatever the answer, so its time must count.
        if !self.is_withdrawn() {
            self.set_progress(AttemptState::Started);
        }
        self.may_start()
    }

    /// Takes back [`try_start`](Self::try_start), for a service that passes the message on to others,
    /// which may make it wait.
    pub fn mark_unstarted(&self) {
        self.set_progress(AttemptState::Unmarked);
    }

    /// Whether work on it may begin: it is not [withdrawn](Self::is_withdrawn), its consumer is not
    /// paused, and its time to live has not ended.
    pub fn may_start(&self) -> bool {
        !self.is_withdrawn() && !self.source().is_paused() && !self.has_expired()
    }

    /// Whether it will not run on this delivery: the drain has begun, its channel is gone, or it only
    /// [releases](crate::release_readiness) a service.
    pub fn is_withdrawn(&self) -> bool {
        self.is_stand_in || self.is_settled() || self.source().shutdown().is_draining()
    }

    /// Says that this message's future does no work until the guard is dropped.
    ///
    /// A message that may be crashing the process runs with no other. A layer that can keep a
    /// message waiting for long rests meanwhile, so that it holds up no such message, and no others
    /// if it is one.
    pub fn rest(&self) -> impl Drop + Send + use<> {
        self.source().rest()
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

    pub(crate) fn deferrals(&self) -> u32 {
        self.envelope.count(names::DEFERRALS, 0)
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|end| Instant::now() >= end)
    }

    /// The message with no body, and withdrawn.
    pub(crate) fn stand_in(&self) -> Self {
        let mut stand_in = self.clone();
        stand_in.set_body(Bytes::new());
        stand_in.is_stand_in = true;
        stand_in
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        self.is_stand_in
    }

    /// Readies it for another run in place, as this attempt. A time to live covers only the first run.
    pub(crate) fn rerun_as(&mut self, attempt: u32) {
        self.mark_unstarted();
        self.expires_at = None;
        self.envelope.attempt = attempt.max(1);
    }

    /// This clone, at the attempt of `other` if that is later.
    pub(crate) fn caught_up_with(mut self, other: &Self) -> Self {
        self.envelope.attempt = self.envelope.attempt.max(other.envelope.attempt);
        self
    }

    pub(crate) fn is_with_the_stack(&self) -> bool {
        self.attempt().is_with_the_stack.load(SeqCst)
    }

    pub(crate) fn set_with_the_stack(&self, is_with_the_stack: bool) {
        self.attempt().is_with_the_stack.store(is_with_the_stack, SeqCst);
    }

    pub(crate) fn rerun(&self) -> Option<Rerun> {
        *self.attempt().rerun.lock()
    }

    pub(crate) fn set_rerun(&self, rerun: Option<Rerun>) {
        *self.attempt().rerun.lock() = rerun;
    }

    pub(crate) fn next_run(&self) -> Option<NextRun> {
        *self.attempt().next_run.lock()
    }

    pub(crate) fn set_next_run(&self, next: NextRun) {
        *self.attempt().next_run.lock() = Some(next);
    }

    pub(crate) fn progress(&self) -> AttemptState {
        [AttemptState::Unmarked, AttemptState::Waiting, AttemptState::Started]
            [usize::from(self.attempt().progress.load(Acquire))]
    }

    fn set_progress(&self, progress: AttemptState) {
        self.attempt().progress.store(progress as u8, Release);
    }

    fn attempt(&self) -> &Attempt {
        &self.delivery().attempt
    }
}
