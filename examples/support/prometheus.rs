//! The Prometheus exporter, as the examples set it up.

use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

const SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60.];
const ATTEMPTS: &[f64] = &[1., 2., 3., 4., 5., 10.];
const AGES: &[f64] = &[0.1, 1., 10., 60., 300., 900., 3600., 21600., 86400.];

/// Call it before the broker connects, or the connections' metrics are not recorded.
pub(crate) fn install() -> Result<PrometheusHandle, BuildError> {
    // Without buckets the exporter makes summaries, which cannot be added up across replicas.
    let prometheus = PrometheusBuilder::new()
        .set_buckets(SECONDS)?
        .set_buckets_for_metric(Matcher::Full("acemq_consume_attempts".into()), ATTEMPTS)?
        .set_buckets_for_metric(Matcher::Full("acemq_consume_message_age".into()), AGES)?
        .set_buckets_for_metric(Matcher::Full("acemq_delay_lateness".into()), AGES)?
        .install_recorder()?;

    // The exporter keeps every sample until a scrape or this, so memory would grow while nobody scrapes.
    let upkeep = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(prometheus)
}
