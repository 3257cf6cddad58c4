//! Declaring and removing exchanges, queues and bindings.

use tokio::time::Instant;
use tower_rabbitmq_layers::HeaderValue;

use super::{
    Version,
    arguments::{check_equivalent, check_valid},
    exchanges::KINDS,
    queue::MemoryQueue,
    record::{BrokerEvent, GiveUpCause},
    state::VirtualHost,
};
use crate::{
    topology::{Binding, Declaration, Removal},
    transport::ChannelEvent,
    wire::{Error, ErrorKind, Result},
};

impl VirtualHost {
    pub(super) fn declare(&mut self, step: &Declaration, connection: u64) -> Result<()> {
        match step {
            Declaration::Exchange(exchange) => {
                if !KINDS.contains(&exchange.kind.as_str()) {
                    return Err(Error::invalid(
                        "the memory broker has only direct, fanout, topic and headers exchanges",
                    ));
                }
                let existing =
                    self.exchanges.entry(exchange.name.clone()).or_insert_with(|| exchange.clone());
                let differs = |argument: &str, received: &str, current: &str| {
                    let text = format_args!(
                        "PRECONDITION_FAILED - inequivalent arg '{argument}' for exchange '{}': received '{received}' but current is '{current}'",
                        exchange.name.escape_debug(),
                    );
                    Err(Error::of_the_broker(ErrorKind::Conflict, text))
                };
                let [received, current] = [exchange, &*existing]
                    .map(|it| it.arguments.get("alternate-exchange").and_then(HeaderValue::as_str));
                if existing == exchange {
                    Ok(())
                } else if existing.kind != exchange.kind {
                    differs("type", &exchange.kind, &existing.kind)
                } else if received != current {
                    differs(
                        "alternate-exchange",
                        received.unwrap_or_default(),
                        current.unwrap_or_default(),
                    )
                } else {
                    Err(inequivalent(Declaration::Exchange(existing.clone())))
                }
            }
            Declaration::Queue(queue) => {
                self.check_metadata_of(&queue.name)?;
                let first_sequence = self.next_id();
                if let Some(existing) = self.queues.get_mut(&queue.name) {
                    existing.last_used = Instant::now();
                    return check_equivalent(&existing.declared, queue);
                }
                check_valid(queue)?;
                #[cfg(feature = "simulation")]
                self.record.note_queue(queue);
                let made = MemoryQueue::new(queue.clone(), connection, first_sequence);
                self.queues.insert(queue.name.clone(), made);
                Ok(())
            }
            Declaration::Binding(binding) => {
                if binding.is_to_exchange {
                    self.find_exchange(&binding.destination)?;
                } else {
                    self.find_queue(&binding.destination)?;
                }
                self.find_exchange(&binding.exchange)?;
                let by_key = self.bindings.entry(binding.exchange.clone()).or_default();
                let alike = by_key.entry(binding.key.clone()).or_default();
                if !alike.iter().any(|existing| existing.is_same_as(binding)) {
                    alike.push(binding.clone());
                }
                Ok(())
            }
        }
    }

    pub(super) fn queue(&mut self, name: &str) -> Result<&mut MemoryQueue> {
        self.check_node(name)?;
        self.queues.get_mut(name).ok_or_else(|| not_found("queue", name))
    }

    pub(super) fn find_queue(&self, name: &str) -> Result<&MemoryQueue> {
        self.check_metadata_of(name)?;
        self.queues.get(name).ok_or_else(|| not_found("queue", name))
    }

    /// On 3.13 a classic queue's entry goes away with its node.
    fn check_metadata_of(&self, queue: &str) -> Result<()> {
        if self.faults.version == Version::V3_13 { self.check_node(queue) } else { Ok(()) }
    }

    fn unbind(&mut self, test: impl Fn(&Binding) -> bool) {
        for by_key in self.bindings.values_mut() {
            by_key.retain(|_, alike| {
                alike.retain(|binding| !test(binding));
                !alike.is_empty()
            });
        }
    }

    pub(super) fn check_node(&self, queue: &str) -> Result<()> {
        if !self.faults.on_dead_nodes.contains(queue) {
            return Ok(());
        }
        let name = queue.escape_debug();
        let text =
            format_args!("NOT_FOUND - home node of durable queue '{name}' is down or inaccessible");
        Err(Error::of_the_broker(ErrorKind::NotFound, text))
    }

    pub(super) fn find_exchange(&self, name: &str) -> Result<()> {
        self.exchanges.get(name).map(drop).ok_or_else(|| not_found("exchange", name))
    }

    pub(super) fn delete_queue(&mut self, name: &str) {
        for stored in self.queues.remove(name).into_iter().flat_map(|queue| queue.ready) {
            self.drop_stored(&stored, GiveUpCause::QueueDeleted);
        }
        self.unbind(|binding| binding.leads_to_queue(name));
    }

    pub(super) fn delete_exchange(&mut self, name: &str) {
        self.exchanges.remove(name);
        self.unbind(|binding| binding.involves_exchange(name));
    }

    pub(super) fn cancel_consumers(&mut self, queue: &str) {
        for id in self.queues.get(queue).map(|queue| queue.consumers.clone()).unwrap_or_default() {
            self.record.add(|| BrokerEvent::SubscriptionCancelled { channel: id });
            let cause = Error::connection("the broker cancelled the subscription");
            self.unsubscribe(id, ChannelEvent::Lost(cause));
        }
    }

    /// Gives how many messages were waiting in what it removed.
    pub(super) fn remove(&mut self, removal: &Removal) -> Result<u32> {
        let mut messages = 0;
        match removal {
            Removal::Queue(name) => {
                messages = self.queues.get(name).map_or(0, |queue| queue.ready.len());
                self.cancel_consumers(name);
                self.delete_queue(name);
            }
            Removal::Messages(name) => {
                if self.queue(name)?.log.is_some() {
                    return Err(Error::invalid("NOT_IMPLEMENTED - a stream cannot be purged"));
                }
                let purged = std::mem::take(&mut self.queue(name)?.ready);
                purged.iter().for_each(|stored| self.drop_stored(stored, GiveUpCause::Purged));
                messages = purged.len();
            }
            Removal::Exchange(name) => self.delete_exchange(name),
            Removal::Binding(removed) => self.unbind(|binding| binding.is_same_as(removed)),
        }
        Ok(messages as u32)
    }
}

fn inequivalent(existing: Declaration) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format_args!("PRECONDITION_FAILED - inequivalent to the existing {existing}"),
    )
}

pub(super) fn not_found(what: &str, name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("NOT_FOUND - no {what} '{}'", name.escape_debug()))
}
