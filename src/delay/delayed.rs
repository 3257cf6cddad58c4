//! A delayed message as a relay reads it, and the copies that it makes of one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use tower_rabbitmq_layers::{
    HeaderValue, Headers, Message, Properties,
    format::{delay, epoch_millis, limits::check_name, names},
};

use crate::wire::{Content, republishable};

/// The message's headers have room for this much, and for what a queue adds.
const LONGEST_ERROR: usize = 1024;

pub(super) struct Delayed {
    pub(super) due: SystemTime,
    pub(super) exchange: String,
    pub(super) routing_key: String,
    pub(super) is_mandatory: bool,
    /// How often it was due, and its target did not take it.
    pub(super) tries: usize,
    expiration: Option<String>,
    priority: Option<u8>,
    /// Those of a copy that goes on waiting.
    properties: Properties,
    body: Bytes,
}

impl Delayed {
    /// The error says which header cannot be read.
    pub(super) fn read(message: &Message) -> Result<Self, String> {
        let mut original = message.properties().clone();
        delay::hold_back(&mut original);
        let mut properties = republishable(&original);
        properties.delivery_mode = original.delivery_mode;
        forget_the_relays_queue(&mut properties.headers);

        let headers = &properties.headers;
        let name = "text of up to 255 bytes";
        let tries = headers.integer(delay::TRIES);
        Ok(Self {
            due: required(headers, delay::DUE, "milliseconds since 1970", as_time)?,
            exchange: required(headers, delay::EXCHANGE, name, as_name)?,
            routing_key: required(headers, delay::ROUTING_KEY, name, as_name)?,
            is_mandatory: optional(headers, delay::MANDATORY, "a boolean", as_bool)?
                .unwrap_or(true),
            tries: tries.and_then(|tries| tries.try_into().ok()).unwrap_or(0),
            expiration: optional(headers, delay::EXPIRATION, "milliseconds", as_expiration)?,
            priority: optional(headers, delay::PRIORITY, "from 0 to 255", as_priority)?,
            body: message.body().clone(),
            properties,
        })
    }

    /// Where it goes, as words for a sentence.
    pub(super) fn target(&self) -> String {
        match self.exchange.as_str() {
            "" => format!("the queue {:?}", self.routing_key),
            exchange => format!("the exchange {exchange:?}"),
        }
    }

    /// The copy that waits in `queue`.
    pub(super) fn waiting_in(&self, queue: &str) -> Content {
        Content::to_queue(queue, self.properties.clone(), self.body.clone())
    }

    /// Has later copies say that the target did not take it, and why.
    pub(super) fn count_try(&mut self, error: &str) {
        self.tries = self.tries.saturating_add(1);
        let headers = &mut self.properties.headers;
        headers.insert(delay::TRIES, i64::try_from(self.tries).unwrap_or(i64::MAX));
        headers.insert(delay::ERROR, &error[..error.floor_char_boundary(LONGEST_ERROR)]);
    }

    /// The message as its publisher meant it.
    pub(super) fn for_its_target(&self) -> Content {
        let mut properties = self.properties.clone();
        properties.expiration.clone_from(&self.expiration);
        properties.priority = self.priority;
        for (name, held_as) in [("CC", delay::CC), ("BCC", delay::BCC)] {
            let keys = properties.headers.remove(held_as);
            properties.headers.extend(keys.map(|keys| (name, keys)));
        }
        properties.headers.retain(|name, _| !name.starts_with(delay::PREFIX));
        delay::start_age_at(epoch_millis(self.due), &mut properties);
        Content {
            exchange: self.exchange.clone(),
            routing_key: self.routing_key.clone(),
            properties,
            body: self.body.clone(),
        }
    }
}

/// A copy that the consumer made, to hand the message back or to park it, gives the relay's queue as
/// its first route, and as its type if it had none. The target's routers would go by those.
fn forget_the_relays_queue(headers: &mut Headers) {
    let names_the_queue =
        |value: Option<&HeaderValue>| value.and_then(HeaderValue::as_str) == Some(delay::QUEUE);
    if names_the_queue(headers.get(names::FIRST_ROUTING_KEY)) {
        headers.remove(names::FIRST_EXCHANGE);
        headers.remove(names::FIRST_ROUTING_KEY);
    }
    headers.remove(names::WRITTEN_ON);
    if names_the_queue(headers.get(names::TYPE)) {
        headers.remove(names::TYPE);
    }
}

fn required<T>(
    headers: &Headers,
    name: &str,
    form: &str,
    read: fn(&HeaderValue) -> Option<T>,
) -> Result<T, String> {
    optional(headers, name, form, read)?.ok_or_else(|| format!("the header {name} is missing"))
}

fn optional<T>(
    headers: &Headers,
    name: &str,
    form: &str,
    read: fn(&HeaderValue) -> Option<T>,
) -> Result<Option<T>, String> {
    let read = |value| read(value).ok_or_else(|| format!("the header {name} must be {form}"));
    headers.get(name).map(read).transpose()
}

fn as_time(value: &HeaderValue) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(value.as_i64()?.try_into().ok()?))
}

fn as_name(value: &HeaderValue) -> Option<String> {
    value.as_str().filter(|name| check_name(name).is_ok()).map(str::to_owned)
}

fn as_bool(value: &HeaderValue) -> Option<bool> {
    match value {
        HeaderValue::Bool(flag) => Some(*flag),
        text => text.as_str()?.trim().parse().ok(),
    }
}

fn as_expiration(value: &HeaderValue) -> Option<String> {
    value.as_i64().filter(|millis| *millis >= 0).map(|millis| millis.to_string())
}

fn as_priority(value: &HeaderValue) -> Option<u8> {
    value.as_i64()?.try_into().ok()
}
