//! The library's own two checks.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{HealthReport, HealthStatus};
use crate::broker::{Broker, registry::Activity};

const PROBE_BOUND: Duration = Duration::from_secs(3);
/// Alerts match this text.
const BLOCKED: &str = "the broker has blocked this connection; publishing is paused";

/// Blocked is up: restarting the service would not clear the broker's alarm.
pub(super) async fn broker(broker: &Broker) -> HealthReport {
    let down = |why: String| HealthReport::new(HealthStatus::Down, why).with_fact("blocked", ());
    let report = match broker.consuming().current().and(broker.outbound().link.current()) {
        Err(cause) => down(format!("not connected: {}", cause.public_text())),
        Ok(connection) => {
            let start = Instant::now();
            tokio::select! {
                biased;
                reason = connection.status().wait_for(|status| status.blocked.clone()) => {
                    HealthReport::new(HealthStatus::Up, format!("{BLOCKED}: {reason}"))
                        .with_fact("blocked", true)
                        .with_fact("blockedReason", reason)
                }
                answer = timeout(PROBE_BOUND, connection.ping()) => match answer {
                    Ok(Ok(())) => topology(broker)
                        .with_fact("blocked", false)
                        .with_fact("roundTripMillis", start.elapsed().as_millis() as u64),
                    Ok(Err(cause)) => down(format!("the probe failed: {cause}")),
                    Err(_) => down(format!("the broker did not answer within {PROBE_BOUND:?}")),
                },
            }
        }
    };
    report.with_fact("consumers", broker.registry().entries().len())
}

/// A restart would not help, since it would meet the same refusal.
fn topology(broker: &Broker) -> HealthReport {
    let detail = match &*broker.restorer().refusals() {
        [] => return HealthReport::new(HealthStatus::Up, ""),
        [(_, only)] => only.public_text().to_owned(),
        [(_, first), rest @ ..] => {
            format!("{}; and {} more, which are in the log", first.public_text(), rest.len())
        }
    };
    HealthReport::new(HealthStatus::Degraded, detail)
}

/// Not down unless `when_stalled` says so: an outage that every replica shares must not take them
/// all out of rotation.
pub(super) fn consumers(broker: &Broker, when_stalled: HealthStatus) -> HealthReport {
    let mut concerns = Vec::new();
    let mut is_stalled = false;
    for entry in broker.registry().entries() {
        let activity = match entry.activity {
            Activity::Starting | Activity::Subscribed => None,
            Activity::Paused => Some("paused until its service is ready".to_owned()),
            Activity::Resubscribing(cause) => {
                Some(format!("subscribing again: {}", cause.public_text()))
            }
            Activity::Failed(cause) => Some(format!("stopped: {}", cause.public_text())),
        };
        is_stalled |= entry.stuck.is_stalled();
        let pause = entry
            .source
            .iter()
            .filter(|it| it.is_paused())
            .map(|_| "paused by the application".to_owned());
        let from_layers = entry.source.iter().flat_map(|source| source.degradations());
        let all = pause.chain(activity).chain(entry.stuck.describe()).chain(from_layers);
        concerns.extend(all.map(|concern| format!("{:?}: {concern}", entry.queue)));
    }
    concerns.dedup();
    let status = match concerns.is_empty() {
        true => HealthStatus::Up,
        false if is_stalled => when_stalled,
        false => HealthStatus::Degraded,
    };
    HealthReport::new(status, concerns.join("; "))
}
