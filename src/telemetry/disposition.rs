use metrics::{Counter, counter};
use tower_rabbitmq_layers::{
    Destination, Verdict,
    driver::{Purpose, Republish},
};

use super::names;

/// What the consumer did with a delivery, whatever the handler asked for. It only labels metrics
/// and spans, and decides nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    Acked,
    PassedOn,
    RetriedHere,
    RetriedOnRung,
    DeadLettered,
    Rejected,
    Parked,
    Deferred,
    Requeued,
}

impl Disposition {
    pub(super) const ALL: [Self; 9] = [
        Self::Acked,
        Self::PassedOn,
        Self::RetriedHere,
        Self::RetriedOnRung,
        Self::DeadLettered,
        Self::Rejected,
        Self::Parked,
        Self::Deferred,
        Self::Requeued,
    ];

    pub(crate) fn of(copy: &Republish) -> Self {
        match (copy.purpose, &copy.destination) {
            (Purpose::Retry, Destination::Rung(_)) => Self::RetriedOnRung,
            (Purpose::Retry, _) => Self::RetriedHere,
            (Purpose::DeadLetter, _) => Self::DeadLettered,
            (Purpose::Reject, _) => Self::Rejected,
            (Purpose::Park, _) => Self::Parked,
            (Purpose::Defer, _) => Self::Deferred,
            (Purpose::Requeue, _) => Self::Requeued,
            _ => Self::PassedOn,
        }
    }

    /// What a run with this verdict counts as when another follows it in place.
    pub(crate) fn in_place(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Retry => Self::RetriedHere,
            Verdict::Defer => Self::Deferred,
            Verdict::Ack => Self::PassedOn,
            _ => Self::Requeued,
        }
    }

    pub(super) fn is_failure(self) -> bool {
        !matches!(self, Self::Acked | Self::PassedOn | Self::Deferred | Self::Requeued)
    }

    pub(super) fn outcome(self) -> &'static str {
        match self {
            Self::Acked | Self::PassedOn => "acked",
            Self::RetriedHere | Self::RetriedOnRung => "retried",
            Self::DeadLettered => "dead_lettered",
            Self::Rejected => "rejected",
            Self::Parked => "parked",
            Self::Deferred => "in_progress",
            Self::Requeued => "requeued",
        }
    }

    pub(super) fn own_counter(self, queue: &str) -> Option<Counter> {
        let (name, label) = match self {
            Self::Acked | Self::PassedOn | Self::Deferred => return None,
            Self::RetriedHere => (names::RETRIED, Some(("where", "consumer"))),
            Self::RetriedOnRung => (names::RETRIED, Some(("where", "broker"))),
            Self::DeadLettered | Self::Rejected => {
                (names::DEAD_LETTERED, Some(("outcome", "dead_lettered")))
            }
            Self::Parked => (names::DEAD_LETTERED, Some(("outcome", "parked"))),
            Self::Requeued => (names::REQUEUED, None),
        };
        let labels: Vec<_> = [("queue", queue)]
            .into_iter()
            .chain(label)
            .map(|(key, value)| (key, value.to_owned()))
            .collect();
        Some(counter!(name, &labels))
    }
}
