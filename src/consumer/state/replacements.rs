//! The deliveries that are being [replaced by copies](super::returns).
//!
//! A crash meanwhile would cost them a return that they may not have, or leave both a message and its
//! copy. The message that causes crashes may be next in line, so nothing starts until they are done.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::line::{Load, Waiter};

/// Copies that take longer than this hold up nothing.
const PATIENCE: Duration = Duration::from_secs(5);
/// AMQP does not answer an ack, and a crash can undo one that has been written. So it gets this long
/// to reach its queue.
pub(crate) const ACKS_ARRIVE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Replacements {
    by_tag: BTreeMap<u64, Waiter>,
    suspects: Load,
    hold_starts_until: Option<Instant>,
}

impl Replacements {
    pub(crate) fn begin(&mut self, waiter: Waiter, now: Instant) {
        self.suspects = self.suspects.with(&waiter);
        self.by_tag.insert(waiter.tag, waiter);
        self.hold_starts_until = Some(now + PATIENCE);
    }

    /// It does nothing for another kind of forward.
    pub(crate) fn end(&mut self, tag: u64, now: Instant) {
        let Some(waiter) = self.by_tag.remove(&tag) else { return };
        self.suspects = self.suspects.without(&waiter);
        if self.by_tag.is_empty() {
            self.hold_starts_until = Some(now + ACKS_ARRIVE);
        }
    }

    pub(crate) fn suspects(&self) -> Load {
        self.suspects
    }

    pub(crate) fn hold_starts_until(&self, now: Instant) -> Option<Instant> {
        self.hold_starts_until.filter(|&until| now < until)
    }
}
