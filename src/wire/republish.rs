//! Makes the properties of a delivery safe to publish again.

use tower_rabbitmq_layers::{
    HeaderValue, Headers, Message, Properties,
    format::{PERSISTENT, limits::properties_size, names},
};

/// The copy with nothing added. It is no larger than what was first published, so it fits.
pub(crate) fn bare(message: &Message, frame_size: usize) -> Properties {
    let mut copy = republishable(message.properties());
    if properties_size(&copy).is_ok_and(|size| size > frame_size) {
        copy.headers
            .retain(|name, _| ![names::USER_ID, names::EXPIRATION, names::CC].contains(&name));
        copy.delivery_mode = message.properties().delivery_mode;
    }
    copy
}

/// Moves into headers what would make the broker refuse, expire or multiply a copy, and drops the
/// counts of its returns, which start over.
pub(crate) fn republishable(original: &Properties) -> Properties {
    let mut copy = original.clone();
    copy.delivery_mode = Some(PERSISTENT);
    let moved = [
        (names::USER_ID, copy.user_id.take().map(HeaderValue::from)),
        (names::EXPIRATION, copy.expiration.take().map(HeaderValue::from)),
        (names::CC, copy.headers.remove("CC")),
    ];
    for (name, value) in moved.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        copy.headers.insert(name, value);
    }
    copy.headers.retain(|name, _| {
        !(["BCC", names::DEATH, names::ACQUIRED_COUNT, names::DELIVERY_COUNT].contains(&name)
            || [names::RETURNS, names::RETURNED_TO].contains(&name)
            || name.starts_with("x-first-death-")
            || name.starts_with("x-last-death-"))
    });
    copy
}

/// Removes what we recorded of a message on another queue than `queue`. Another library's step carries all
/// headers on, and they would then pass for this delivery's route and waits.
pub(crate) fn forget_foreign_record(headers: &mut Headers, queue: &str) {
    let text = |name| headers.text(name);
    // A dead letter is meant to be read elsewhere, and so is what the broker has dead-lettered.
    let replayed_to = || text(names::FAILED_ON).filter(|_| text(names::ERROR).is_none());
    let Some(written_on) = text(names::WRITTEN_ON).or_else(replayed_to) else { return };
    let died_on = last_death(headers).and_then(|death| death.get("queue")?.as_str());
    let is_its_rung =
        queue.strip_prefix(written_on).is_some_and(|rest| rest.starts_with(".retry."));
    if written_on != queue && !is_its_rung && died_on != Some(written_on) {
        headers.retain(|name, _| {
            !names::OF_ONE_QUEUE.contains(&name) && !names::OF_WAITING.contains(&name)
        });
    }
}

pub(crate) fn last_death(headers: &Headers) -> Option<&Headers> {
    let HeaderValue::Array(deaths) = headers.get(names::DEATH)? else { return None };
    let HeaderValue::Table(death) = deaths.first()? else { return None };
    Some(death)
}

/// Puts back what a copy could carry only in a header of ours.
pub(crate) fn restore_held_back(properties: &mut Properties) {
    let headers = &mut properties.headers;
    if let Some(priority) = headers.remove(names::PRIORITY) {
        properties.priority =
            priority.as_i64().and_then(|it| it.try_into().ok()).or(properties.priority);
    }
    if let Some(deaths) = headers.remove(names::DEATHS)
        && !headers.contains_key(names::DEATH)
    {
        headers.insert(names::DEATH, deaths);
    }
}

/// A quorum queue lets a message of high priority overtake others, and on a rung keep them from expiring.
pub(crate) fn hold_priority_back(copy: &mut Properties) {
    const NORMAL_PRIORITY: u8 = 4;
    if let Some(priority) = copy.priority.filter(|&priority| priority > NORMAL_PRIORITY) {
        copy.headers.insert(names::PRIORITY, i32::from(priority));
        copy.priority = Some(NORMAL_PRIORITY);
    }
}
