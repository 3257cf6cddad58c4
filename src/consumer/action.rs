//! From any outcome to what the consumer does. It is total, so a bare handler is safe.

use std::time::Duration;

use tower_rabbitmq_layers::{Destination, Outcome, Verdict, driver::is_fatal};

use crate::telemetry::Fate;

const DEFER_PAUSE: Duration = Duration::from_millis(100);

pub(super) enum Action {
    Ack,
    HandBack,
    Forward(Forward),
}

/// Wait, publish a copy, and ack once the copy is confirmed.
pub(super) struct Forward {
    pub(super) wait: Duration,
    pub(super) destination: Destination,
    pub(super) fate: Fate,
    pub(super) outcome: Outcome,
}

impl Action {
    pub(super) fn of(outcome: Outcome) -> Self {
        let verdict = outcome.verdict();
        let (default, fate) = match (verdict, outcome.destination()) {
            (Verdict::Ack, None) => return Self::Ack,
            (Verdict::Ack, _) => (Destination::Source, Fate::Acked),
            (Verdict::Retry, Some(Destination::Source)) => (Destination::Source, Fate::RetriedHere),
            (Verdict::Retry, Some(Destination::Rung(_))) => {
                (Destination::Source, Fate::RetriedOnRung)
            }
            (Verdict::Retry, _) => (Destination::DeadLetter, Fate::DeadLettered),
            (Verdict::Reject, _) if is_fatal(&outcome) => {
                (Destination::DeadLetter, Fate::DeadLettered)
            }
            (Verdict::Reject, _) => (Destination::DeadLetter, Fate::Rejected),
            (Verdict::Park, _) => (Destination::Parked, Fate::Parked),
            (Verdict::Defer, _) => (Destination::Source, Fate::Deferred),
            (_, None) => return Self::HandBack,
            (_, Some(_)) => (Destination::Source, Fate::Requeued),
        };
        let destination = outcome.destination().cloned().unwrap_or(default);
        let wait = match fate {
            // The delay was for a retry that will not happen.
            Fate::DeadLettered | Fate::Rejected => Duration::ZERO,
            Fate::Deferred if destination == Destination::Source => {
                outcome.delay().unwrap_or(DEFER_PAUSE)
            }
            _ => outcome.delay().unwrap_or_default(),
        };
        Self::Forward(Forward { wait, destination, fate, outcome })
    }
}

impl Forward {
    /// A hand-back that starts the broker's delivery count over.
    pub(super) fn refresh() -> Self {
        Self {
            wait: Duration::ZERO,
            destination: Destination::Source,
            fate: Fate::Requeued,
            outcome: Outcome::requeue(),
        }
    }

    pub(super) fn is_retry(&self) -> bool {
        matches!(self.fate, Fate::RetriedHere | Fate::RetriedOnRung)
    }

    pub(super) fn sets_aside(&self) -> bool {
        matches!(self.fate, Fate::DeadLettered | Fate::Rejected | Fate::Parked)
    }
}
