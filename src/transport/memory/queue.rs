//! One queue's messages: their order, their expiry, and what a return does.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::format::names;

use super::{Overflow, Version};
use crate::{
    topology::{Queue, RETRY_EXCHANGE},
    wire::Content,
};

pub(super) struct Stored {
    /// Rises over the whole broker.
    pub(super) sequence: u64,
    pub(super) content: Arc<Content>,
    pub(super) returns: u32,
    /// The returns that count towards the delivery limit.
    pub(super) failures: u32,
    pub(super) expires_at: Option<Instant>,
}

/// How a delivery came back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Return {
    Nacked,
    TimedOut,
    WithItsChannel,
}

pub(super) struct MemoryQueue {
    pub(super) declared: Queue,
    /// A policy's limit, which takes the place of the declared one.
    pub(super) length_policy: Option<(u64, Overflow)>,
    /// The connection of an exclusive queue.
    pub(super) owner: Option<u64>,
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
        self.ready.push_back(Stored { sequence, content, returns: 0, failures: 0, expires_at });
    }

    /// Takes a message back, or gives it up if that was its last delivery.
    pub(super) fn take_back(
        &mut self,
        mut stored: Stored,
        how: Return,
        version: Version,
    ) -> Result<(), Stored> {
        stored.returns += 1;
        stored.failures += u32::from(version != Version::V4_3 || how == Return::WithItsChannel);
        let place = match self.declared.delivery_limit(version.into()) {
            _ if !self.declared.is_quorum() => {
                self.ready.partition_point(|other| other.sequence < stored.sequence)
            }
            Some(limit) if u64::from(stored.failures) > limit => return Err(stored),
            None if how == Return::Nacked && version != Version::V4_3 => self.ready.len(),
            _ => self.ready.iter().take_while(|other| other.returns > 0).count(),
        };
        self.ready.insert(place, stored);
        Ok(())
    }

    /// As on RabbitMQ, a message expires only at the head.
    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.ready.front()?.expires_at
    }

    pub(super) fn content_of(&self, stored: &Stored, version: Version) -> Content {
        let mut content = Content::clone(&stored.content);
        let headers = &mut content.properties.headers;
        headers.remove("BCC");
        if self.declared.is_quorum() && stored.failures > 0 {
            headers.insert(names::DELIVERY_COUNT, i64::from(stored.failures));
        }
        if self.declared.is_quorum() && stored.returns > 0 && version == Version::V4_3 {
            headers.insert(names::ACQUIRED_COUNT, i64::from(stored.returns));
        }
        content
    }

    pub(super) fn is_rung(&self) -> bool {
        self.number("x-message-ttl").is_some()
            && self.text("x-dead-letter-exchange") == Some(RETRY_EXCHANGE)
    }

    /// Whether it would be over a length limit with one message more, if one is given.
    pub(super) fn is_over_its_length(&self, more: Option<&Content>) -> bool {
        let count = self.ready.len() + usize::from(more.is_some());
        let bytes = || {
            let contents = self.ready.iter().map(|stored| &*stored.content).chain(more);
            contents.map(|content| content.body.len()).sum::<usize>()
        };
        let most = self.length_policy.map(|(most, _)| most).or(self.number("x-max-length"));
        most.is_some_and(|most| count as u64 > most)
            || self.number("x-max-length-bytes").is_some_and(|most| bytes() as u64 > most)
    }

    pub(super) fn rejects_when_full(&self) -> bool {
        match self.length_policy {
            Some((_, overflow)) => overflow == Overflow::RejectPublish,
            None => self.text("x-overflow").is_some_and(|it| it.starts_with("reject-publish")),
        }
    }

    /// Whether it keeps a dead letter until a target has taken it.
    pub(super) fn dead_letters_at_least_once(&self) -> bool {
        self.text("x-dead-letter-strategy") == Some("at-least-once") && self.rejects_when_full()
    }

    pub(super) fn has_single_active_consumer(&self) -> bool {
        self.declared.has_single_active_consumer()
    }

    pub(super) fn text(&self, argument: &str) -> Option<&str> {
        self.declared.text(argument)
    }

    fn number(&self, argument: &str) -> Option<u64> {
        self.declared.number(argument)?.try_into().ok()
    }
}
