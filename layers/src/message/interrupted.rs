//! Runs in place that the loss of a channel has cut off.
//!
//! The broker takes a delivery back at its consumer timeout, however long its waits still are, and knows
//! nothing of its attempts. If they began again each time, they would never be used up.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct NextRun {
    pub(crate) attempt: u32,
    pub(crate) at: Instant,
}

/// By the likeness of each message, oldest first.
#[derive(Debug, Default)]
pub(crate) struct InterruptedRuns(Mutex<VecDeque<(u64, NextRun)>>);

impl InterruptedRuns {
    /// Another replica may finish a message, so only the latest `most` are kept.
    pub(crate) fn keep(&self, likeness: u64, next: NextRun, most: usize) {
        let mut runs = self.0.lock();
        runs.push_back((likeness, next));
        let surplus = runs.len().saturating_sub(most);
        runs.drain(..surplus);
    }

    pub(crate) fn take(&self, likeness: impl FnOnce() -> u64) -> Option<NextRun> {
        let mut runs = self.0.lock();
        let likeness = (!runs.is_empty()).then(likeness)?;
        let place = runs.iter().position(|&(known, _)| known == likeness)?;
        Some(runs.remove(place)?.1)
    }
}
