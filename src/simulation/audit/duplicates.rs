//! Each repeated run, and each extra copy, is explained by a fault that touched that delivery.

use std::collections::BTreeMap;

use tower_rabbitmq_layers::Verdict;

use super::{
    Breach, Findings, Promises,
    history::{Delivery, End, Place, Reply, Work},
};
use crate::simulation::event::{Ending, Worker};

pub(super) fn check_delivery(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    if delivery.end == End::RanInPlace && !delivery.may_run_in_place() && !delivery.was_turned_back
    {
        findings.blame(delivery, Breach::RepeatedRun, "was given to the stack twice");
    }
    check_runs_in_place(delivery, promises, findings);
    check_last_run_counts(delivery, promises, findings);
    check_answer_is_carried_out(delivery, findings);
    check_copies(delivery, findings);
}

/// One delivery runs again only to keep its order, or as part of half a batch that failed.
fn check_runs_in_place(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    for (run, next) in delivery.runs().zip(delivery.runs().skip(1)) {
        let was_in_company = run.worker != Worker::Handler { batch_size: 1 };
        let is_halved =
            was_in_company && matches!(run.ending, Ending::Panicked | Ending::Interrupted);
        let is_unfinished = run.ended < next.started && final_verdict(run).is_none();
        let is_retried = promises.order_by.is_some()
            && (is_unfinished || delivery.has_left_the_batch(run, promises));
        if !is_halved && !is_retried {
            let what = format_args!("ran again after {:?}", run.ending);
            findings.blame(delivery, Breach::RepeatedRun, what);
        }
    }
}

/// The stack answers with what the last run decided, so that the run is not made in vain.
fn check_last_run_counts(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    let (Some(run), Some(verdict)) = (delivery.runs().next_back(), delivery.verdict()) else {
        return;
    };
    let is_withdrawn = delivery.withdrawn() < delivery.answered;
    let counts = match final_verdict(run) {
        Some(decided) => verdict == decided,
        None => verdict != Verdict::Requeue || run.ending == Ending::Requeued || is_withdrawn,
    };
    if !counts && !delivery.has_left_the_batch(run, promises) {
        let what = format_args!("ended with {:?}, and its stack answered {verdict:?}", run.ending);
        findings.blame(delivery, Breach::RepeatedRun, what);
    }
}

fn final_verdict(run: &Work) -> Option<Verdict> {
    match run.ending {
        Ending::Succeeded { .. } => Some(Verdict::Ack),
        Ending::Rejected { .. } => Some(Verdict::Reject),
        Ending::Parked { .. } => Some(Verdict::Park),
        _ => None,
    }
}

/// A delivery that goes back as it came, after work was done on it, will repeat that work.
fn check_answer_is_carried_out(delivery: &Delivery, findings: &mut Findings) {
    let is_in_vain = match delivery.verdict() {
        None => !delivery.work.is_empty(),
        Some(Verdict::Defer | Verdict::Requeue) => false,
        Some(_) => !is_carried_out(delivery),
    };
    if is_in_vain && !delivery.is_touched_by_a_fault() && !delivery.is_drained_in_a_wait() {
        let what =
            format_args!("went back after the answer {:?}, with no fault", delivery.verdict());
        findings.blame(delivery, Breach::RepeatedRun, what);
    }
}

fn is_carried_out(delivery: &Delivery) -> bool {
    let is_copied_to = |place: Place| {
        delivery.confirmed_forward().is_some_and(|forward| {
            let is_counted =
                forward.message.envelope().attempt() > delivery.message.envelope().attempt();
            let is_retry = place == Place::Back && delivery.verdict() == Some(Verdict::Retry);
            forward.place == place && (is_counted || !is_retry)
        })
    };
    delivery.end == End::Acked && delivery.place_asked_for().is_none_or(is_copied_to)
}

/// A copy takes the place of its delivery. Any other is extra, and needs a lost confirm or a lost ack.
fn check_copies(delivery: &Delivery, findings: &mut Findings) {
    let mut is_replaced = delivery.end != End::Acked;
    for forward in delivery.stored_forwards() {
        if forward.reply == Reply::Confirmed && !is_replaced {
            is_replaced = true;
            continue;
        }
        let ack_is_lost =
            delivery.end != End::Acked && (delivery.lost_its_channel() || delivery.is_stranded());
        if !ack_is_lost
            && !delivery.timed_out(forward)
            && !delivery.is_replaced_for_an_overdue_confirm(forward)
        {
            let what = format_args!("left an extra copy in {:?}, with no fault", forward.place);
            findings.blame(delivery, Breach::ExtraCopy, what);
        }
    }
}

/// With deduplication, not even a fault repeats a success that the stack has recorded. One that asks
/// for a copy is recorded only once the copy is confirmed, which its ack shows.
pub(super) fn check_deduplication(
    deliveries: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    if !promises.deduplicates {
        return;
    }
    let mut recorded = BTreeMap::new();
    for delivery in deliveries.iter().filter(|it| it.verdict() == Some(Verdict::Ack)) {
        let moment = match delivery.place_asked_for() {
            None => delivery.answered,
            Some(_) if is_carried_out(delivery) => delivery.ended,
            Some(_) => continue,
        };
        let earliest = recorded.entry(delivery.id()).or_insert(moment);
        *earliest = moment.min(*earliest);
    }
    for delivery in deliveries {
        let Some(&recorded) = recorded.get(delivery.id()) else { continue };
        if delivery.runs().any(|run| run.started > recorded) {
            findings.blame(delivery, Breach::RepeatedRun, "ran after it was recorded as done");
        }
    }
}
