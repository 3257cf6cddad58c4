//! The token that every consumer, publisher and probe shares.

mod background;
mod builder;
mod family;
mod signal;

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{runtime::Handle, time::Instant};
use tokio_util::{
    sync::{CancellationToken, WaitForCancellationFutureOwned},
    task::AbortOnDropHandle,
};

use self::family::Family;
pub use self::{background::background, builder::ShutdownBuilder, family::ShutdownGuard};

/// After the bound, how long a cancelled handler has to give its verdict.
const GRACE: Duration = Duration::from_millis(500);
/// After the grace, how long the last forwards have to be confirmed.
const LAST_FORWARDS: Duration = Duration::from_secs(2);
/// After the last forwards, how long a channel has to close.
pub const CHANNEL_CLOSE: Duration = Duration::from_secs(2);

/// The moments of a shutdown, in order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Stage {
    /// Readiness turns false.
    Triggered,
    /// Nothing new starts.
    Draining,
    /// The bound: handlers are asked to stop.
    Cancelled,
    /// Handlers are aborted.
    GraceOver,
    /// Forwards are given up.
    Closing,
    /// Channels have had their time to close.
    Closed,
}

/// A shutdown that a whole process shares. Clones are the same token.
///
/// | Phase | Begins | Means |
/// |---|---|---|
/// | running | | |
/// | draining | at the trigger, after the lead time | nothing new starts; running handlers are left alone |
/// | cancelled | at the bound, 20 s after the trigger | handlers have 0.5 s to answer, and are then aborted |
#[derive(Clone)]
pub struct Shutdown(Arc<ShutdownInner>);

struct ShutdownInner {
    stages: [CancellationToken; 6],
    bound: Option<Duration>,
    lead_time: Duration,
    family: Family,
    clock: Option<Handle>,
    /// Whatever waits on a stage keeps the token alive, so this may end with it.
    timetable: OnceLock<Option<AbortOnDropHandle<()>>>,
}

impl Shutdown {
    /// A token that only [`trigger`](Self::trigger) starts, with the default bound.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// A token that SIGTERM or Ctrl-C starts. A second signal ends the process.
    ///
    /// # Errors
    /// If the signal handlers cannot be installed.
    pub fn on_signal() -> std::io::Result<Self> {
        Self::builder().on_signal()
    }

    /// Starts a token with another bound, or a lead time.
    pub fn builder() -> ShutdownBuilder {
        ShutdownBuilder::default()
    }

    /// Begins the shutdown and fixes its deadline. Later calls do nothing.
    pub fn trigger(&self) {
        // A second caller waits for the first, so each finds the shutdown begun when this returns.
        self.0.timetable.get_or_init(|| self.follow(Instant::now(), self.timetable()));
    }

    fn timetable(&self) -> Vec<(Stage, Duration)> {
        let lead_time = self.0.lead_time.min(self.0.bound.unwrap_or(Duration::MAX));
        let mut timetable = vec![(Stage::Triggered, Duration::ZERO), (Stage::Draining, lead_time)];
        if let Some(bound) = self.0.bound {
            timetable.push((Stage::Cancelled, bound));
            timetable.push((Stage::GraceOver, bound.saturating_add(GRACE)));
            timetable.push((Stage::Closing, bound.saturating_add(GRACE + LAST_FORWARDS)));
            timetable
                .push((Stage::Closed, bound.saturating_add(GRACE + LAST_FORWARDS + CHANNEL_CLOSE)));
        }
        timetable
    }

    fn follow(
        &self,
        start: Instant,
        timetable: Vec<(Stage, Duration)>,
    ) -> Option<AbortOnDropHandle<()>> {
        let mut timed = Vec::new();
        for (stage, after) in timetable {
            if after.is_zero() {
                self.stage(stage).cancel();
            } else if let Some(at) = start.checked_add(after) {
                timed.push((at, self.stage(stage).clone()));
            }
        }
        let Some(clock) = self.clock() else {
            // With nothing to keep time, ending at once is safe and hanging is not.
            timed.iter().for_each(|(_, stage)| stage.cancel());
            return None;
        };
        let timetable = clock.spawn(async move {
            for (at, stage) in timed {
                tokio::time::sleep_until(at).await;
                stage.cancel();
            }
        });
        Some(AbortOnDropHandle::new(timetable))
    }

    fn clock(&self) -> Option<Handle> {
        let clock = self.0.clock.clone().or_else(|| Handle::try_current().ok());
        clock.or_else(|| background().ok().cloned())
    }

    /// Whether the shutdown has begun. Readiness is false from here on.
    pub fn is_triggered(&self) -> bool {
        self.stage(Stage::Triggered).is_cancelled()
    }

    /// Whether the drain has begun.
    pub fn is_draining(&self) -> bool {
        self.stage(Stage::Draining).is_cancelled()
    }

    /// Whether the bound has passed.
    pub fn is_cancelled(&self) -> bool {
        self.stage(Stage::Cancelled).is_cancelled()
    }

    /// Resolves when the drain begins. It borrows nothing, so it suits axum's
    /// `with_graceful_shutdown`. Dropping it has no effect.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        self.clone().wait_for(Stage::Draining)
    }

    /// Resolves when the bound has passed. Dropping it has no effect.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        self.clone().wait_for(Stage::Cancelled)
    }

    async fn wait_for(self, stage: Stage) {
        self.stage(stage).cancelled().await;
    }

    /// The caller must keep the token for as long as it waits.
    pub(crate) fn reached(&self, stage: Stage) -> WaitForCancellationFutureOwned {
        self.stage(stage).clone().cancelled_owned()
    }

    fn stage(&self, stage: Stage) -> &CancellationToken {
        &self.0.stages[stage as usize]
    }
}

impl Default for Shutdown {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown")
            .field("bound", &self.0.bound)
            .field("draining", &self.is_draining())
            .field("cancelled", &self.is_cancelled())
            .finish_non_exhaustive()
    }
}
