use std::sync::Arc;

use bytes::Bytes;

use super::{Delivery, Envelope, Message, Source, Trail};
use crate::{HeaderValue, Properties, Shutdown, format::names};

/// Builds a [`Message`] without a broker. See [`Message::builder`].
#[derive(Default)]
#[must_use]
pub struct MessageBuilder {
    exchange: String,
    routing_key: String,
    redelivered: bool,
    properties: Properties,
    body: Bytes,
    source: Option<Source>,
}

impl MessageBuilder {
    /// Sets the body.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    /// Sets the exchange and routing key that the message arrives under.
    pub fn route(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.exchange = exchange.into();
        self.routing_key = routing_key.into();
        self
    }

    /// Sets the broker's `redelivered` flag.
    pub fn redelivered(mut self, redelivered: bool) -> Self {
        self.redelivered = redelivered;
        self
    }

    /// Replaces all properties, headers included.
    pub fn properties(mut self, properties: Properties) -> Self {
        self.properties = properties;
        self
    }

    /// Sets a header. Reserved names are allowed here.
    pub fn header(mut self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        self.properties.headers.insert(name, value);
        self
    }

    /// Sets the envelope's id.
    pub fn id(self, id: impl Into<String>) -> Self {
        self.header(names::ID, id.into())
    }

    /// Sets the envelope's type.
    pub fn message_type(self, message_type: impl Into<String>) -> Self {
        self.header(names::TYPE, message_type.into())
    }

    /// Sets the envelope's attempt.
    pub fn attempt(self, attempt: u32) -> Self {
        self.header(names::ATTEMPT, attempt)
    }

    /// Sets the consumer. By default it is a queue named `test`, with a prefetch of 100, that
    /// never shuts down.
    pub fn source(mut self, source: Source) -> Self {
        self.source = Some(source);
        self
    }

    /// Makes the message.
    pub fn build(self) -> Message {
        let delivery = Delivery {
            exchange: self.exchange,
            routing_key: self.routing_key,
            redelivered: self.redelivered,
            properties: self.properties,
            body: self.body,
            source: self.source.unwrap_or_else(|| Source::new("test", 100, &Shutdown::new())),
            adopted: Default::default(),
            fallback_id: Default::default(),
            fallback_first_seen: Default::default(),
            attempt: Default::default(),
            secrecy: Default::default(),
            hooks: Default::default(),
            settlement: Default::default(),
        };
        Message {
            envelope: Envelope::new(Arc::new(delivery)),
            replaced_body: None,
            extensions: None,
            delivery_count: None,
            is_stand_in: false,
            expires_at: None,
            trail: Trail::default(),
        }
    }
}

impl std::fmt::Debug for MessageBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MessageBuilder")
            .field("routing_key", &self.routing_key)
            .field("body_len", &self.body.len())
            .finish_non_exhaustive()
    }
}
