//! One queue's messages: their order, their expiry, and what a return does.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{HeaderValue, format::names};

use crate::{
    topology::{Queue, RETRY_EXCHANGE},
    wire::Content,
};

const DEFAULT_DELIVERY_LIMIT: u64 = 20;

pub(super) struct Stored {
    /// Rises over the whole broker.
    pub(super) sequence: u64,
    pub(super) content: Arc<Content>,
    pub(super) returns: u32,
    pub(super) expires_at: Option<Instant>,
}

pub(super) struct MemoryQueue {
    pub(super) declared: Queue,
    /// Lower sequences belong to a deleted queue of the same name.
    pub(super) first_sequence: u64,
    pub(super) ready: VecDeque<Stored>,
    /// The subscribed channels; the next to be served is first.
    pub(super) consumers: VecDeque<u64>,
}

impl MemoryQueue {
    pub(super) fn push(&mut self, sequence: u64, content: Arc<Content>, now: Instant) {
        let own_ttl = content.properties.expiration.as_ref().and_then(|millis| millis.parse().ok());
        let ttl = self.number("x-message-ttl").into_iter().chain(own_ttl).min();
        let expires_at = ttl.and_then(|millis| now.checked_add(Duration::from_millis(millis)));
        self.ready.push_back(Stored { sequence, content, returns: 0, expires_at });
    }

    /// Takes a message back, or gives it up if that was its last delivery.
    pub(super) fn take_back(&mut self, mut stored: Stored) -> Result<(), Stored> {
        stored.returns += 1;
        let place = if !self.declared.is_quorum() {
            self.ready.partition_point(|other| other.sequence < stored.sequence)
        } else if self.delivery_limit().is_some_and(|limit| u64::from(stored.returns) > limit) {
            return Err(stored);
        } else {
            self.ready.partition_point(|other| other.returns > 0)
        };
        self.ready.insert(place, stored);
        Ok(())
    }

    /// As on RabbitMQ, a message expires only at the head.
    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.ready.front()?.expires_at
    }

    pub(super) fn content_of(&self, stored: &Stored) -> Content {
        let mut content = Content::clone(&stored.content);
        content.properties.headers.remove("BCC");
        if self.declared.is_quorum() && stored.returns > 0 {
            content.properties.headers.insert(names::DELIVERY_COUNT, i64::from(stored.returns));
        }
        content
    }

    pub(super) fn is_rung(&self) -> bool {
        self.number("x-message-ttl").is_some()
            && self.text("x-dead-letter-exchange") == Some(RETRY_EXCHANGE)
    }

    pub(super) fn is_full(&self) -> bool {
        self.number("x-max-length").is_some_and(|most| self.ready.len() as u64 >= most)
    }

    pub(super) fn rejects_when_full(&self) -> bool {
        self.text("x-overflow").is_some_and(|overflow| overflow.starts_with("reject-publish"))
    }

    pub(super) fn has_single_active_consumer(&self) -> bool {
        self.declared.arguments.get("x-single-active-consumer") == Some(&HeaderValue::Bool(true))
    }

    pub(super) fn text(&self, argument: &str) -> Option<&str> {
        self.declared.arguments.get(argument)?.as_str()
    }

    fn number(&self, argument: &str) -> Option<u64> {
        self.declared.arguments.get(argument)?.as_i64()?.try_into().ok()
    }

    fn delivery_limit(&self) -> Option<u64> {
        match self.declared.arguments.get("x-delivery-limit") {
            Some(_) => self.number("x-delivery-limit"),
            None => Some(DEFAULT_DELIVERY_LIMIT),
        }
    }
}
