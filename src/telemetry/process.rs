//! The span of one delivery.

use tower_rabbitmq_layers::{Message, format::trace};
use tracing::{Span, field::Empty};

use super::Disposition;

pub(crate) fn process_span(message: &Message, delivery_tag: u64) -> Span {
    let queue = message.source().queue();
    let envelope = message.envelope();
    let span = tracing::info_span!(
        parent: None,
        "process",
        otel.name = format!("{queue} process"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        messaging.system = "rabbitmq",
        messaging.operation = "process",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = queue,
        messaging.rabbitmq.destination.routing_key =
            Some(envelope.routing_key()).filter(|key| !key.is_empty()),
        messaging.rabbitmq.message.delivery_tag = i64::try_from(delivery_tag).ok(),
        messaging.message.id = envelope.id(),
        messaging.message.conversation_id = envelope.correlation_id(),
        messaging.acemq.message_type = envelope.message_type(),
        messaging.acemq.attempt = i64::from(envelope.attempt()),
        messaging.acemq.outcome = Empty,
        "error.type" = Empty,
    );
    trace::start_from(&span, &message.properties().headers);
    span
}

pub(super) fn record_end(span: &Span, disposition: Disposition) {
    if span.is_disabled() {
        return;
    }
    span.record("messaging.acemq.outcome", disposition.outcome());
    if disposition.is_failure() {
        span.record("error.type", disposition.outcome());
    }
    if disposition == Disposition::DeadLettered {
        span.record("otel.status_code", "ERROR");
    }
}
