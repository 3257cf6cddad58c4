use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::Delivery;
use crate::{
    HeaderValue, Properties,
    format::{self, names},
};

/// What a message says about itself: its id, type, attempt and first route.
///
/// Every value has a default, so a missing or garbled header never stops a delivery. For a
/// producer that keeps these values elsewhere, add an [`EnvelopeLayer`](crate::EnvelopeLayer).
#[derive(Clone)]
pub struct Envelope {
    pub(super) delivery: Arc<Delivery>,
    pub(super) replaced_properties: Option<Arc<Properties>>,
    pub(super) attempt: u32,
}

impl Envelope {
    pub(super) fn new(delivery: Arc<Delivery>) -> Self {
        let mut envelope = Self { delivery, replaced_properties: None, attempt: 1 };
        envelope.attempt = envelope.count(names::ATTEMPT, 1);
        envelope
    }

    /// The `x-acemq-id` header, else the `message_id` property, else a new UUID that retries keep.
    pub fn id(&self) -> &str {
        self.given_id().unwrap_or_else(|| {
            self.delivery.fallback_id.get_or_init(|| format::new_id().to_string())
        })
    }

    /// Whether the message came with its [id](Self::id). If not, a redelivery gets another.
    pub fn has_id(&self) -> bool {
        self.given_id().is_some()
    }

    fn given_id(&self) -> Option<&str> {
        let property = || self.properties().message_id.as_deref().filter(|id| !id.is_empty());
        self.text(names::ID).or_else(property)
    }

    /// The `x-acemq-type` header, else the first routing key, else `message`.
    pub fn message_type(&self) -> &str {
        let routing_key = || Some(self.routing_key()).filter(|key| !key.is_empty());
        self.text(names::TYPE).or_else(routing_key).unwrap_or("message")
    }

    /// The version of the body's schema, from 1.
    pub fn version(&self) -> u32 {
        self.count(names::VERSION, 1)
    }

    /// The id shared by all messages of one conversation. By default the message's own.
    pub fn correlation_id(&self) -> &str {
        self.text(names::CORRELATION).unwrap_or_else(|| self.id())
    }

    /// The id of the message whose handler published this one.
    pub fn causation_id(&self) -> Option<&str> {
        self.text(names::CAUSATION)
    }

    /// Which run of the handler this is, from 1. Redeliveries do not count.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// When the message was first published, or first asked if it does not say.
    pub fn first_seen(&self) -> SystemTime {
        let header = || self.properties().headers.integer(names::FIRST_SEEN);
        let millis = self.adopted(names::FIRST_SEEN).map_or_else(header, HeaderValue::as_i64);
        millis
            .filter(|&millis| millis > 0)
            .and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis.unsigned_abs())))
            .unwrap_or_else(|| *self.delivery.fallback_first_seen.get_or_init(format::now))
    }

    /// The time since [`first_seen`](Self::first_seen); zero if the publisher's clock is ahead.
    pub fn age(&self) -> Duration {
        format::now().duration_since(self.first_seen()).unwrap_or_default()
    }

    /// The publisher, as `service@host`.
    pub fn origin(&self) -> Option<&str> {
        self.text(names::ORIGIN)
    }

    /// Why the message was dead-lettered or parked, if it was.
    pub fn error(&self) -> Option<&str> {
        self.text(names::ERROR)
    }

    /// How often the message has been replayed from a dead-letter or parked queue.
    pub fn replay_count(&self) -> u32 {
        self.count(names::REPLAY_COUNT, 0)
    }

    /// The exchange that the message was first published to, also after a retry.
    pub fn exchange(&self) -> &str {
        let first = self.properties().headers.text(names::FIRST_EXCHANGE);
        first.unwrap_or(&self.delivery.exchange)
    }

    /// The routing key that the message was first published with, also after a retry.
    pub fn routing_key(&self) -> &str {
        let first = self.properties().headers.text(names::FIRST_ROUTING_KEY);
        first.unwrap_or(&self.delivery.routing_key)
    }

    pub(super) fn properties(&self) -> &Properties {
        self.replaced_properties.as_deref().unwrap_or(&self.delivery.properties)
    }

    pub(super) fn header(&self, name: &str) -> Option<&HeaderValue> {
        self.properties().headers.get(name)
    }

    /// What was adopted in a header's place, unless a layer has changed the header.
    fn adopted(&self, name: &str) -> Option<&HeaderValue> {
        let adopted = self.delivery.adopted.get()?.get(name);
        adopted.filter(|_| self.header(name) == self.delivery.properties.headers.get(name))
    }

    fn text(&self, name: &str) -> Option<&str> {
        let header = || self.properties().headers.text(name);
        self.adopted(name).map_or_else(header, HeaderValue::as_str).filter(|text| !text.is_empty())
    }

    pub(super) fn count(&self, name: &str, least: u32) -> u32 {
        let count = self.properties().headers.integer(name).unwrap_or(0);
        u32::try_from(count.max(least.into())).unwrap_or(u32::MAX)
    }
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Envelope")
            .field("id", &self.id())
            .field("message_type", &self.message_type())
            .field("attempt", &self.attempt)
            .field("routing_key", &self.routing_key())
            .finish_non_exhaustive()
    }
}
