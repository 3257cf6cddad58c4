//! What the intake is told before each step.

use tokio::time::Instant;

use super::{
    line::{Line, Selection, Waiter},
    replacements::Replacements,
    returns::Returns,
};

/// Up to this many stuck forwards are held on top of the prefetch.
pub(super) const MOST_STUCK_WITHOUT_A_SLOT: usize = 100;

/// What the consumer holds at this moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holdings<'a> {
    pub(crate) line: &'a Line,
    pub(crate) replacements: &'a Replacements,
    pub(crate) returns: Returns,
    /// The first in line that neither its subscription nor an orphan keeps from starting.
    pub(crate) first: Option<Waiter>,
    /// Whether the acks before a suspect may still be unwritten, so that a crash would undo them.
    pub(crate) has_unwritten_acks: bool,
    /// When a message that had come back was last settled.
    pub(crate) last_return_settled: Option<Instant>,
    /// The handlers that are not at rest.
    pub(crate) running: usize,
    /// The handlers whose deliveries came on an earlier channel.
    pub(crate) orphans: usize,
    /// The deliveries whose copies keep failing. They may be waiting or running, to run in place.
    pub(crate) stuck: usize,
    /// Those of them that came with the latest subscription, and so take up its prefetch.
    pub(crate) stuck_in_window: usize,
    /// The deliveries of this channel that are waiting, running or being forwarded.
    pub(crate) unsettled: usize,
    pub(crate) is_ordered: bool,
    pub(crate) cancel_cost: CancelCost,
    /// Whether only a subscription keeps the queue from expiring.
    pub(crate) queue_expires: bool,
}

/// What a cancel would do, as far as we know the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CancelCost {
    None,
    /// Another consumer takes the place of this only one, while this one's handlers still run.
    HandsOver,
    /// The queue may be deleted.
    Deletes,
    /// It hands over, and it may delete.
    Both,
}

impl CancelCost {
    pub(crate) fn hands_over(self) -> bool {
        matches!(self, Self::HandsOver | Self::Both)
    }
}

impl Holdings<'_> {
    /// The waiters that have come back too often to run as they are, if there are any.
    pub(super) fn worn(&self) -> Option<Selection> {
        let selection = Selection::NearTheLimit(self.returns.replaced_from(self.keeps_order())?);
        self.line.has(selection).then_some(selection)
    }

    pub(super) fn may_cancel(&self) -> bool {
        !self.is_ordered && self.cancel_cost == CancelCost::None
    }

    /// Whether to leave its place among the queue's consumers, and the order of its deliveries, alone.
    pub(super) fn keeps_order(&self) -> bool {
        self.is_ordered || self.cancel_cost.hands_over()
    }

    pub(super) fn taking_slots(&self) -> usize {
        self.unsettled - self.stuck.min(MOST_STUCK_WITHOUT_A_SLOT)
    }
}
