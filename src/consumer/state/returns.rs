//! Keeps a message from using up its queue's delivery limit, and counts where the queue does not.
//!
//! A quorum queue counts each return of a message, and past its limit gives the message up. A classic
//! queue counts nothing, so a message that kills the process would come back for ever. The cure for
//! both is a copy at the back of the queue, whose header carries the count so far, and for which the
//! broker starts at zero. That costs the message its place, so a consumer that keeps order does it only
//! when the limit leaves no other way.

/// A policy can set a limit that no client sees, so even a roomy queue's count is kept this low.
const MOST_RETURNS: u64 = 2;
/// What a consumer that keeps order goes by when it cannot read the limit: RabbitMQ's default.
const USUAL_LIMIT: u64 = 20;

/// What a queue makes of a message that comes back to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Returns {
    /// None comes back to a stream, and a queue that ends with its consumer outlives no crash.
    Harmless,
    Uncounted,
    /// The limit is the one that its arguments give.
    Counted {
        limit: Option<u64>,
    },
    Unknown,
}

impl Returns {
    /// How many returns, by the broker's count, have a delivery replaced by a copy before it runs.
    /// Where the limit allows, that leaves one to spare for a crash that comes before the copy.
    pub(crate) fn replaced_from(self, keeps_order: bool) -> Option<u64> {
        let spare_one = |limit: u64| limit.saturating_sub(1).max(1);
        match (self, keeps_order) {
            (Self::Harmless, _) | (Self::Uncounted, true) => None,
            (Self::Uncounted | Self::Unknown, false) => Some(1),
            (Self::Unknown, true) => Some(spare_one(USUAL_LIMIT)),
            (Self::Counted { limit }, true) => limit.map(spare_one),
            (Self::Counted { limit }, false) => {
                Some(limit.map_or(MOST_RETURNS, spare_one).min(MOST_RETURNS))
            }
        }
    }

    /// Whether to hand back by a copy a message that has this `count`, and that the broker has had back
    /// so many times. Our own hand-backs then neither pass the limit nor make a suspect.
    pub(crate) fn hands_back_by_copy(self, count: u32, returns: u32, keeps_order: bool) -> bool {
        if keeps_order {
            return self.are_used_up(returns);
        }
        u64::from(count) >= self.limit().unwrap_or(u64::MAX).saturating_sub(1).min(1)
    }

    /// Whether a message that the broker has had back so often would be given up at its next return.
    pub(crate) fn are_used_up(self, returns: u32) -> bool {
        self.limit().is_some_and(|limit| u64::from(returns) >= limit)
    }

    fn limit(self) -> Option<u64> {
        match self {
            Self::Counted { limit } => limit,
            _ => None,
        }
    }
}
