use std::sync::{Arc, OnceLock};

use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower_rabbitmq_layers::{
    HeaderValue, PublishError, PublishErrorKind,
    format::{ByRoute, names, trace},
};
use tracing::{Span, field::Empty};

use crate::wire::Content;

const OUTCOMES: [&str; 4] = ["confirmed", "unroutable", "refused", "failed"];

#[derive(Default)]
pub(crate) struct PublishMetrics(Mutex<ByRoute<Arc<Route>>>);

struct Route {
    exchange: String,
    routing_key: String,
    by_outcome: [OnceLock<(Counter, Histogram)>; OUTCOMES.len()],
}

pub(crate) struct PublishRecord {
    route: Arc<Route>,
    span: Span,
    start: Instant,
}

impl PublishMetrics {
    /// Opens the publish span, and puts its context into the message.
    pub(crate) fn start(&self, content: &mut Content) -> PublishRecord {
        let Content { exchange, routing_key, properties, .. } = content;
        let text = |name| properties.headers.get(name).and_then(HeaderValue::as_str);
        let destination = if exchange.is_empty() { &**routing_key } else { &**exchange };
        let span = tracing::info_span!(
            "publish",
            otel.name = format!("{destination} publish"),
            otel.kind = "producer",
            otel.status_code = Empty,
            messaging.system = "rabbitmq",
            messaging.operation = "publish",
            messaging.destination.name = destination,
            messaging.rabbitmq.destination.routing_key = routing_key,
            messaging.message.id = text(names::ID),
            messaging.message.conversation_id = text(names::CORRELATION),
            messaging.acemq.message_type = text(names::TYPE),
            messaging.acemq.outcome = Empty,
        );
        trace::continue_from(&span, &properties.headers);
        trace::inject(&span, &mut properties.headers);
        PublishRecord {
            route: self.0.lock().get(exchange, routing_key, Route::new),
            span,
            start: Instant::now(),
        }
    }
}

impl Route {
    fn new(exchange: &str, routing_key: &str) -> Arc<Self> {
        Arc::new(Self {
            exchange: exchange.to_owned(),
            routing_key: routing_key.to_owned(),
            by_outcome: Default::default(),
        })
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
        let Route { exchange, routing_key, by_outcome } = &*self.route;
        let index = OUTCOMES.iter().position(|known| *known == outcome).unwrap_or_default();
        let (total, duration) = by_outcome[index].get_or_init(|| {
            let labels = [
                ("exchange", exchange.clone()),
                ("routing.key", routing_key.clone()),
                ("outcome", outcome.into()),
            ];
            (
                counter!("acemq.publish.total", &labels),
                histogram!("acemq.publish.duration", &labels),
            )
        });
        total.increment(1);
        duration.record(self.start.elapsed());
        self.span.record("messaging.acemq.outcome", outcome);
        if result.is_err() {
            self.span.record("otel.status_code", "ERROR");
        }
    }
}
