use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const LONGEST: Duration = Duration::from_secs(5);
const STABLE: Duration = Duration::from_secs(10);

/// Waits that double from 100 ms to 5 s, each stretched by up to as much again, without end.
pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    pub(crate) fn new() -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(LONGEST)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(fastrand::u64(..));
        Self(builder.build())
    }

    /// Starts over if what was lost had lasted a while, so that only flapping makes the waits grow.
    pub(crate) fn reset_if_stable(&mut self, lasted: Duration) {
        if lasted >= STABLE {
            *self = Self::new();
        }
    }

    pub(crate) fn next(&mut self) -> Duration {
        self.0.next().unwrap_or(LONGEST)
    }
}
