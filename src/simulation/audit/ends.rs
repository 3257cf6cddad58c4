//! Nothing is lost, and each message ends in the right place.

use std::collections::BTreeSet;

use tower_rabbitmq_layers::Verdict;

use super::{
    Breach, Findings, Promises,
    history::{Delivery, History, Place, Work},
};
use crate::simulation::event::Ending;

pub(super) fn check_delivery(
    delivery: &Delivery,
    all: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    let asked = delivery.place_asked_for();
    let is_plain_ack = delivery.verdict() == Some(Verdict::Ack) && asked.is_none();
    for forward in &delivery.forwards {
        // Whatever cannot be carried out may be handed back as a copy.
        let is_handed_back = forward.place == Place::Back && !is_plain_ack;
        let follows_a_failed_publish =
            forward.place == Place::DeadLetters && delivery.failed_publish().is_some();
        // Whether the consumer had grounds to park it by itself is checked apart.
        let is_parked_unasked = forward.place == Place::Parked && delivery.call.is_none();
        if !is_handed_back
            && !follows_a_failed_publish
            && !is_parked_unasked
            && Some(&forward.place) != asked.as_ref()
        {
            let what =
                format_args!("was sent to {:?}, and its stack asked for {asked:?}", forward.place);
            findings.blame(delivery, Breach::WrongQueue, what);
        }
        if forward.message.envelope().id() != delivery.id()
            || forward.message.body() != delivery.message.body()
        {
            findings.blame(delivery, Breach::Lost, "was copied with another id or body");
        }
    }
    if delivery.verdict() == Some(Verdict::Ack) {
        check_ack_is_earned(delivery, all, promises, findings);
    }
}

/// The stack may ack for a run that succeeded and asked for the same place, or for a duplicate.
fn check_ack_is_earned(
    delivery: &Delivery,
    all: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    let asked = delivery.place_asked_for();
    let succeeded = |run: &Work| {
        run.ended < delivery.answered && place_after_success(run, delivery).as_ref() == Some(&asked)
    };
    let is_duplicate = || {
        let mut of_same_message = all.iter().filter(|other| other.id() == delivery.id());
        of_same_message.any(|other| {
            let mut earlier = other.runs().filter(|run| run.ended < delivery.answered);
            earlier.any(|run| is_complete(run, other))
        })
    };
    if !(delivery.runs().any(succeeded) || (promises.deduplicates && is_duplicate())) {
        let what = "was given an ack, though no run had succeeded and had its forward stored";
        findings.blame(delivery, Breach::AckedWithoutSuccess, what);
    }
}

/// For a run that succeeded, where it asked for the message to go.
fn place_after_success(run: &Work, delivery: &Delivery) -> Option<Option<Place>> {
    let Ending::Succeeded { forward_to } = &run.ending else { return None };
    Some(forward_to.as_ref().map(|it| Place::of_destination(it, &delivery.queue)))
}

/// Whether a run succeeded, and the copy that it asked for, if any, was stored.
fn is_complete(run: &Work, delivery: &Delivery) -> bool {
    place_after_success(run, delivery).is_some_and(|asked| {
        asked.is_none_or(|place| delivery.stored_forwards().any(|it| it.place == place))
    })
}

/// The promise itself, from end to end: each message succeeded, was set aside, or is still queued.
pub(super) fn check_messages(
    queue: &str,
    history: &History,
    deliveries: &[&Delivery],
    findings: &mut Findings,
) {
    let completed = deliveries.iter().filter(|it| it.runs().any(|run| is_complete(run, it)));
    let queued = history.copies.values().filter(|copy| {
        // Whether the broker had grounds to take it is checked apart.
        (copy.is_queued() || copy.taken_by_the_broker().is_some())
            && !matches!(Place::of_queue(&copy.queue, queue), Place::Elsewhere(_))
    });
    let accounted_for: BTreeSet<_> = completed
        .map(|it| it.id())
        .chain(queued.map(|copy| copy.message.envelope().id()))
        .collect();
    for id in history.originals(queue).map(|message| message.envelope().id()) {
        if !accounted_for.contains(id) {
            match deliveries.iter().rfind(|delivery| delivery.id() == id) {
                Some(last) => {
                    findings.blame(last, Breach::Lost, "is gone, and was never completed")
                }
                None => {
                    findings.add(Breach::Lost, format_args!("message {id} is gone, undelivered"))
                }
            }
        }
    }
}
