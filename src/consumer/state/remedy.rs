//! What to do when a step of a plan fails.

use std::time::Duration;

use tower_rabbitmq_layers::{
    Destination, Outgoing, PublishErrorKind, Verdict,
    driver::{Plan, Then},
    format::names,
};

use super::holdings::MOST_STUCK_WITHOUT_A_SLOT;

/// How long a publish is sent again while it has no route, or a reply while its queue is full. A deploy
/// may be about to make the binding, and the caller to catch up.
const PATIENCE: Duration = Duration::from_secs(60);
/// A caller chooses its reply queue. If it lets that fill up, its requests must leave room for others.
const MOST_STUCK_FOR_A_REPLY: usize = MOST_STUCK_WITHOUT_A_SLOT / 2;

/// What is known of the delivery, beyond its plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct History {
    pub(crate) has_a_return_to_spare: bool,
    /// A stream never delivers a requeued message again.
    pub(crate) is_on_a_stream: bool,
    pub(crate) is_ordered: bool,
    /// The user has chosen to reject what is too large to copy.
    pub(crate) may_reject: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyFailure {
    Publish(PublishErrorKind),
    /// The message's own headers leave no room for those that the copy needs.
    NoRoom,
    /// Its rung is missing, or might not bring it back.
    NoSafeRung,
}

impl CopyFailure {
    /// Whether the copy certainly did not arrive, and for a reason that waiting may never cure.
    pub(crate) fn is_refusal(self) -> bool {
        matches!(
            self,
            Self::NoRoom | Self::Publish(PublishErrorKind::Nacked | PublishErrorKind::TooLarge)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyRemedy {
    /// Hold the delivery for the wait that the copy cannot make, then send it to its own queue.
    WaitHere,
    /// A retry that cannot be counted would never end.
    DeadLetter,
    /// Hand the delivery back, as AceMQ does, so that another replica may have better luck.
    Requeue,
    /// The copy would only have come back to this queue, so do without the trip.
    RunInPlace,
    /// Leave it to the queue's own dead-letter exchange, which needs no copy from us.
    Reject,
    /// Keep the delivery, and send the copy again.
    Hold,
}

pub(crate) fn for_copy(failure: CopyFailure, plan: &Plan, history: History) -> CopyRemedy {
    use PublishErrorKind::TooLarge;
    let destination = match plan.then() {
        Then::Republish(copy) => Some(&copy.destination),
        Then::Ack | Then::HandBack => None,
    };
    let is_for_a_rung = matches!(destination, Some(Destination::Rung(_)));
    // An ack that is sent back has nothing left to run.
    let comes_back = destination.is_some_and(Destination::leads_back)
        && plan.outcome().verdict() != Verdict::Ack;
    // Requeues use up a quorum queue's delivery limit, break order, and repeat work that succeeded.
    let may_requeue = history.has_a_return_to_spare
        && !history.is_on_a_stream
        && !history.is_ordered
        && plan.outcome().verdict() != Verdict::Ack
        && plan.publishes().is_empty();
    match failure {
        CopyFailure::NoRoom if plan.waits_elsewhere() => CopyRemedy::WaitHere,
        CopyFailure::NoRoom => CopyRemedy::DeadLetter,
        CopyFailure::NoSafeRung => CopyRemedy::WaitHere,
        CopyFailure::Publish(kind) if is_for_a_rung && is_missing(kind) => CopyRemedy::WaitHere,
        // No other replica could copy it either.
        CopyFailure::Publish(kind) if may_requeue && kind != TooLarge => CopyRemedy::Requeue,
        _ if failure.is_refusal() && plan.waits_elsewhere() => CopyRemedy::WaitHere,
        _ if failure.is_refusal() && comes_back => CopyRemedy::RunInPlace,
        CopyFailure::Publish(TooLarge)
            if history.may_reject && plan.outcome().verdict() != Verdict::Ack =>
        {
            CopyRemedy::Reject
        }
        CopyFailure::Publish(_) => CopyRemedy::Hold,
    }
}

/// For one of the new messages of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PublishRemedy {
    /// Keep the delivery, and send the message again.
    Hold,
    /// As `Hold`, but it counts as stuck at once, and so takes no slot of the prefetch.
    HoldAside,
    /// Set the delivery aside, although its handler succeeded.
    DeadLetter,
    /// Go on without it. The delivery has failed already, and must still be set aside.
    Skip,
}

pub(crate) fn for_publish(
    outgoing: &Outgoing,
    kind: PublishErrorKind,
    verdict: Verdict,
    tried_for: Duration,
    stuck: usize,
) -> PublishRemedy {
    use PublishErrorKind::{Invalid, Nacked, TooLarge, Unroutable};
    let is_reply = outgoing.properties().headers.contains_key(names::IS_REPLY);
    let is_in_time = tried_for < PATIENCE;
    match kind {
        Unroutable | Nacked if is_reply && verdict == Verdict::Ack => {
            let has_room = stuck <= MOST_STUCK_FOR_A_REPLY;
            if is_in_time && has_room {
                PublishRemedy::HoldAside
            } else {
                PublishRemedy::DeadLetter
            }
        }
        Nacked if is_reply => PublishRemedy::Skip,
        Unroutable if verdict == Verdict::Ack && is_in_time => PublishRemedy::Hold,
        Unroutable | Invalid | TooLarge if verdict == Verdict::Ack => PublishRemedy::DeadLetter,
        Unroutable | Invalid | TooLarge => PublishRemedy::Skip,
        _ => PublishRemedy::Hold,
    }
}

/// A name too long to send is a queue that cannot exist.
pub(crate) fn is_missing(kind: PublishErrorKind) -> bool {
    matches!(kind, PublishErrorKind::Unroutable | PublishErrorKind::Invalid)
}
