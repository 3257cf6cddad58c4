//! Declaring, and getting a message from an exchange into queues.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{
    HeaderValue, Headers, PublishError,
    format::{now as wall_clock, topic_matches},
};

use super::{
    arguments::{check_equivalent, check_valid},
    queue::{MemoryQueue, Stored},
    record::{BrokerEvent, GiveUpCause, Origin},
    state::State,
};
use crate::{
    topology::{Binding, Declaration},
    wire::{Content, Error, ErrorKind, Result, refusal},
};

/// RabbitMQ's default.
const OFFER_AGAIN_AFTER: Duration = Duration::from_secs(180);

/// A dead letter of a queue that passes them on at least once.
pub(super) struct Undelivered {
    pub(super) due: Instant,
    copy: u64,
    from: String,
    content: Arc<Content>,
}

impl State {
    pub(super) fn declare(&mut self, step: &Declaration, connection: u64) -> Result<()> {
        match step {
            Declaration::Exchange(exchange) => {
                if !["direct", "fanout", "topic"].contains(&exchange.kind.as_str()) {
                    return Err(Error::invalid(
                        "the memory broker has only direct, fanout and topic exchanges",
                    ));
                }
                let existing =
                    self.exchanges.entry(exchange.name.clone()).or_insert_with(|| exchange.clone());
                if existing == exchange {
                    Ok(())
                } else {
                    Err(inequivalent(Declaration::Exchange(existing.clone())))
                }
            }
            Declaration::Queue(queue) => {
                let first_sequence = self.next_id();
                if let Some(existing) = self.queues.get(&queue.name) {
                    return check_equivalent(&existing.declared, queue);
                }
                check_valid(queue)?;
                let made = MemoryQueue {
                    declared: queue.clone(),
                    length_policy: None,
                    owner: queue.exclusive.then_some(connection),
                    first_sequence,
                    ready: Default::default(),
                    consumers: Default::default(),
                };
                self.queues.insert(queue.name.clone(), made);
                Ok(())
            }
            Declaration::Binding(binding) => {
                self.queue(&binding.queue)?;
                self.find_exchange(&binding.exchange)?;
                if !self.bindings.contains(binding) {
                    self.bindings.push(binding.clone());
                }
                Ok(())
            }
        }
    }

    pub(super) fn queue(&mut self, name: &str) -> Result<&mut MemoryQueue> {
        self.queues.get_mut(name).ok_or_else(|| not_found("queue", name))
    }

    pub(super) fn find_exchange(&self, name: &str) -> Result<()> {
        self.exchanges.get(name).map(drop).ok_or_else(|| not_found("exchange", name))
    }

    pub(super) fn delete_queue(&mut self, name: &str) {
        for stored in self.queues.remove(name).into_iter().flat_map(|queue| queue.ready) {
            self.drop_with_its_queue(&stored);
        }
        self.bindings.retain(|binding| binding.queue != name);
    }

    /// Passes on a message that `queue` has given up, or drops it if there is nowhere to go.
    pub(super) fn dead_letter(
        &mut self,
        queue: &str,
        stored: Stored,
        cause: GiveUpCause,
        now: Instant,
    ) {
        let copy = stored.sequence;
        self.record.add(|| BrokerEvent::GivenUp { copy, cause });
        match self.as_dead_letter(queue, stored, cause) {
            Some(content) => {
                self.offer(Undelivered { due: now, copy, from: queue.to_owned(), content }, now);
            }
            None => self.record.add(|| BrokerEvent::Dropped { copy }),
        }
    }

    pub(super) fn offer_dead_letters_again(&mut self, now: Instant) {
        while self.undelivered.front().is_some_and(|it| it.due <= now)
            && let Some(dead_letter) = self.undelivered.pop_front()
        {
            self.offer(dead_letter, now);
        }
    }

    fn offer(&mut self, dead_letter: Undelivered, now: Instant) {
        let Undelivered { copy, ref from, ref content, .. } = dead_letter;
        let mut is_taken = false;
        for target in self.route(&content.exchange, content).unwrap_or_default() {
            // A cycle that no consumer takes part in would never end; RabbitMQ drops it too.
            if target != *from {
                is_taken |= self.enqueue(&target, content, Origin::DeadLetter(copy), now);
            }
        }
        if is_taken {
            return;
        }
        if self.queues.get(from).is_some_and(MemoryQueue::dead_letters_at_least_once) {
            self.undelivered.push_back(Undelivered { due: now + OFFER_AGAIN_AFTER, ..dead_letter });
        } else {
            self.record.add(|| BrokerEvent::Dropped { copy });
        }
    }

    pub(super) fn drop_with_its_queue(&mut self, stored: &Stored) {
        let copy = stored.sequence;
        self.record.add(|| BrokerEvent::GivenUp { copy, cause: GiveUpCause::QueueDeleted });
        self.record.add(|| BrokerEvent::Dropped { copy });
    }

