use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Each channel costs the broker several processes.
const MOST_CHANNELS: usize = 32;
/// A rolling deploy, in which twice the replicas hold channels, is over by then.
const SHORTAGE: Duration = Duration::from_secs(3600);

/// How many channels publishes may use, and how many calls. It outlives a connection, because the broker tells a login's
/// limit only by closing the connection that passes it.
#[derive(Clone, Default)]
pub(in crate::transport::amqp) struct ChannelAllowance(Arc<Mutex<Option<Refusal>>>);

#[derive(Clone, Copy)]
struct Refusal {
    at: Instant,
    limit: usize,
    channels: usize,
}

impl ChannelAllowance {
    pub(in crate::transport::amqp) fn get(&self) -> usize {
        self.0.lock().map_or(MOST_CHANNELS, |refusal| refusal.channels)
    }

    /// Consumers and other replicas count towards `limit` too. They cannot share channels as these
    /// can, so each refusal leaves them more.
    pub(super) fn shrink_below(&self, limit: usize, now: Instant) {
        let channels = (self.get().min(limit) / 2).max(1);
        *self.0.lock() = Some(Refusal { at: now, limit, channels });
        tracing::warn!(limit, channels, "the broker limits channels, so fewer will be used");
    }

    pub(super) fn recover(&self, now: Instant) {
        if let Some(refusal) = self.0.lock().as_mut().filter(|it| now - it.at >= SHORTAGE) {
            refusal.channels = (refusal.limit / 2).clamp(1, MOST_CHANNELS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_halves_it_and_after_an_hour_it_is_half_of_the_limit() {
        let (allowance, start) = (ChannelAllowance::default(), Instant::now());
        let after_a_refusal = |_| {
            allowance.shrink_below(20, start);
            allowance.recover(start + SHORTAGE / 2);
            allowance.get()
        };
        assert!((0..5).map(after_a_refusal).eq([10, 5, 2, 1, 1]));
        allowance.recover(start + SHORTAGE);
        assert_eq!(allowance.get(), 10);
    }
}
