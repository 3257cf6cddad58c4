//! A default retry policy, in the parts that settings can replace one by one.

use std::time::Duration;

use tower_rabbitmq_layers::RetryPolicy;

#[derive(Clone, Copy)]
pub(crate) struct Waits {
    pub(crate) attempts: u32,
    pub(crate) first: Duration,
    pub(crate) multiplier: u32,
    pub(crate) on_rungs_from: Duration,
}

impl Waits {
    /// A wait in the process would take a slot from healthy messages.
    pub(crate) const ON_RUNGS: Self = Self {
        attempts: 5,
        first: Duration::from_secs(5),
        multiplier: 4,
        on_rungs_from: Duration::from_secs(5),
    };
    /// Later messages of the key wait behind it, so the waits are short.
    pub(super) const IN_ORDER: Self = Self {
        attempts: 5,
        first: Duration::from_secs(1),
        multiplier: 2,
        on_rungs_from: Duration::ZERO,
    };

    /// Attempts past the fifth repeat the fourth wait, or a few more would take days.
    pub(crate) fn policy(self) -> RetryPolicy {
        RetryPolicy::exponential(self.attempts, self.first)
            .multiplier(self.multiplier.into())
            .max_delay(self.first.saturating_mul(self.multiplier.pow(3)))
            .rung_threshold(self.on_rungs_from)
    }
}
