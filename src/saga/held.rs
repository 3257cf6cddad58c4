//! The copy that a store keeps of a message that has come too early, and its way back.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_rabbitmq_layers::{
    Message, Outgoing,
    driver::as_arrived,
    format::{epoch_millis, names, now, partition},
};

use crate::{topology::Partitions, wire::republishable};

/// When it is given up on. A message may be held many times, and the first sets that. Any publisher can
/// set the header, so it is believed only up to `hold_for`.
pub(super) fn deadline(message: &Message, hold_for: Duration) -> SystemTime {
    let millis = message.properties().headers.integer(names::HELD_UNTIL);
    let earlier =
        millis.and_then(|it| UNIX_EPOCH.checked_add(Duration::from_millis(it.try_into().ok()?)));
    let latest = now() + hold_for;
    earlier.map_or(latest, |earlier| earlier.min(latest))
}

/// It has the body that arrived, so one that came encrypted stays so, and is not encrypted twice.
pub(super) fn copy(message: &Message, until: SystemTime) -> Outgoing {
    let (arrived, queue) = (as_arrived(message), message.source().queue());
    let mut properties = republishable(arrived.properties());
    let headers = &mut properties.headers;
    headers.retain(|name, _| !names::OF_WAITING.contains(&name));
    headers.insert(names::FIRST_EXCHANGE, arrived.envelope().exchange());
    headers.insert(names::FIRST_ROUTING_KEY, arrived.envelope().routing_key());
    headers.insert(names::WRITTEN_ON, queue);
    headers.insert(names::HELD_UNTIL, epoch_millis(until));
    back_to_the_source(
        Outgoing::raw("", queue, properties, arrived.body().clone()).plaintext(),
        message,
    )
}

/// `outgoing` is addressed to the queue of `cause`. A partition may be gone by the time that it is sent, so
/// there it goes through their exchange, under the key of its cause.
pub(super) fn back_to_the_source(mut outgoing: Outgoing, cause: &Message) -> Outgoing {
    let (name, queue) = (cause.source().scope(), cause.source().queue());
    if Partitions::may_include(name, queue) {
        outgoing.set_address(name, name);
        if let Some(hash) = cause.properties().headers.integer(partition::KEY_HASH) {
            partition::mark_with_hash(&mut outgoing.properties_mut().headers, hash);
        }
    }
    outgoing
}