    /// The message as `queue` passes it on, if it does.
    fn as_dead_letter(
        &self,
        queue: &str,
        stored: Stored,
        cause: GiveUpCause,
    ) -> Option<Arc<Content>> {
        let from = self.queues.get(queue)?;
        let exchange = from.text("x-dead-letter-exchange")?;
        let reason = match cause {
            GiveUpCause::Expired => "expired",
            GiveUpCause::DeliveryLimit => "delivery_limit",
            GiveUpCause::LengthLimit => "maxlen",
            GiveUpCause::Rejected => "rejected",
            GiveUpCause::QueueDeleted => return None,
        };
        let mut content = Arc::unwrap_or_clone(stored.content);
        record_death(&mut content, queue, reason);
        content.exchange = exchange.to_owned();
        content.properties.expiration = None;
        if let Some(key) = from.text("x-dead-letter-routing-key") {
            content.routing_key = key.to_owned();
            content.properties.headers.remove("CC");
        }
        Some(Arc::new(content))
    }

    pub(super) fn route(
        &self,
        exchange: &str,
        content: &Content,
    ) -> Result<BTreeSet<String>, PublishError> {
        let copies = ["CC", "BCC"].into_iter().filter_map(|name| {
            match content.properties.headers.get(name) {
                Some(HeaderValue::Array(keys)) => Some(keys.iter().filter_map(HeaderValue::as_str)),
                _ => None,
            }
        });
        let keys: Vec<_> = copies.flatten().chain([content.routing_key.as_str()]).collect();
        if exchange.is_empty() {
            return Ok(keys
                .into_iter()
                .filter(|key| self.queues.contains_key(*key))
                .map(str::to_owned)
                .collect());
        }
        let declared = self
            .exchanges
            .get(exchange)
            .ok_or_else(|| refusal::before_sending(&not_found("exchange", exchange)))?;
        let matches = |binding: &&Binding| match declared.kind.as_str() {
            "fanout" => true,
            "topic" => keys.iter().any(|key| topic_matches(&binding.key, key)),
            _ => keys.contains(&binding.key.as_str()),
        };
        let bindings = self.bindings.iter().filter(|binding| binding.exchange == exchange);
        let targets: BTreeSet<_> =
            bindings.filter(matches).map(|binding| binding.queue.clone()).collect();
        match declared.arguments.get("alternate-exchange").and_then(HeaderValue::as_str) {
            Some(alternate) if targets.is_empty() && !self.has_alternate(alternate) => {
                self.route(alternate, content)
            }
            _ => Ok(targets),
        }
    }

    /// Only the last link of a chain of alternates is followed, which rules out loops.
    fn has_alternate(&self, exchange: &str) -> bool {
        self.exchanges
            .get(exchange)
            .is_some_and(|it| it.arguments.get("alternate-exchange").is_some())
    }

    /// Whether the queue took the message.
    pub(super) fn enqueue(
        &mut self,
        name: &str,
        content: &Arc<Content>,
        origin: Origin,
        now: Instant,
    ) -> bool {
        let sequence = self.next_id();
        let Some(queue) = self.queues.get_mut(name) else { return false };
        let rejects = queue.rejects_when_full();
        // A quorum queue's limit is enforced by the publisher's channel, and a dead letter has none.
        let is_exempt = queue.declared.is_quorum() && matches!(origin, Origin::DeadLetter(_));
        if rejects && !is_exempt && queue.is_over_its_length(Some(content)) {
            return false;
        }
        queue.push(sequence, content.clone(), now);
        self.record.add(|| BrokerEvent::Stored { copy: sequence, queue: name.to_owned(), origin });
        while let Some(queue) = self.queues.get_mut(name)
            && !rejects
            && queue.is_over_its_length(None)
            && let Some(oldest) = queue.ready.pop_front()
        {
            self.dead_letter(name, oldest, GiveUpCause::LengthLimit, now);
        }
        true
    }
}

fn record_death(content: &mut Content, queue: &str, reason: &str) {
    let seconds = wall_clock().duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs();
    let death = Headers::from_iter([
        ("count", HeaderValue::I64(1)),
        ("exchange", content.exchange.as_str().into()),
        ("queue", queue.into()),
        ("reason", reason.into()),
        ("routing-keys", vec![content.routing_key.as_str().into()].into()),
        ("time", HeaderValue::Timestamp(seconds)),
    ]);
    let mut deaths = vec![death.into()];
    if let Some(HeaderValue::Array(earlier)) = content.properties.headers.remove("x-death") {
        deaths.extend(earlier);
    }
    content.properties.headers.insert("x-death", deaths);
}

fn inequivalent(existing: Declaration) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format_args!("PRECONDITION_FAILED - inequivalent to the existing {existing}"),
    )
}

fn not_found(what: &str, name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("NOT_FOUND - no {what} '{}'", name.escape_debug()))
}
