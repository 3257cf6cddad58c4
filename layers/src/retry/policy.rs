use std::time::Duration;

use crate::format::limits::{LONG_WAIT, LONGEST_WAIT};

/// How often a message is tried, and how long it waits in between.
///
/// A wait under the threshold (30 s) happens in the consumer, with jitter. A longer one happens on
/// a *rung*, a queue that holds the message for exactly that long. Waits are whole milliseconds,
/// and a year at most.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::RetryPolicy;
/// // Waits of 10, 20, 40, 60 and 60 seconds.
/// let policy = RetryPolicy::exponential(6, Duration::from_secs(10)).max_delay(Duration::from_secs(60));
/// let rungs: Vec<_> = policy.rungs().map(|rung| rung.as_secs()).collect();
/// assert_eq!(rungs, [40, 60]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct RetryPolicy {
    pub(super) max_attempts: u32,
    initial: Duration,
    multiplier: f64,
    jitter: f64,
    max_delay: Duration,
    pub(super) max_age: Option<Duration>,
    threshold: Option<Duration>,
}

impl RetryPolicy {
    /// `max_attempts` runs, the first included, with waits that double from `initial`, and 20% jitter.
    pub fn exponential(max_attempts: u32, initial: Duration) -> Self {
        Self { multiplier: 2.0, jitter: 0.2, ..Self::fixed(max_attempts, initial) }
    }

    /// `max_attempts` runs, the first included, `delay` apart, with no jitter.
    pub fn fixed(max_attempts: u32, delay: Duration) -> Self {
        Self {
            max_attempts: max_attempts.max(1),
            initial: delay,
            multiplier: 1.0,
            jitter: 0.0,
            max_delay: LONGEST_WAIT,
            max_age: None,
            threshold: Some(LONG_WAIT),
        }
    }

    /// Sets what each wait is multiplied by to give the next.
    ///
    /// # Panics
    /// If `multiplier` is under 1, or not finite.
    #[track_caller]
    pub fn multiplier(mut self, multiplier: f64) -> Self {
        assert!(
            multiplier.is_finite() && multiplier >= 1.0,
            "a retry multiplier must be 1 or more, not {multiplier}"
        );
        self.multiplier = multiplier;
        self
    }

    /// Sets the share by which a wait in the consumer may be shorter or longer.
    ///
    /// # Panics
    /// If `jitter` is not between 0 and 1.
    #[track_caller]
    pub fn jitter(mut self, jitter: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&jitter),
            "retry jitter must be between 0 and 1, not {jitter}"
        );
        self.jitter = jitter;
        self
    }

    /// Caps each wait. Zero, the default, means no cap.
    pub fn max_delay(mut self, cap: Duration) -> Self {
        self.max_delay = nonzero(cap).unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        self
    }

    /// Gives up on a message that fails at this age or later. Zero, the default, means no limit.
    pub fn max_age(mut self, limit: Duration) -> Self {
        self.max_age = nonzero(limit);
        self
    }

    /// Sets the shortest wait that goes to a rung. Zero keeps all of the policy's own waits in the consumer.
    pub fn rung_threshold(mut self, threshold: Duration) -> Self {
        self.threshold = nonzero(threshold);
        self
    }

    /// The wait, before jitter, after attempt number `attempt` fails; `None` after the last.
    pub fn delay_after(&self, attempt: u32) -> Option<Duration> {
        (attempt < self.max_attempts).then(|| self.wait(attempt))
    }

    /// The distinct waits that happen on rungs, shortest first.
    pub fn rungs(&self) -> impl Iterator<Item = Duration> + '_ {
        let first = self.threshold.and_then(|threshold| self.first_wait_from(threshold));
        std::iter::successors(first, |&rung| self.first_wait_from(rung + Duration::from_millis(1)))
    }

    /// The rung for a wait at or over the threshold: the next one up, else the longest there is,
    /// which the message then takes more than once.
    pub(super) fn rung_for(&self, delay: Duration) -> Option<Duration> {
        let threshold = self.threshold.filter(|&threshold| delay >= threshold)?;
        let longest = || self.rungs().next().map(|_| self.wait(self.max_attempts - 1));
        self.first_wait_from(delay.max(threshold)).or_else(longest)
    }

    /// `delay` with jitter, for `unit` between 0 and 1.
    pub(super) fn jittered(&self, delay: Duration, unit: f64) -> Duration {
        delay.mul_f64(1.0 + self.jitter * (2.0 * unit - 1.0)).max(Duration::from_millis(1))
    }

    fn wait(&self, attempt: u32) -> Duration {
        let growth = self.multiplier.powf(f64::from(attempt.saturating_sub(1)));
        // The cast saturates, and makes 0 of the NaN from zero times infinity.
        let millis = (self.initial.as_millis() as f64 * growth) as u64;
        Duration::from_millis(millis.min(self.max_delay.as_millis() as u64))
    }

    /// Waits never shrink, so this bisects: a policy may have four billion of them.
    fn first_wait_from(&self, least: Duration) -> Option<Duration> {
        let (mut low, mut high) = (1, self.max_attempts);
        while low < high {
            let middle = low.midpoint(high);
            if self.wait(middle) >= least { high = middle } else { low = middle + 1 }
        }
        self.delay_after(low)
    }
}

fn nonzero(duration: Duration) -> Option<Duration> {
    Some(duration).filter(|duration| !duration.is_zero())
}
