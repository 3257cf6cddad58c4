//! Tokens that follow another, and the guards that hold a drain open.

use std::{
    iter,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{Shutdown, ShutdownInner, Stage};

pub(super) struct Family {
    parent: Option<Shutdown>,
    /// Set for a [next stage](Shutdown::next_stage). It starts the drain when the parent's work is done.
    starter: Option<AbortOnDropHandle<()>>,
    /// The guards of this token and of all that follow it.
    holds: TaskTracker,
    /// The same, but for those of its next stages.
    work: TaskTracker,
}

impl Default for Family {
    fn default() -> Self {
        // A closed tracker still hands out tokens, and its `wait` resolves whenever none is left.
        let closed_tracker = || {
            let tracker = TaskTracker::new();
            tracker.close();
            tracker
        };
        Self { parent: None, starter: None, holds: closed_tracker(), work: closed_tracker() }
    }
}

/// Parts and stages.
impl Shutdown {
    /// A token for a part of the process. It follows this one, and can also be triggered alone, with
    /// the same bound and no lead time. Connect a broker with it to be able to close that broker alone.
    #[must_use]
    pub fn child(&self) -> Self {
        self.child_with_bound(None)
    }

    /// A token for what this one's handlers and tasks depend on. Its drain begins when their drain
    /// has ended, or at the bound. That bound covers both, so stages make a shutdown no longer.
    ///
    /// ```
    /// # use tower_rabbitmq_layers::Shutdown;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let shutdown = Shutdown::new();
    /// let later = shutdown.next_stage();
    ///
    /// let work = shutdown.hold();
    /// shutdown.trigger();
    /// assert!(!later.is_draining());
    /// drop(work);
    /// later.draining().await;
    /// # }
    /// ```
    #[must_use]
    pub fn next_stage(&self) -> Self {
        let mut inner = self.follower(None);
        // With nothing to run a task on, it drains together with this one.
        if let Some(clock) = self.clock() {
            let draining = self.stage(Stage::Cancelled).child_token();
            inner.stages[Stage::Draining as usize] = draining.clone();
            let earlier = self.clone();
            let starter = clock.spawn(async move {
                earlier.draining().await;
                earlier.0.family.work.wait().await;
                draining.cancel();
            });
            inner.family.starter = Some(AbortOnDropHandle::new(starter));
        }
        Self(Arc::new(inner))
    }

    /// The token that this one descends from, or itself. A handler gets its consumer's token, and
    /// stops the whole process by triggering this one.
    pub fn root(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    /// Keeps the broker open for a task of your own, and any next stage running, until the guard is
    /// dropped or the bound and its grace have passed.
    pub fn hold(&self) -> ShutdownGuard {
        let mut tokens = Vec::new();
        let mut is_of_a_next_stage = false;
        for family in self.lineage().map(|token| &token.0.family) {
            tokens.push(family.holds.token());
            tokens.extend((!is_of_a_next_stage).then(|| family.work.token()));
            is_of_a_next_stage = family.starter.is_some();
        }
        ShutdownGuard { _tokens: tokens }
    }

    pub(crate) async fn released(&self) {
        self.0.family.holds.wait().await;
    }

    /// It has no lead time, so `bound` counts from its own trigger.
    pub(crate) fn child_with_bound(&self, bound: Option<Duration>) -> Self {
        Self(Arc::new(self.follower(bound)))
    }

    fn follower(&self, bound: Option<Duration>) -> ShutdownInner {
        ShutdownInner {
            stages: self.0.stages.each_ref().map(CancellationToken::child_token),
            bound: bound.or(self.0.bound),
            lead_time: Duration::ZERO,
            family: Family { parent: Some(self.clone()), ..Family::default() },
            clock: self.0.clock.clone(),
            timetable: OnceLock::new(),
        }
    }

    /// This token, its parent, and so on.
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |token| token.0.family.parent.as_ref())
    }
}

/// Holds the drain open until it is dropped. See [`Shutdown::hold`].
#[derive(Debug)]
#[must_use = "the drain is held open only while this lives"]
pub struct ShutdownGuard {
    _tokens: Vec<TaskTrackerToken>,
}
