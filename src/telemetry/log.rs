//! The line for a message that failed. Each names its message, since the span may be filtered out.

use std::time::Duration;

use tower_rabbitmq_layers::{
    Message, Verdict,
    driver::{Plan, Purpose, Then},
};

/// As much as a copy stores.
const LONGEST_TEXT: usize = 4096;

/// For a copy that the broker has confirmed.
pub(crate) fn log_copy(message: &Message, plan: &Plan) {
    let (Then::Republish(copy), outcome) = (plan.then(), plan.outcome()) else { return };
    let queue = message.source().queue();
    let id = message.envelope().id();
    let reason = || shortened(outcome.reason());
    match copy.purpose {
        Purpose::Retry => log_retry(message, &outcome.error_text(), plan.total_wait(), false),
        Purpose::DeadLetter | Purpose::Reject => {
            tracing::warn!(queue, id, messaging.acemq.reason = reason(), "message.dead_lettered");
        }
        Purpose::Park => {
            tracing::warn!(queue, id, messaging.acemq.reason = reason(), "message.parked");
        }
        _ => {}
    }
}

/// For a plan whose copy is not made, because the message runs again in place.
pub(crate) fn log_copy_in_place(message: &Message, plan: &Plan) {
    if plan.outcome().verdict() == Verdict::Retry {
        log_retry(message, &plan.outcome().error_text(), plan.total_wait(), true);
    }
}

pub(super) fn log_retry(message: &Message, error_text: &str, wait: Duration, in_place: bool) {
    tracing::info!(
        queue = message.source().queue(),
        id = message.envelope().id(),
        attempt = i64::from(message.envelope().attempt()),
        in_place,
        messaging.acemq.retry_delay_ms = i64::try_from(wait.as_millis()).unwrap_or(i64::MAX),
        // Cut after the redaction, which would not know half of a secret.
        error = shortened(message.redacted(error_text.to_owned())),
        "message.retried"
    );
}

fn shortened(mut text: String) -> String {
    if text.len() > LONGEST_TEXT {
        text.truncate(text.floor_char_boundary(LONGEST_TEXT - '…'.len_utf8()));
        text.push('…');
    }
    text
}
