//! Messages that cannot move hold up no others, and show in health.

use std::time::Duration;

use super::{
    Breach, Findings, Promises,
    excuses::CONFIRM_TIMEOUT,
    history::{Delivery, Forward, History, Moment, Reply},
};
use crate::{
    health::HealthStatus,
    simulation::{event::Event, timeline::Timeline},
};

/// A forward that still fails after this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);
const SHOWS_FOR: Duration = Duration::from_secs(60);
const NOT_BEFORE_HEADER: &str = "tower-rabbitmq-not-before";

/// What only waits for its start goes back before the consumer timeout.
pub(super) fn check_timeout(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    let needs_a_copy = delivery.count() > 0
        || delivery.message.properties().headers.contains_key(NOT_BEFORE_HEADER);
    let copy_failed = !delivery.forwards.is_empty() || (needs_a_copy && delivery.could_not_publish);
    let only_waited = delivery.call.is_none() && !copy_failed;
    if delivery.timed_out && only_waited && promises.order_by.is_none() {
        findings.blame(delivery, Breach::TimedOutWaiting, "waited past the consumer timeout");
    }
}

pub(super) fn check_health(
    queue: &str,
    timeline: &Timeline,
    history: &History,
    deliveries: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    for (step, (at, event)) in timeline.events.iter().enumerate() {
        let Event::HealthChecked { status, detail, queue: checked, waiting } = event else {
            continue;
        };
        let now = Moment { step, at: *at };
        let is_held = |it: &&&Delivery| it.delivered < now && now < it.released && now < it.drain;
        let held: Vec<_> = deliveries.iter().filter(is_held).collect();
        for (delivery, whom) in unanswered(timeline, now) {
            if let Some(delivery) = held.iter().find(|it| it.number == delivery)
                && !detail.contains(whom)
            {
                let what = format_args!("has no answer from {whom}, and health says {detail:?}");
                findings.blame(delivery, Breach::HiddenStall, what);
            }
        }
        let Some(stuck) = held.iter().find(|delivery| is_stuck(delivery, now)) else { continue };

        if *status != HealthStatus::Degraded || !detail.contains(" held for ") {
            findings.blame(
                stuck,
                Breach::HiddenStall,
                format_args!("is stuck, and health says {detail:?}"),
            );
        }
        // It cannot replace its subscription, which is what frees a slot.
        let keeps_its_subscription = promises.order_by.is_some();
        // A consumer that is resumed at this very instant has not had its turn to subscribe.
        let is_paused = history.pauses.iter().any(|(_, it)| it.start <= now && now.at <= it.end.at);
        let are_all_stuck = held.iter().all(|delivery| is_stuck(delivery, now));
        if checked == queue
            && *waiting > 0
            && !is_paused
            && are_all_stuck
            && !keeps_its_subscription
        {
            findings.blame(
                stuck,
                Breach::Stalled,
                format_args!("is stuck, and holds up {waiting} more"),
            );
        }
    }
}

/// The calls that health should tell of by now, and has not yet had time to forget.
fn unanswered(timeline: &Timeline, now: Moment) -> impl Iterator<Item = (u64, &'static str)> {
    timeline.events[..now.step].iter().filter_map(move |(at, event)| match *event {
        Event::Unanswered { delivery, whom }
            if now.at > *at + STUCK_AFTER && now.at < *at + SHOWS_FOR =>
        {
            Some((delivery, whom))
        }
        _ => None,
    })
}

fn is_stuck(delivery: &Delivery, now: Moment) -> bool {
    let is_lost = delivery.lost.at <= now.at;
    !is_lost && (is_stuck_in_place(delivery, now) || is_stuck_in_a_hold(delivery, now))
}

fn is_stuck_in_place(delivery: &Delivery, now: Moment) -> bool {
    let has_failed_long =
        delivery.refused_for.as_ref().is_some_and(|span| span.end >= span.start + STUCK_AFTER);
    let has_got_through =
        delivery.forwards.iter().any(|it| it.reply == Reply::Confirmed && it.replied < now);
    has_failed_long && !has_got_through && now.at < delivery.ended.at
}

/// Whether it has long been failing to go to one place, and has not got there yet.
fn is_stuck_in_a_hold(delivery: &Delivery, now: Moment) -> bool {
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
    let has_got_through = last.reply == Reply::Confirmed && last.replied < now;
    has_failed_long && !has_got_through && now.at < delivery.ended.at
}
