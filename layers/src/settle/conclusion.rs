//! From the stack's answer to the outcome that counts.

use tower::BoxError;

use crate::{Message, Outcome, Verdict, hooks};

/// Runs the `on_ack` hooks for an ack, and the `on_failure` hooks for a failure that no layer has decided on.
pub(crate) async fn conclude(answer: Outcome, message: &Message) -> Outcome {
    match hooks::commit(unless_expired(answer, message), message).await {
        Ok(outcome) => hooks::decide(outcome, message),
        Err(error) => after_failed_commit(error, message),
    }
}

/// A service answers an expired message with a requeue. A requeue may be carried out by a copy, which
/// has no time to live and would run, so the message is dead-lettered instead.
pub(super) fn unless_expired(answer: Outcome, message: &Message) -> Outcome {
    if answer.verdict() == Verdict::Requeue && message.has_expired() && !message.is_withdrawn() {
        let why = "its time to live ended before it could start";
        return Outcome::reject(why).into_fatal().with_reason(why).screened(message);
    }
    answer
}

pub(super) fn after_failed_commit(error: BoxError, message: &Message) -> Outcome {
    hooks::decide(Outcome::from_result(Err::<(), _>(error), message), message)
}
