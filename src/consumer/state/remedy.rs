//! What to do when a step of a plan fails.

use tower_rabbitmq_layers::{
    Destination, PublishErrorKind, Verdict,
    settle::{Plan, Then},
};

/// What is known of the delivery, beyond its plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct History {
    pub(crate) is_redelivered: bool,
    pub(crate) is_ordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyFailure {
    Publish(PublishErrorKind),
    /// The message's own headers leave no room for those that the copy needs.
    NoRoom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyRemedy {
    /// Hold the delivery for the wait that the copy cannot make, then send it to its own queue.
    WaitHere,
    /// A retry that cannot be counted would never end.
    DeadLetter,
    /// Hand the delivery back, as AceMQ does, so that another replica may have better luck.
    Requeue,
    /// Keep the delivery, and send the copy again.
    Hold,
}

pub(crate) fn for_copy(failure: CopyFailure, plan: &Plan, history: History) -> CopyRemedy {
    let is_for_a_rung = matches!(
        plan.then(),
        Then::Republish(copy) if matches!(copy.destination, Destination::Rung(_))
    );
    // Requeues use up a quorum queue's delivery limit, break order, and repeat what was published.
    let may_requeue = !history.is_redelivered && !history.is_ordered && plan.publishes().is_empty();
    match failure {
        CopyFailure::NoRoom if plan.waits_elsewhere() => CopyRemedy::WaitHere,
        CopyFailure::NoRoom => CopyRemedy::DeadLetter,
        CopyFailure::Publish(kind) if is_for_a_rung && is_missing(kind) => CopyRemedy::WaitHere,
        CopyFailure::Publish(_) if may_requeue => CopyRemedy::Requeue,
        CopyFailure::Publish(_) => CopyRemedy::Hold,
    }
}

/// For one of the new messages of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PublishRemedy {
    /// Keep the delivery, and send the message again.
    Hold,
    /// Fail the delivery, under its retry policy.
    Retry,
    /// Fail the delivery for good.
    Reject,
    /// Go on without it. The delivery has failed already, and must still be set aside.
    Skip,
}

pub(crate) fn for_publish(
    kind: PublishErrorKind,
    verdict: Verdict,
    history: History,
) -> PublishRemedy {
    use PublishErrorKind::{Invalid, TooLarge, Unroutable};
    match kind {
        Invalid | TooLarge | Unroutable if verdict != Verdict::Ack => PublishRemedy::Skip,
        Invalid | TooLarge => PublishRemedy::Reject,
        // A retry goes to the back of the queue, where an ordered message would lose its place.
        Unroutable if !history.is_ordered => PublishRemedy::Retry,
        _ => PublishRemedy::Hold,
    }
}

/// A name too long to send is a queue that cannot exist.
pub(crate) fn is_missing(kind: PublishErrorKind) -> bool {
    matches!(kind, PublishErrorKind::Unroutable | PublishErrorKind::Invalid)
}
