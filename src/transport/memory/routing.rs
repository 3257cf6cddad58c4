//! Getting a message into a queue, and passing on those that a queue gives up.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{HeaderValue, Headers, format::now as wall_clock};

use super::{
    queue::{MemoryQueue, Stored},
    record::{BrokerEvent, GiveUpCause, Origin},
    state::VirtualHost,
};
use crate::wire::Content;

/// RabbitMQ's default.
const OFFER_AGAIN_AFTER: Duration = Duration::from_secs(180);

/// A dead letter of a queue that passes them on at least once.
pub(super) struct Undelivered {
    pub(super) due: Instant,
    copy: u64,
    from: String,
    content: Arc<Content>,
}

impl VirtualHost {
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

    pub(super) fn drop_stored(&mut self, stored: &Stored, cause: GiveUpCause) {
        let copy = stored.sequence;
        self.record.add(|| BrokerEvent::GivenUp { copy, cause });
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
            GiveUpCause::QueueDeleted | GiveUpCause::Purged => return None,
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

    /// Whether the queue took the message.
    pub(super) fn enqueue(
        &mut self,
        name: &str,
        content: &Arc<Content>,
        origin: Origin,
        now: Instant,
    ) -> bool {
        if self.check_node(name).is_err() {
            return false;
        }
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
