//! From the stack's answer to the outcome that counts.

use tower::BoxError;

use crate::{Message, Outcome, Verdict, hooks};

/// Commits an ack, and lets the layers decide on a failure that none of them has seen.
pub(crate) async fn conclude(answer: Outcome, message: &Message) -> Outcome {
    match hooks::commit(unless_expired(answer, message), message).await {
        // It arose outside the order layer, which alone can retry it without costing it its place.
        Ok(outcome) if message.source().is_ordered() => outcome,
        Ok(outcome) => hooks::decide(outcome, message),
        Err(error) => after_failed_commit(error, message),
    }
}

/// A service refuses an expired message with a requeue. That could make a copy, which never expires.
pub(super) fn unless_expired(answer: Outcome, message: &Message) -> Outcome {
    if answer.verdict() == Verdict::Requeue && message.has_expired() && !message.is_withdrawn() {
        let why = "its time to live ended before it could start";
        return Outcome::reject(why).into_fatal().with_reason(why).screened(message);
    }
    answer
}

pub(super) fn after_failed_commit(error: BoxError, message: &Message) -> Outcome {
    let failure = hooks::decide(Outcome::from_result(Err::<(), _>(error), message), message);
    let comes_back = !failure.is_undecided() && !failure.is_final();
    // A requeue takes the messages behind it back to the queue too, and a retry would not.
    if comes_back && message.source().is_ordered() { Outcome::requeue() } else { failure }
}
