//! The library's own two checks.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, timeout};
use tower_rabbitmq_layers::format::delay;

use super::{HealthReport, HealthStatus};
use crate::broker::{Broker, registry::Activity};

const PROBE_BOUND: Duration = Duration::from_secs(3);
const RELAY_BOUND: Duration = Duration::from_secs(1);
const NO_RELAY: &str =
    "no relay consumes the delay queues, so delayed messages do not arrive; run one";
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
                    Ok(Ok(())) => {
                        let millis = start.elapsed().as_millis() as u64;
                        let report = topology(broker).await;
                        report.with_fact("blocked", false).with_fact("roundTripMillis", millis)
                    }
                    Ok(Err(cause)) => down(format!("the probe failed: {cause}")),
                    Err(_) => down(format!("the broker did not answer within {PROBE_BOUND:?}")),
                },
            }
        }
    };
    report.with_fact("consumers", broker.registry().entries().len())
}

/// A restart would not help, since it would meet the same refusal.
async fn topology(broker: &Broker) -> HealthReport {
    let refused = match &*broker.restorer().refusals() {
        [] => None,
        [(_, only)] => Some(only.public_text().to_owned()),
        [(_, first), rest @ ..] => {
            Some(format!("{}; and {} more, which are in the log", first.public_text(), rest.len()))
        }
    };
    let unrelayed = lacks_a_relay(broker).await.then(|| NO_RELAY.to_owned());
    let concerns: Vec<_> = refused.into_iter().chain(unrelayed).collect();
    let status = if concerns.is_empty() { HealthStatus::Up } else { HealthStatus::Degraded };
    HealthReport::new(status, concerns.join("; "))
}

async fn lacks_a_relay(broker: &Broker) -> bool {
    let has_sent = broker.outbound().has_sent_a_delay.load(Relaxed);
    let (true, Ok(connection)) = (has_sent, broker.consuming().current()) else { return false };
    let status = timeout(RELAY_BOUND, connection.queue_status(delay::QUEUE)).await;
    matches!(status, Ok(Ok(status)) if status.consumers == 0)
}

/// An outage that every replica shares must not take them all out of rotation, so it is down only if
/// `when_stalled` says so, or a reader has stopped. Nothing else would tell of that, since the process goes on.
pub(super) fn consumers(broker: &Broker, when_stalled: HealthStatus) -> HealthReport {
    let mut concerns = broker.degradations();
    let (mut is_stalled, mut has_a_reader_stopped) = (false, false);
    for entry in broker.registry().entries() {
        has_a_reader_stopped |= entry.is_a_reader && matches!(entry.activity, Activity::Failed(_));
        let activity = match entry.activity {
            Activity::Starting => {
                entry.obstacle.map(|cause| format!("not subscribed yet: {}", cause.public_text()))
            }
            Activity::Subscribed => None,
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
    let mut seen = BTreeSet::new();
    concerns.retain(|concern| seen.insert(concern.clone()));
    let status = match concerns.is_empty() {
        true => HealthStatus::Up,
        false if has_a_reader_stopped => HealthStatus::Down,
        false if is_stalled => when_stalled,
        false => HealthStatus::Degraded,
    };
    HealthReport::new(status, concerns.join("; "))
}
