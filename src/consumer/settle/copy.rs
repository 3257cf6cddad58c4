//! The properties of a forwarded copy: the delivery's own, made safe to publish again.

use tower_rabbitmq_layers::{
    Destination, Headers, Message, Outcome, Properties,
    driver::{Purpose, Republish},
    format::{
        epoch_millis,
        limits::{check_name, entry_size, properties_size},
        names, now,
    },
};

use crate::{
    topology::Partitions,
    wire::{BrokerVersion, hold_priority_back, republishable},
};

const LONGEST_REASON: usize = 4096;
/// Room for the delivery count that a queue adds.
const QUEUE_HEADROOM: usize = 64;
/// Room for the `x-death` headers that a rung adds.
const RUNG_HEADROOM: usize = 4096;

/// The copy with all that we record, or `None` if the message's own headers leave no room for that.
pub(super) fn annotated(
    message: &Message,
    republish: &Republish,
    outcome: &Outcome,
    frame_size: usize,
    version: impl FnOnce() -> BrokerVersion,
) -> Option<Properties> {
    let mut copy = republishable(message.properties());
    match republish.purpose {
        // It stands in for the message as that came, which no layer may have read yet.
        Purpose::Requeue => keep_deaths(&mut copy.headers, message),
        // It keeps the headers that it came with, since they may be why it could not be read.
        Purpose::Park if copy.headers.contains_key(names::FIRST_SEEN) => {}
        Purpose::Park => drop(copy.headers.insert(names::FAILED_AT, epoch_millis(now()))),
        _ => pin_envelope(&mut copy, message),
    }
    if matches!(republish.destination, Destination::Rung(_)) && version().expires_by_priority() {
        hold_priority_back(&mut copy);
    }
    pin_first_route(&mut copy.headers, message);
    if republish.purpose != Purpose::Requeue {
        copy.headers.retain(|name, _| {
            ![names::ERROR, names::FAILED_ON, names::FAILED_AFTER].contains(&name)
        });
    }
    if republish.destination.leads_back() {
        copy.headers.insert(names::WRITTEN_ON, message.source().queue());
    } else {
        copy.headers.remove(names::WRITTEN_ON);
    }
    if republish.purpose.sets_aside() {
        copy.headers.insert(names::FAILED_ON, message.source().queue());
        copy.headers.insert(names::FAILED_AFTER, i64::from(message.envelope().replay_count()));
        let (scope, queue) = (message.source().scope(), message.source().queue());
        if scope != queue && !Partitions::may_include(scope, queue) {
            copy.headers.insert(names::READER, scope);
        }
        copy.headers.insert(names::ERROR, "");
    }
    apply_edits(&mut copy.headers, republish);

    let headroom = if matches!(republish.destination, Destination::Rung(_)) {
        RUNG_HEADROOM
    } else {
        QUEUE_HEADROOM
    };
    let room = frame_size.checked_sub(headroom + properties_size(&copy).ok()?)?;
    if republish.purpose.sets_aside() {
        copy.headers.insert(names::ERROR, shortened(&outcome.reason(), room));
    }
    Some(copy)
}

/// Under its own name the header could make the broker see a cycle, and drop the message.
fn keep_deaths(headers: &mut Headers, message: &Message) {
    if let Some(deaths) = message.properties().headers.get(names::DEATH) {
        headers.insert(names::DEATHS, deaths.clone());
    }
}

fn shortened(reason: &str, room: usize) -> String {
    let most = room.min(LONGEST_REASON);
    if reason.len() <= most {
        return reason.to_owned();
    }
    let Some(most) = most.checked_sub('…'.len_utf8()) else { return String::new() };
    format!("{}…", &reason[..reason.floor_char_boundary(most)])
}

/// Writes down the defaults that would come out differently at the next hop, and what a layer has
/// adopted, which whoever reads a dead letter has no layer to find.
fn pin_envelope(copy: &mut Properties, message: &Message) {
    let envelope = message.envelope();
    for (name, text) in [(names::ID, envelope.id()), (names::TYPE, envelope.message_type())] {
        if copy.headers.text(name) != Some(text) {
            copy.headers.insert(name, text);
        }
    }
    let correlation = copy.headers.text(names::CORRELATION);
    if correlation.filter(|id| !id.is_empty()).unwrap_or(envelope.id()) != envelope.correlation_id()
    {
        copy.headers.insert(names::CORRELATION, envelope.correlation_id());
    }
    copy.headers.insert(names::FIRST_SEEN, epoch_millis(envelope.first_seen()));
    if copy.headers.get(names::ATTEMPT).is_none() {
        copy.headers.insert(names::ATTEMPT, 1);
    }
    if copy.message_id.is_none() && check_name(envelope.id()).is_ok() {
        copy.message_id = Some(envelope.id().to_owned());
    }
}

fn pin_first_route(headers: &mut Headers, message: &Message) {
    if headers.get(names::FIRST_ROUTING_KEY).is_none() {
        headers.insert(names::FIRST_EXCHANGE, message.envelope().exchange());
        headers.insert(names::FIRST_ROUTING_KEY, message.envelope().routing_key());
    }
}

fn apply_edits(headers: &mut Headers, republish: &Republish) {
    for (name, value) in &republish.header_edits {
        match value.as_ref().map(|value| entry_size(name, value).map(|_| value)) {
            Some(Ok(value)) => drop(headers.insert(name, value.clone())),
            Some(Err(why)) => tracing::warn!(why, "left out a header that a layer set"),
            None => drop(headers.remove(name)),
        }
    }
}
