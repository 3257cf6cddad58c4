//! What a timeline calls each message and each connection.

use std::collections::BTreeMap;

use tower_rabbitmq_layers::Message;
use uuid::Uuid;

use super::{event::Event, timeline::Timeline};
use crate::transport::memory::record::{BrokerEvent, Origin, delivery_number};

/// A message goes by its id. A UUID is long, and may differ between runs, so a message that has one
/// goes by a number, in the order of the first publishes.
#[derive(Default)]
pub(super) struct Names {
    numbers: BTreeMap<String, usize>,
    highest_number: usize,
    pub(super) publishes: BTreeMap<u64, Message>,
    pub(super) copies: BTreeMap<u64, Queued>,
    /// The copy and the connection of each.
    deliveries: BTreeMap<u64, (u64, u64)>,
    pub(super) clients: BTreeMap<u64, String>,
}

pub(super) struct Queued {
    pub(super) queue: String,
    pub(super) message: Message,
}

impl Names {
    pub(super) fn of(timeline: &Timeline) -> Self {
        let mut names = Self::default();
        for (_, event) in &timeline.events {
            if let Event::Broker(event) = event {
                names.read(event);
            }
        }
        names
    }

    fn read(&mut self, event: &BrokerEvent) {
        match *event {
            BrokerEvent::Connected { connection, ref client, .. } => {
                self.clients.insert(connection, client.clone());
            }
            BrokerEvent::Published { publish, ref message, .. } => {
                self.number(message);
                self.publishes.insert(publish, message.clone());
            }
            BrokerEvent::Stored { copy, ref queue, origin } => {
                let message = match origin {
                    Origin::Publish(publish) => self.publishes.get(&publish),
                    Origin::DeadLetter(earlier) => self.copies.get(&earlier).map(|it| &it.message),
                };
                if let Some(message) = message.cloned() {
                    self.copies.insert(copy, Queued { queue: queue.clone(), message });
                }
            }
            BrokerEvent::Delivered { delivery, copy, connection, .. } => {
                self.deliveries.insert(delivery, (copy, connection));
            }
            _ => {}
        }
    }

    fn number(&mut self, message: &Message) {
        let id = message.envelope().id();
        if self.numbers.contains_key(id) || Uuid::try_parse(id).is_err() {
            return;
        }
        // A message that came with no id gets one with its first copy.
        let original = delivery_number(message).and_then(|it| self.delivered(it));
        let original = original.map(|it| it.message.envelope()).filter(|it| !it.has_id());
        let inherited = original.and_then(|it| self.numbers.get(it.id())).copied();
        self.highest_number += usize::from(inherited.is_none());
        self.numbers.insert(id.to_owned(), inherited.unwrap_or(self.highest_number));
    }

    pub(super) fn message(&self, message: &Message) -> String {
        let id = message.envelope().id();
        match self.numbers.get(id) {
            Some(number) => format!("message {number}"),
            None => format!("message {id:?}"),
        }
    }

    pub(super) fn delivered(&self, delivery: u64) -> Option<&Queued> {
        self.copies.get(&self.deliveries.get(&delivery)?.0)
    }

    /// The process that got a delivery.
    pub(super) fn holder(&self, delivery: u64) -> Option<&str> {
        self.clients.get(&self.deliveries.get(&delivery)?.1).map(String::as_str)
    }
}
