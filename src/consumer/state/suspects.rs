//! Which message is crashing the process.
//!
//! A crash returns every message that the process held, so all their counts rise together. From
//! [`SUSPECT`] on they run alone and in turn. The one that is running at a crash is then the oldest
//! that the consumer holds, and so the first to come back. From [`BLAMED`] on, only that one's count rises.

use std::time::Duration;

use tokio::time::Instant;

pub(crate) const SUSPECT: u32 = 3;
const BLAMED: u32 = 5;
/// At this count the consumer parks a message unrun. It lies above the park layer's default, so that
/// the layer's destination and hooks apply where a stack has one.
pub(crate) const CULPRIT: u32 = 15;
/// What one crash has returned comes within this time.
const ONE_CRASH: Duration = Duration::from_secs(1);

/// `channels_lost` are those that this consumer has outlived, so they were no crashes.
pub(crate) fn is_suspect(count: u32, channels_lost: u64) -> bool {
    count >= BLAMED || u64::from(count).saturating_sub(channels_lost) >= SUSPECT.into()
}

/// As [`Blame::count`], where it is known at which count the message last began a run that never ended.
pub(crate) fn count_after_trial(earlier: u32, returns: u32, crashed_at: u32) -> u32 {
    earlier.saturating_add(returns).min(crashed_at.saturating_add(1).max(earlier).max(BLAMED))
}

#[derive(Debug, Default)]
pub(crate) struct Blame {
    last: Option<Instant>,
}

impl Blame {
    /// The count of a message that has just arrived. It had the count `earlier` when its copy was
    /// made, and the broker has had that copy back `returns` times.
    pub(crate) fn count(&mut self, earlier: u32, returns: u32, now: impl Fn() -> Instant) -> u32 {
        let count = earlier.saturating_add(returns);
        if returns == 0 || count <= BLAMED {
            return count;
        }
        if self.last.is_some_and(|last| now() < last + ONE_CRASH) {
            return earlier.max(BLAMED);
        }
        self.last = Some(now());
        count
    }
}
