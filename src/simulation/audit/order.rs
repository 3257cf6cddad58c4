//! No message runs before the earlier ones of its key are done with.
//!
//! A fault may make finished messages run again, which is a matter of duplicates and not of order.

use std::collections::BTreeMap;

use tower_rabbitmq_layers::Verdict;

use super::{
    Breach, Findings, Promises,
    history::{Delivery, History, Moment, Place},
};

const DEFAULT_DELIVERY_LIMIT: u32 = 20;

pub(super) fn check(
    queue: &str,
    history: &History,
    deliveries: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    let Some(key_of) = promises.order_by else { return };
    // By key, the message so far that held its successors back the longest.
    let mut latest: BTreeMap<String, (Moment, &str)> = BTreeMap::new();
    for message in history.originals(queue) {
        let id = message.envelope().id();
        let own = || deliveries.iter().filter(|delivery| delivery.id() == id);
        let copies = history
            .copies
            .values()
            .filter(|copy| copy.queue == queue && copy.message.envelope().id() == id);
        let taken = copies.filter_map(|copy| copy.taken_by_the_broker()).map(|(_, when)| when);
        let done = own()
            .filter_map(|it| gives_way(it, promises))
            .chain(taken)
            .min()
            .unwrap_or(Moment::NEVER);

        let key = key_of(message);
        if let Some(&(earlier_done, earlier)) = latest.get(&key) {
            for delivery in own().filter(|it| it.runs().any(|run| run.started < earlier_done)) {
                findings.blame(
                    delivery,
                    Breach::Overtaken,
                    format_args!("overtook message {earlier}"),
                );
            }
        }
        let latest = latest.entry(key).or_insert((done, id));
        *latest = (done, id).max(*latest);
    }
}

/// When this delivery stopped holding back the later messages of its key, if it did.
fn gives_way(delivery: &Delivery, promises: &Promises) -> Option<Moment> {
    let is_final = match delivery.place_asked_for() {
        Some(place) => place != Place::Back,
        None => delivery.verdict() == Some(Verdict::Ack),
    };
    if is_final {
        return Some(delivery.answered);
    }
    let parked_unasked = delivery.forwards.iter().find(|it| it.place == Place::Parked);
    if let Some(forward) = parked_unasked.filter(|_| delivery.call.is_none()) {
        return Some(forward.sent);
    }
    // Only the delivery limit can force a copy to the back of the queue.
    let limit = promises.delivery_limit.unwrap_or(DEFAULT_DELIVERY_LIMIT);
    if delivery.returns + 1 >= limit && delivery.returns > 0 && delivery.call.is_none() {
        return Some(delivery.delivered);
    }
    let moved_back = delivery.stored_forwards().find(|forward| forward.place == Place::Back);
    moved_back.filter(|_| delivery.returns >= limit).map(|it| it.sent)
}
