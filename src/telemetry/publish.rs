use std::sync::{Arc, OnceLock};

use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower_rabbitmq_layers::{
    PublishError, PublishErrorKind,
    format::{ByRoute, names, trace},
};
use tracing::{Span, field::Empty};

use super::names as metric;
use crate::wire::Content;

const OUTCOMES: [&str; 4] = ["confirmed", "unroutable", "refused", "failed"];
/// Callers name their reply queues at random, and would use up the labels that real routes need.
const ANY_REPLY_QUEUE: &str = "(reply)";

#[derive(Default)]
pub(crate) struct PublishMetrics(Mutex<ByRoute<Arc<PublishRoute>>>);

struct PublishRoute {
    by_outcome: [PublishSeries; OUTCOMES.len()],
}

struct PublishSeries {
    labels: [(&'static str, String); 3],
    /// Made with the route, so that the first failure shows as an increase.
    total: Counter,
    /// Made at its first use, since it has a series for each bucket.
    duration: OnceLock<Histogram>,
}

pub(crate) struct PublishRecord {
    route: Arc<PublishRoute>,
    span: Span,
    start: Instant,
}

impl PublishMetrics {
    /// Opens the publish span, and puts its context into the message.
    pub(crate) fn start(&self, content: &mut Content) -> PublishRecord {
        let Content { exchange, routing_key, properties, .. } = content;
        let text = |name| properties.headers.text(name);
        let is_reply = exchange.is_empty() && properties.headers.contains_key(names::IS_REPLY);
        let key_label = if is_reply { ANY_REPLY_QUEUE } else { &**routing_key };
        let destination = if exchange.is_empty() { key_label } else { &**exchange };
        let span = tracing::info_span!(
            "publish",
            otel.name = format!("{destination} publish"),
            otel.kind = "producer",
            otel.status_code = Empty,
            messaging.system = "rabbitmq",
            messaging.operation = "publish",
            messaging.operation.name = "publish",
            "messaging.operation.type" = "send",
            messaging.destination.name = destination,
            messaging.rabbitmq.destination.routing_key = routing_key,
            messaging.message.id = text(names::ID),
            messaging.message.conversation_id = text(names::CORRELATION),
            messaging.acemq.message_type = text(names::TYPE),
            messaging.acemq.outcome = Empty,
            "error.type" = Empty,
        );
        trace::continue_from(&span, &properties.headers);
        trace::inject(&span, &mut properties.headers);
        PublishRecord {
            route: self.0.lock().get(exchange, key_label, PublishRoute::new),
            span,
            start: Instant::now(),
        }
    }
}

impl PublishRoute {
    fn new(exchange: &str, routing_key: &str) -> Arc<Self> {
        metric::describe();
        let by_outcome = OUTCOMES.map(|outcome| {
            let labels = [
                ("exchange", exchange.to_owned()),
                ("routing.key", routing_key.to_owned()),
                ("outcome", outcome.to_owned()),
            ];
            let total = counter!(metric::PUBLISH_TOTAL, &labels);
            PublishSeries { labels, total, duration: OnceLock::new() }
        });
        Arc::new(Self { by_outcome })
    }
}

impl PublishRecord {
    pub(crate) fn finish(self, result: &Result<(), PublishError>) {
        let outcome = match result.as_ref().map_err(PublishError::kind) {
            Ok(()) => "confirmed",
            Err(PublishErrorKind::Unroutable) => "unroutable",
            Err(PublishErrorKind::Nacked | PublishErrorKind::Unknown) => "failed",
            Err(_) => "refused",
        };
        let index = OUTCOMES.iter().position(|known| *known == outcome).unwrap_or_default();
        let PublishSeries { labels, total, duration } = &self.route.by_outcome[index];
        let duration = duration.get_or_init(|| histogram!(metric::PUBLISH_DURATION, labels));
        total.increment(1);
        duration.record(self.start.elapsed());
        self.span.record("messaging.acemq.outcome", outcome);
        if result.is_err() {
            self.span.record("error.type", outcome);
            self.span.record("otel.status_code", "ERROR");
        }
    }
}
