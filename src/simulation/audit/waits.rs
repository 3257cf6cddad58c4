//! A message waits as long as its handler asked, and is not held up otherwise.

use std::{collections::BTreeMap, time::Duration};

use tower_rabbitmq_layers::Verdict;

use super::{
    Breach, Findings, Promises,
    history::{Delivery, End, History, Moment, Place, Work},
};
use crate::simulation::event::Ending;

/// In the drain, acks gather for 20 ms.
const PROMPT: Duration = Duration::from_millis(50);

/// The time before which a message must not run, and the delivery whose handler said so.
#[derive(Clone, Copy)]
struct Due<'a> {
    at: Duration,
    asked_by: &'a Delivery,
}

pub(super) fn check_not_early(
    history: &History,
    deliveries: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    // What each delivery passes on to its copies, and to the next delivery of its own copy.
    let mut by_delivery: BTreeMap<Moment, Option<Due<'_>>> = BTreeMap::new();
    let mut by_copy = BTreeMap::new();
    for delivery in deliveries {
        let inherited = || *by_delivery.get(&history.source_of(delivery.copy)?.delivered)?;
        let mut due = by_copy.get(&delivery.copy).copied().unwrap_or_else(inherited);
        for run in delivery.runs() {
            if let Some(due) = due.filter(|due| run.started.at < due.at) {
                let what = format_args!(
                    "asked to wait until {:?}, and ran at {:?} (delivery {})",
                    due.at, run.started.at, delivery.number
                );
                findings.blame(due.asked_by, Breach::Early, what);
            }
            due = wait_asked_by(run)
                .filter(|_| !delivery.has_left_the_batch(run, promises))
                .map(|wait| Due { at: run.ended.at + wait, asked_by: delivery });
        }
        if may_lose_its_wait(delivery, promises) {
            due = None;
        }
        by_delivery.insert(delivery.delivered, due);
        by_copy.insert(delivery.copy, due);
    }
}

fn wait_asked_by(run: &Work) -> Option<Duration> {
    match run.ending {
        Ending::Failed { wait, .. } | Ending::Deferred { wait } => wait,
        _ => None,
    }
}

/// A new wait is stored only with a confirmed copy. The drain ends one that keeps order.
fn may_lose_its_wait(delivery: &Delivery, promises: &Promises) -> bool {
    if delivery.runs().next_back().and_then(wait_asked_by).is_none() {
        return false;
    }
    let is_kept_in_the_drain = promises.order_by.is_none();
    let is_lost = delivery.is_touched_by_a_fault() && delivery.end != End::RanInPlace;
    // From the bound on, an error hands the message back as it came.
    let was_cancelled =
        delivery.verdict() == Some(Verdict::Requeue) && delivery.answered.at >= delivery.bound;
    is_lost || was_cancelled || (delivery.drain < delivery.ended && !is_kept_in_the_drain)
}

/// What needs no wait is done at once, whatever is wrong with other messages and other queues.
pub(super) fn check_not_late(delivery: &Delivery, findings: &mut Findings) {
    if delivery.lost_its_channel() {
        return;
    }
    let asked = delivery.place_asked_for();
    let is_plain_ack = delivery.verdict() == Some(Verdict::Ack) && asked.is_none();
    let may_be_acked = match delivery.confirmed_forward() {
        Some(forward) => Some(forward.replied.at),
        None => is_plain_ack.then_some(delivery.answered.at),
    };
    if delivery.end == End::Acked && may_be_acked.is_some_and(|at| delivery.ended.at > at + PROMPT)
    {
        findings.blame(delivery, Breach::Late, "was not acked as soon as it could be");
    }

    let leaves_at_once =
        asked.is_some_and(|place| place != Place::Back) && !delivery.could_not_publish;
    let sent = delivery.forwards.first().map_or(delivery.ended, |forward| forward.sent);
    if leaves_at_once && sent.at > delivery.answered.at + PROMPT {
        findings.blame(delivery, Breach::Late, "was not forwarded as soon as it could be");
    }
}
