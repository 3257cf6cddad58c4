//! What holds for a stack that the audit knows nothing about.

use std::collections::{BTreeMap, BTreeSet};

use tower_rabbitmq_layers::{Outgoing, Verdict, format::delay};

use super::{
    Breach, Findings, Promises,
    history::{Delivery, End, History, Publish, Reply, StoredCopy},
};
use crate::transport::memory::{
    record::{GiveUpCause, delivery_number},
    simulated::Census,
};

pub(super) fn check(
    history: &History,
    census: &Census,
    promises: &BTreeMap<String, Promises>,
    findings: &mut Findings,
) {
    let publishes: Vec<_> = history.publishes.values().collect();
    let ack_removes = |queue: &str| promises.contains_key(queue) || census.is_worked_off(queue);
    let is_acked = |it: &&Delivery| it.end == End::Acked && ack_removes(&it.queue);
    for delivery in history.deliveries.iter().filter(is_acked) {
        check_ack(delivery, &publishes, findings);
    }
    check_own_publishes(history, findings);

    // Where there are promises, they say on which grounds the broker may give a message up.
    let has_promises = |copy: &StoredCopy| promises.keys().any(|it| copy.queue.starts_with(it));
    for copy in history.copies.values().filter(|copy| copy.is_dropped && !has_promises(copy)) {
        check_drop(copy, history, census, findings);
    }
}

/// An ack needs a confirmed copy, or else a success whose publishes are all confirmed.
fn check_ack(delivery: &Delivery, publishes: &[&Publish], findings: &mut Findings) {
    let asks_for_nothing =
        delivery.verdict() == Some(Verdict::Ack) && delivery.place_asked_for().is_none();
    if asks_for_nothing {
        if delivery.ended < delivery.answered {
            let what = "was acked before its stack answered";
            findings.blame(delivery, Breach::AckedWithoutSuccess, what);
        }
        return;
    }

    let since_the_answer =
        &publishes[publishes.partition_point(|it| it.sent < delivery.answered)..];
    let is_confirmed = |outgoing| {
        let before_the_ack = since_the_answer.iter().take_while(|it| it.sent < delivery.ended);
        before_the_ack
            .filter(|it| it.reply == Reply::Confirmed && it.replied < delivery.ended)
            .any(|publish| is_sending_of(outgoing, publish))
    };
    let has_published_all = delivery.outcome.as_ref().is_some_and(|outcome| {
        outcome.verdict() == Verdict::Ack
            && outcome.destination().is_none()
            && outcome.publishes().iter().all(is_confirmed)
    });
    if !has_published_all && delivery.confirmed_forward().is_none() {
        findings.blame(delivery, Breach::AckedBeforeConfirm, "was acked with no confirmed copy");
    }
}

/// The id is no guide, since the consumer derives it after the stack has answered. A publish that
/// names a delivery is a copy, and counts for that delivery alone.
fn is_sending_of(outgoing: &Outgoing, publish: &Publish) -> bool {
    let (exchange, routing_key) = match outgoing.due() {
        Some(_) => ("", delay::QUEUE),
        None => (outgoing.exchange(), outgoing.routing_key()),
    };
    exchange == publish.exchange
        && routing_key == publish.routing_key
        && outgoing.body() == publish.message.body()
        && delivery_number(&publish.message).is_none()
}

/// A handler that publishes by itself must not succeed if that never arrives, as happens when it
/// ignores the error or leaves the publish to another task.
fn check_own_publishes(history: &History, findings: &mut Findings) {
    let stored = || history.publishes.values().filter(|publish| publish.is_stored);
    let arrived: BTreeSet<_> = stored().map(|publish| publish.message.envelope().id()).collect();
    // A sender may do without an optional message, or without the answer to a request.
    let is_missed = |publish: &&Publish| {
        publish.is_mandatory
            && publish.reply != Reply::Confirmed
            && publish.message.properties().reply_to.is_none()
            && !arrived.contains(publish.message.envelope().id())
    };
    for missed in history.publishes.values().filter(is_missed) {
        let Some(cause) = missed.message.envelope().causation_id() else { continue };
        let is_made_good = |later: &Publish| {
            later.sent > missed.sent && later.message.envelope().causation_id() == Some(cause)
        };
        let has_begun =
            |it: &&Delivery| it.id() == cause && it.called().is_some_and(|call| call < missed.sent);
        let is_done = |it: &Delivery| {
            it.end == End::Acked && it.verdict() == Some(Verdict::Ack) && it.forwards.is_empty()
        };
        // A handler runs on after it has lost its channel, so the publish may be that of such a run.
        let may_have_sent_it = |it: &Delivery| !is_done(it) && it.answered > missed.sent;
        if history.deliveries.iter().filter(has_begun).any(may_have_sent_it) {
            continue;
        }
        // Several queues may each have a copy of the cause, and any of them may have published.
        let last_by_queue: BTreeMap<_, _> =
            history.deliveries.iter().filter(has_begun).map(|it| (&it.queue, it)).collect();
        if last_by_queue.values().all(|delivery| is_done(delivery))
            && !stored().any(is_made_good)
            && let Some(delivery) = last_by_queue.values().next()
        {
            let name = findings.name(&missed.message);
            let what = format_args!("was acked, and {name}, which it published, never arrived");
            findings.blame(delivery, Breach::AckedBeforeConfirm, what);
        }
    }
}

/// The broker may drop a message only where the topology asks for just that.
fn check_drop(copy: &StoredCopy, history: &History, census: &Census, findings: &mut Findings) {
    let Some((cause, _)) = copy.given_up else { return };
    let source = copy.source.map(|index| &history.deliveries[index].queue);
    if census.is_temporary(&copy.queue) || source.is_some_and(|it| census.is_temporary(it)) {
        return;
    }
    let declared = census.declared.get(&copy.queue);
    let passes_on = declared.is_some_and(|queue| queue.text("x-dead-letter-exchange").is_some());
    let why = match cause {
        GiveUpCause::QueueDeleted | GiveUpCause::Purged => return,
        _ if passes_on => "no queue took it from the dead-letter exchange",
        GiveUpCause::Expired | GiveUpCause::LengthLimit => return,
        GiveUpCause::DeliveryLimit | GiveUpCause::Rejected => "it has no dead-letter exchange",
    };
    let name = findings.name(&copy.message);
    findings
        .add(Breach::Lost, format_args!("{:?} gave up {name} ({cause:?}), and {why}", copy.queue));
}
