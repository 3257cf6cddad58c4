//! Messages that cannot move hold up no others, and show in health.

use std::time::Duration;

use tower_rabbitmq::HealthStatus;

use super::{
    Breach, Findings, Promises,
    excuses::CONFIRM_TIMEOUT,
    history::{Delivery, Forward, Moment, Reply},
};
use crate::probe::{Event, Timeline};

/// A forward that still fails after this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// What only waits for its start goes back before the consumer timeout.
pub(super) fn check_timeout(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    let only_waited =
        delivery.call.is_none() && delivery.forwards.is_empty() && !delivery.could_not_publish;
    if delivery.timed_out && only_waited && promises.order_by.is_none() {
        findings.blame(delivery, Breach::TimedOutWaiting, "waited past the consumer timeout");
    }
}

pub(super) fn check_health(
    queue: &str,
    timeline: &Timeline,
    deliveries: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    for (step, (at, event)) in timeline.0.iter().enumerate() {
        let Event::HealthChecked { status, detail, queue: checked, waiting } = event else {
            continue;
        };
        let now = Moment { step, at: *at };
        let is_held = |it: &&&Delivery| it.delivered < now && now < it.released && now < it.drain;
        let held: Vec<_> = deliveries.iter().filter(is_held).collect();
        let Some(stuck) = held.iter().find(|delivery| is_stuck(delivery, now)) else { continue };

        if *status != HealthStatus::Degraded || !detail.contains(" held for ") {
            findings.blame(
                stuck,
                Breach::HiddenStall,
                format_args!("is stuck, and health says {detail:?}"),
            );
        }
        // These cannot subscribe again, which is what frees a slot.
        let keeps_its_subscription = promises.order_by.is_some() || promises.queue.is_auto_delete;
        let are_all_stuck = held.iter().all(|delivery| is_stuck(delivery, now));
        if *checked == queue && *waiting > 0 && are_all_stuck && !keeps_its_subscription {
            findings.blame(
                stuck,
                Breach::Stalled,
                format_args!("is stuck, and holds up {waiting} more"),
            );
        }
    }
}

/// Whether it has long been failing to go to one place, and is about to try again.
fn is_stuck(delivery: &Delivery, now: Moment) -> bool {
    let failed_at = |forward: &Forward| match forward.reply {
        Reply::Refused => Some(forward.replied.at),
        _ if delivery.timed_out(forward) && !delivery.could_not_publish => {
            Some(forward.sent.at + CONFIRM_TIMEOUT)
        }
        _ => None,
    };
    let sent: Vec<_> = delivery.forwards.iter().filter(|forward| forward.sent < now).collect();
    let Some(last) = sent.last() else { return false };
    let tries: Vec<_> =
        sent.iter().rev().take_while(|forward| forward.queue == last.queue).collect();
    let first_sent = tries[tries.len() - 1].sent.at;
    let has_failed_long = tries
        .iter()
        .filter_map(|forward| failed_at(forward))
        .any(|at| at >= first_sent + STUCK_AFTER && at < now.at);
    let is_tried_again =
        delivery.forwards.get(sent.len()).is_some_and(|next| next.queue == last.queue);
    // A copy that its own queue refuses leads to a wait or a run in place, not to a hold.
    let is_held = tries.iter().all(|forward| !forward.is_a_refused_return());
    has_failed_long && is_tried_again && is_held && !delivery.lost_its_channel
}
