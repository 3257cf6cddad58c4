//! Each dead letter and each parked message was deserved, and says why.

use tower_rabbitmq_layers::PublishErrorKind;

use super::{
    Breach, Findings, Promises,
    attempts::failures_at,
    history::{Delivery, Place},
};
use crate::simulation::event::Ending;

/// The default of `ParkLayer::max_deliveries`.
const PARKED_AFTER_RETURNS: u32 = 10;

pub(super) fn check_delivery(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    for forward in &delivery.forwards {
        let envelope = forward.message.envelope();
        let (grounds, breach) = match forward.place {
            Place::DeadLetters => (
                grounds_to_dead_letter(envelope.attempt(), delivery, promises),
                Breach::UndeservedDeadLetter,
            ),
            Place::Parked => (grounds_to_park(delivery), Breach::UndeservedParking),
            Place::Back | Place::Elsewhere(_) => continue,
        };
        let reason = envelope.error().unwrap_or_default();
        let is_given = |phrases: &Vec<String>| phrases.iter().all(|phrase| reason.contains(phrase));
        if grounds.is_empty() {
            let what =
                format_args!("was set aside at attempt {}, as {reason:?}", envelope.attempt());
            findings.blame(delivery, breach, what);
        } else if !grounds.iter().any(is_given) {
            let what = format_args!("has the reason {reason:?}, which is none of {grounds:?}");
            findings.blame(delivery, Breach::WrongReason, what);
        }
    }
}

/// Each ground is the phrases that its reason contains.
fn grounds_to_dead_letter(
    attempt: u32,
    delivery: &Delivery,
    promises: &Promises,
) -> Vec<Vec<String>> {
    let rejections = delivery.work.iter().filter_map(|work| match work.ending {
        Ending::Rejected { error } => Some(vec![error.to_owned()]),
        _ => None,
    });
    let failures = failures_at(attempt, delivery, promises).into_iter();
    let exhaustions = failures
        .filter(|failure| attempt >= failure.max_attempts)
        .map(|it| vec![format!("exhausted {} attempt", it.max_attempts), it.error.to_owned()]);
    let unpublishable = delivery.failed_publish().map(|kind| {
        let cause = if kind == PublishErrorKind::TooLarge { "too large" } else { "unroutable" };
        vec!["its publish failed".to_owned(), cause.to_owned()]
    });
    rejections.chain(exhaustions).chain(unpublishable).collect()
}

fn grounds_to_park(delivery: &Delivery) -> Vec<Vec<String>> {
    let unreadable = delivery.work.iter().filter_map(|work| match work.ending {
        Ending::Parked { error } => Some(vec![error.to_owned()]),
        _ => None,
    });
    let returned_too_often = (delivery.count() >= PARKED_AFTER_RETURNS)
        .then(|| vec!["times and never settled".to_owned()]);
    unreadable.chain(returned_too_often).collect()
}
