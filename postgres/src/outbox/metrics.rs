use metrics::{counter, gauge};
use tower_rabbitmq::format::ByRoute;

#[derive(Default)]
pub(super) struct Metrics(ByRoute<(String, String)>);

impl Metrics {
    pub(super) fn count(&mut self, route: (String, String), published: bool, lag_seconds: f64) {
        let labels = |exchange: &str, key: &str| (exchange.to_owned(), key.to_owned());
        let (exchange, key) = self.0.get(&route.0, &route.1, labels);
        let outcome = if published { "published" } else { "failed" };
        gauge!("acemq.outbox.lag", "exchange" => exchange.clone(), "routing.key" => key.clone())
            .set(lag_seconds);
        counter!("acemq.outbox.total", "exchange" => exchange, "routing.key" => key, "outcome" => outcome).increment(1);
    }
}
