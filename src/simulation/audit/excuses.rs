//! The faults and documented limits that can touch a delivery. Nothing else excuses anything.

use std::time::Duration;

use tower_rabbitmq_layers::Verdict;

use super::{
    Promises,
    history::{Delivery, Forward, Place, Reply, Work},
};

/// The default of `BrokerBuilder::confirm_timeout`.
pub(super) const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);

impl Delivery {
    /// Whether a fault kept the consumer from carrying out the stack's answer.
    pub(crate) fn is_touched_by_a_fault(&self) -> bool {
        self.lost_its_channel() || self.is_stranded() || self.has_a_failed_forward()
    }

    /// Whether its stack was still busy at the bound, or its forward was unfinished after it.
    pub(crate) fn is_stranded(&self) -> bool {
        let awaits_a_confirm = self.forwards.iter().any(|it| it.replied.at >= self.bound);
        self.ended.at > self.bound && (self.answered.at > self.bound || awaits_a_confirm)
    }

    pub(crate) fn has_a_failed_forward(&self) -> bool {
        (self.could_not_publish && self.place_asked_for().is_some())
            || self.forwards.iter().any(|it| it.reply == Reply::Refused || self.timed_out(it))
    }

    /// Whether the consumer may have stopped waiting for this confirm. Its time begins before it is
    /// sent if it has to wait for a connection.
    pub(crate) fn timed_out(&self, forward: &Forward) -> bool {
        let waited = forward.replied.at.min(self.ended.at).saturating_sub(forward.sent.at);
        forward.reply == Reply::Missing && (waited >= CONFIRM_TIMEOUT || self.could_not_publish)
    }

    /// Whether `copy` is the one with which the consumer, near the consumer timeout, gives up on a publish
    /// that is long unconfirmed. If that confirm comes after all, both have arrived.
    pub(crate) fn is_replaced_for_an_overdue_confirm(&self, copy: &Forward) -> bool {
        let is_overdue = |earlier: &Forward| {
            earlier.sent.at + CONFIRM_TIMEOUT <= copy.sent.at && copy.sent < earlier.replied
        };
        let is_uncounted = copy.message.envelope().attempt() == self.message.envelope().attempt();
        let mut unconfirmed =
            self.forwards.iter().filter(|it| it.sent < copy.sent && copy.sent < it.replied);
        copy.place == Place::Back
            && is_uncounted
            && unconfirmed.next().is_some_and(is_overdue)
            && unconfirmed.next().is_none()
    }

    /// Whether the drain began while it was held for a wait, which hands it back as it came.
    pub(crate) fn is_drained_in_a_wait(&self) -> bool {
        let Some(outcome) = &self.outcome else { return false };
        let waits = outcome.delay().is_some() || outcome.verdict() == Verdict::Defer;
        waits && self.place_asked_for() == Some(Place::Back) && self.drain < self.ended
    }

    /// Whether the stack may have stopped waiting for this run. A batch goes on without a member
    /// that has timed out or been interrupted, and that member's result is then lost.
    pub(crate) fn has_left_the_batch(&self, run: &Work, promises: &Promises) -> bool {
        let timed_out = promises
            .timeout
            .as_ref()
            .zip(self.called())
            .is_some_and(|(timeout, called)| run.ended.at >= called.at + timeout.after);
        promises.batches && (timed_out || (promises.interrupts && self.drain < run.ended))
    }
}
