//! The span of one delivery.

use tower_rabbitmq_layers::{
    Envelope, Message,
    format::{names, trace},
};
use tracing::{Span, field::Empty};

use super::Disposition;

pub(crate) fn process_span(message: &Message, delivery_tag: u64) -> Span {
    let queue = message.source().queue();
    let envelope = message.envelope();
    let published = has_own_envelope(message).then_some(envelope);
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
        messaging.message.id = published.map(Envelope::id),
        messaging.message.conversation_id = published.map(Envelope::correlation_id),
        messaging.acemq.message_type = published.map(Envelope::message_type),
        messaging.acemq.attempt = i64::from(envelope.attempt()),
        messaging.acemq.outcome = Empty,
        "error.type" = Empty,
    );
    trace::start_from(&span, &message.properties().headers);
    span
}

/// Names another producer's message, once a layer has had the chance to read its envelope. To name it
/// at the start and again now would not do, since subscribers keep both values.
pub(crate) fn record_foreign_envelope(span: &Span, message: &Message) {
    if span.is_disabled() || has_own_envelope(message) {
        return;
    }
    let envelope = message.envelope();
    span.record("messaging.message.id", envelope.id());
    span.record("messaging.message.conversation_id", envelope.correlation_id());
    span.record("messaging.acemq.message_type", envelope.message_type());
}

/// A publisher of the envelope always writes the version, and a copy never adds it.
fn has_own_envelope(message: &Message) -> bool {
    message.properties().headers.contains_key(names::VERSION)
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
