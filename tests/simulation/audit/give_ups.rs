//! The broker itself takes a message only in the ways that the guarantees list.

use tower_rabbitmq::memory::GiveUpCause;

use super::{
    Breach, Findings, Promises,
    history::{Delivery, History, Moment, Place, Reply, StoredCopy},
};

pub(super) fn check(queue: &str, history: &History, promises: &Promises, findings: &mut Findings) {
    let own = history.copies.iter().filter(|(_, copy)| copy.queue.starts_with(queue));
    for (&number, copy) in own {
        let Some((cause, when)) = copy.taken_by_the_broker() else { continue };
        let rules = promises.queue;
        let is_listed = match cause {
            GiveUpCause::DeliveryLimit => {
                let last = history.deliveries.iter().rfind(|delivery| delivery.copy == number);
                rules.allows_no_return || last.is_some_and(|it| could_not_be_copied(it, promises))
            }
            GiveUpCause::LengthLimit => rules.drops_head,
            GiveUpCause::Expired => {
                rules.refuses_what_expires
                    || (rules.is_temporary && went_with_a_channel(copy, when, history))
            }
            GiveUpCause::QueueDeleted => {
                rules.is_temporary && went_with_a_channel(copy, when, history)
            }
            _ => false,
        };
        if !is_listed {
            let id = copy.message.envelope().id();
            let breach = if copy.is_dropped { Breach::Lost } else { Breach::UndeservedDeadLetter };
            findings.add(
                breach,
                format_args!("{} gave up message {id} (copy {number}): {cause:?}", copy.queue),
            );
        }
    }
}

/// Whether the return that passed the limit is one that a fresh copy could not have replaced.
fn could_not_be_copied(delivery: &Delivery, promises: &Promises) -> bool {
    let copy_failed = delivery.could_not_publish
        || delivery
            .forwards
            .last()
            .is_some_and(|it| it.place == Place::Back && it.reply != Reply::Confirmed);
    delivery.lost_its_channel
        || delivery.is_stranded()
        || promises.order_by.is_some()
        || (delivery.drain < delivery.ended && copy_failed)
}

fn went_with_a_channel(copy: &StoredCopy, when: Moment, history: &History) -> bool {
    history.channel_faults.iter().any(|at| (copy.stored.at..=when.at).contains(at))
}
