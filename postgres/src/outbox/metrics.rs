use std::time::Duration;

use metrics::{counter, describe_counter, describe_gauge, gauge};
use tower_rabbitmq_layers::format::ByRoute;

const TOTAL: &str = "acemq.outbox.total";
const LAG: &str = "acemq.outbox.lag";

type Labels = [(&'static str, String); 2];

#[derive(Default)]
pub(super) struct Metrics(ByRoute<Labels>);

impl Metrics {
    pub(super) fn count(&mut self, route: &(String, String), published: bool, lag: Duration) {
        let labels = self.0.get(&route.0, &route.1, |exchange, routing_key| {
            describe_counter!(TOTAL, "Rows of the outbox that a relay tried to publish.");
            describe_gauge!(LAG, "Seconds that the latest row of the outbox waited for a relay.");
            [("exchange", exchange.to_owned()), ("routing.key", routing_key.to_owned())]
        });
        gauge!(LAG, &labels).set(lag);
        // The other outcome gets its series too, so that the first failure shows as an increase.
        for (outcome, happened) in [("published", published), ("failed", !published)] {
            let labels = [&labels[..], &[("outcome", outcome.to_owned())]].concat();
            counter!(TOTAL, &labels).increment(happened.into());
        }
    }
}
