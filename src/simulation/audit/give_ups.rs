//! The broker itself takes a message only in the ways that the guarantees list.

use super::{
    Breach, Findings, Promises,
    history::{Delivery, End, History, Moment, Place, Reply, StoredCopy},
    order::MOVED_BACK_AFTER_RETURNS,
};
use crate::transport::memory::{Overflow, record::GiveUpCause};

pub(super) fn check(queue: &str, history: &History, promises: &Promises, findings: &mut Findings) {
    let own = history.copies.iter().filter(|(_, copy)| copy.queue.starts_with(queue));
    for (&number, copy) in own {
        let Some((cause, when)) = copy.taken_by_the_broker() else { continue };
        let is_listed = match cause {
            GiveUpCause::DeliveryLimit => {
                let last = history.deliveries.iter().rfind(|delivery| delivery.copy == number);
                promises.allows_no_return
                    || last.is_some_and(|it| could_not_be_copied(it, promises))
            }
            GiveUpCause::LengthLimit => {
                copy.queue == queue
                    && promises
                        .length_limit
                        .is_some_and(|(_, overflow)| overflow == Overflow::DropHead)
            }
            GiveUpCause::Expired if copy.queue.contains(".retry.") => {
                let is_refused = |(most, overflow)| {
                    overflow == Overflow::RejectPublish && waiting_in(queue, when, history) >= most
                };
                (promises.is_classic && promises.length_limit.is_some_and(is_refused))
                    || (promises.is_temporary && is_gone(queue, when, history))
            }
            GiveUpCause::QueueDeleted => {
                promises.is_temporary && history.channel_faults.contains(&when.at)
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
        || (promises.order_by.is_some() && delivery.returns < MOVED_BACK_AFTER_RETURNS)
        || (delivery.drain < delivery.ended && copy_failed)
}

fn waiting_in(queue: &str, when: Moment, history: &History) -> u64 {
    let is_out = |number: u64| {
        history
            .deliveries
            .iter()
            .filter(|it| it.copy == number && it.delivered < when)
            .any(|it| it.end == End::Acked || when < it.released)
    };
    let is_waiting = |&(&number, copy): &(&u64, &StoredCopy)| {
        copy.queue == queue
            && copy.stored < when
            && copy.given_up.is_none_or(|(_, then)| when < then)
            && !is_out(number)
    };
    history.copies.iter().filter(is_waiting).count() as u64
}

/// Whether a fault has taken the queue's consumer, and the queue has not taken a message since.
fn is_gone(queue: &str, when: Moment, history: &History) -> bool {
    let Some(&fault) = history.channel_faults.iter().rfind(|&&at| at <= when.at) else {
        return false;
    };
    !history
        .copies
        .values()
        .any(|copy| copy.queue == queue && copy.stored.at > fault && copy.stored < when)
}
