//! One queue's messages: their order, their expiry, and what a return does.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::format::names;

use super::{Overflow, Version, stream::Log};
use crate::{
    topology::{EXPIRES, Queue, RETRY_EXCHANGE, Role},
    wire::{BrokerVersion, Content},
};

/// A quorum queue's, for a message that has none.
const NORMAL_PRIORITY: u8 = 4;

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
    /// A stream keeps its messages here, and has none that are `ready`.
    pub(super) log: Option<Log>,
    /// The subscribed channels; the next to be served is first.
    pub(super) consumers: VecDeque<u64>,
    /// When it was last declared, or lost a consumer.
    pub(super) last_used: Instant,
    /// Whether any message has had a priority. Until then the first is always the next.
    has_priorities: bool,
    /// How many high-priority messages in a row have gone ahead of an older one.
    overtakings: u8,
}

impl MemoryQueue {
    pub(super) fn new(declared: Queue, connection: u64, first_sequence: u64) -> Self {
        Self {
            owner: declared.exclusive.then_some(connection),
            log: declared.is_stream().then(|| Log::new(&declared)),
            declared,
            length_policy: None,
            first_sequence,
            ready: VecDeque::new(),
            consumers: VecDeque::new(),
            last_used: Instant::now(),
            has_priorities: false,
            overtakings: 0,
        }
    }

    pub(super) fn take_next(&mut self, version: Version) -> Option<Stored> {
        let place = self.next_place(version);
        self.overtakings = if place > 0 { self.overtakings.saturating_add(1) } else { 0 };
        self.ready.remove(place)
    }

    fn next_place(&self, version: Version) -> usize {
        let is_quorum = self.declared.is_quorum();
        let has_a_return = || self.ready.front().is_some_and(|first| first.returns > 0);
        match (self.number("x-max-priority"), version) {
            _ if !self.has_priorities || (is_quorum && has_a_return()) => 0,
            (Some(most), _) if !is_quorum => {
                self.first_of_highest(|priority| u64::from(priority.unwrap_or(0)).min(most))
            }
            (_, Version::V4_3) if is_quorum => {
                self.first_of_highest(|priority| priority.unwrap_or(NORMAL_PRIORITY).min(31).into())
            }
            // Two of high priority go for each normal one.
            (_, Version::V4_2) if is_quorum && self.overtakings < 2 => {
                self.first_of_highest(|priority| (priority > Some(NORMAL_PRIORITY)).into())
            }
            _ => 0,
        }
    }

    fn first_of_highest(&self, level: impl Fn(Option<u8>) -> u64) -> usize {
        let levels = self.ready.iter().map(|stored| level(stored.content.properties.priority));
        levels.enumerate().min_by_key(|&(_, level)| Reverse(level)).map_or(0, |(place, _)| place)
    }

    /// When it is deleted for want of use.
    pub(super) fn expires_at(&self) -> Option<Instant> {
        let unused_for = self.number(EXPIRES).filter(|_| self.consumers.is_empty())?;
        self.last_used.checked_add(Duration::from_millis(unused_for))
    }

    pub(super) fn push(&mut self, sequence: u64, content: Arc<Content>, now: Instant) {
        if let Some(log) = &mut self.log {
            return log.append(sequence, content);
        }
        self.has_priorities |= content.properties.priority.is_some();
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
        if self.log.is_some() {
            return Ok(());
        }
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
    pub(super) fn next_expiry(&self, version: Version) -> Option<Instant> {
        let head = if self.expires_by_priority(version) { self.next_place(version) } else { 0 };
        self.ready.get(head)?.expires_at
    }

    pub(super) fn take_expired(&mut self, version: Version) -> Option<Stored> {
        if self.expires_by_priority(version) {
            self.take_next(version)
        } else {
            self.ready.pop_front()
        }
    }

    /// Whether the head is the message that would be delivered next, and not the oldest.
    fn expires_by_priority(&self, version: Version) -> bool {
        self.declared.is_quorum() && BrokerVersion::from(version).expires_by_priority()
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
        let leads_back = matches!(self.declared.role, Role::Rung | Role::SafeRung)
            || self.text("x-dead-letter-exchange") == Some(RETRY_EXCHANGE);
        self.number("x-message-ttl").is_some() && leads_back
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
            None => self.declared.has_an_overflow() && self.text("x-overflow") != Some("drop-head"),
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
