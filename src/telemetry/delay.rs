use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use metrics::{Counter, Histogram, counter, histogram};
use parking_lot::Mutex;
use tower_rabbitmq_layers::format::ByRoute;

use super::names;

/// How a try to deliver a due message ended.
#[derive(Clone, Copy)]
pub(crate) enum DelayOutcome {
    Delivered,
    Overdue,
}

#[derive(Default)]
pub(crate) struct DelayMetrics(Mutex<ByRoute<Arc<DelayRoute>>>);

struct DelayRoute {
    delivered: DelaySeries,
    overdue: DelaySeries,
}

struct DelaySeries {
    labels: [(&'static str, String); 3],
    /// Made with the route, so that the first overdue message shows as an increase.
    total: Counter,
    /// Made at its first use, since it has a series for each bucket.
    lateness: OnceLock<Histogram>,
}

impl DelayMetrics {
    pub(crate) fn record(
        &self,
        exchange: &str,
        routing_key: &str,
        outcome: DelayOutcome,
        lateness: Duration,
    ) {
        let route = self.0.lock().get(exchange, routing_key, DelayRoute::new);
        let series = match outcome {
            DelayOutcome::Delivered => &route.delivered,
            DelayOutcome::Overdue => &route.overdue,
        };
        series.total.increment(1);
        let make = || histogram!(names::DELAY_LATENESS, &series.labels);
        series.lateness.get_or_init(make).record(lateness);
    }
}

impl DelayRoute {
    fn new(exchange: &str, routing_key: &str) -> Arc<Self> {
        names::describe();
        let series = |outcome: &str| {
            let labels = [
                ("exchange", exchange.to_owned()),
                ("routing.key", routing_key.to_owned()),
                ("outcome", outcome.to_owned()),
            ];
            let total = counter!(names::DELAY_TOTAL, &labels);
            DelaySeries { labels, total, lateness: OnceLock::new() }
        };
        Arc::new(Self { delivered: series("delivered"), overdue: series("overdue") })
    }
}
