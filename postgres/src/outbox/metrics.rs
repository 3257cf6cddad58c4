use std::collections::HashSet;

use metrics::{counter, gauge};

/// Routing keys often hold ids. Routes past this many share the label `other`.
const MOST_ROUTES: usize = 100;

#[derive(Default)]
pub(super) struct Metrics(HashSet<(String, String)>);

impl Metrics {
    pub(super) fn count(&mut self, route: (String, String), published: bool, lag_seconds: f64) {
        if self.0.len() < MOST_ROUTES {
            self.0.insert(route.clone());
        }
        let (exchange, key) =
            if self.0.contains(&route) { route } else { ("other".to_owned(), "other".to_owned()) };
        let outcome = if published { "published" } else { "failed" };
        gauge!("acemq.outbox.lag", "exchange" => exchange.clone(), "routing.key" => key.clone())
            .set(lag_seconds);
        counter!("acemq.outbox.total", "exchange" => exchange, "routing.key" => key, "outcome" => outcome).increment(1);
    }
}
