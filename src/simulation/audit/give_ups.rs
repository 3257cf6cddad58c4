//! The broker itself takes a message only in the ways that the guarantees list.

use super::{
    Breach, Findings, Promises,
    history::{Delivery, History, Place},
};
use crate::{
    topology::order_aids::note_queue,
    transport::memory::{Overflow, record::GiveUpCause},
};

pub(super) fn check(queue: &str, history: &History, promises: &Promises, findings: &mut Findings) {
    // Each note takes the place of the one before, and none is the application's message.
    let notes = note_queue(queue);
    let own = history
        .copies
        .iter()
        .filter(|(_, copy)| copy.queue.starts_with(queue) && copy.queue != notes.name());
    for (&number, copy) in own {
        let Some((cause, when)) = copy.taken_by_the_broker() else { continue };
        let is_listed = match cause {
            GiveUpCause::DeliveryLimit => {
                let last = history.deliveries.iter().rfind(|it| it.copy == number);
                last.is_some_and(|it| could_not_be_copied(it, promises))
            }
            GiveUpCause::LengthLimit => {
                copy.queue == queue
                    && promises
                        .length_limit
                        .is_some_and(|(_, overflow)| overflow == Overflow::DropHead)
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

/// Whether the return that passed the limit came before a copy could take the message's place.
fn could_not_be_copied(delivery: &Delivery, promises: &Promises) -> bool {
    let is_cut_off = delivery.lost_its_channel() || delivery.is_stranded();
    // Under a limit of 0 even a first delivery has no return left, and the queue dead-letters it.
    if promises.delivery_limit == Some(0) && is_cut_off {
        return true;
    }
    let has_tried = delivery.forwards.iter().any(|it| it.place == Place::Back);
    let had_no_time = is_cut_off && delivery.ended.at == delivery.delivered.at;
    let had_no_way = delivery.came_while_unable_to_publish || delivery.could_not_publish;
    has_tried || had_no_time || had_no_way || delivery.refused_for.is_some()
}
