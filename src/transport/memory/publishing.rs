//! A publish, from when it is sent until it is answered.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
};

use tokio::time::Instant;
use tower_rabbitmq_layers::PublishError;

use super::{
    Access, PublishFault,
    record::{BrokerEvent, Origin},
    state::VirtualHost,
};
use crate::{
    transport::{PublishRequest, too_large},
    wire::refusal,
};

/// A publish that the broker has not routed yet.
pub(super) struct Unconfirmed {
    /// Its number in the record.
    pub(super) number: u64,
    pub(super) connection: u64,
    pub(super) due: Instant,
    pub(super) request: PublishRequest,
}

/// A publish that is answered once each of its queues has taken or refused it.
pub(super) struct Routed {
    publish: Unconfirmed,
    remaining_queues: BTreeSet<String>,
    answer: Result<(), PublishError>,
}

impl VirtualHost {
    /// Routes the publishes that are due, and answers all that wait for no stalled queue.
    pub(super) fn answer_publishes(&mut self, now: Instant) {
        // These go first, since they are older than any that is still to be routed.
        for routed in mem::take(&mut self.stalled) {
            self.store_and_answer(routed, now);
        }
        while self.next_confirm().is_some_and(|due| due <= now)
            && let Some(publish) = self.unconfirmed.pop_front()
        {
            let routed = self.route_publish(publish);
            self.store_and_answer(routed, now);
        }
    }

    pub(super) fn next_confirm(&self) -> Option<Instant> {
        self.unconfirmed.front().filter(|_| self.faults.blocked.is_none()).map(|first| first.due)
    }

    /// Leaves the publishes of a closed connection unanswered. `arrived` says how many of them, the
    /// oldest, reach their queues all the same.
    pub(super) fn abandon_publishes(&mut self, connection: u64, arrived: fn(usize) -> usize) {
        for routed in self.stalled.extract_if(.., |it| it.publish.connection == connection) {
            self.record.add(|| BrokerEvent::Abandoned { publish: routed.publish.number });
        }
        let (lost, others): (VecDeque<_>, _) =
            self.unconfirmed.drain(..).partition(|it| it.connection == connection);
        self.unconfirmed = others;
        let arrived = arrived(lost.len());
        for (index, publish) in lost.into_iter().enumerate() {
            self.record.add(|| BrokerEvent::Abandoned { publish: publish.number });
            if index < arrived {
                let mut routed = self.route_publish(publish);
                self.store(&mut routed, Instant::now());
            }
        }
    }

    fn route_publish(&self, publish: Unconfirmed) -> Routed {
        let (remaining_queues, answer) = match self.queues_for(&publish.request) {
            Ok(queues) => (queues, Ok(())),
            Err(error) => (BTreeSet::new(), Err(error)),
        };
        Routed { publish, remaining_queues, answer }
    }

    fn queues_for(&self, request: &PublishRequest) -> Result<BTreeSet<String>, PublishError> {
        let content = &*request.content;
        self.check_access(Access::Write, &content.exchange).map_err(refusal::not_sent)?;
        let size = content.body.len();
        if let Some(limit) = self.faults.max_message_size.filter(|&limit| size > limit) {
            return Err(too_large(size, limit));
        }
        let mut queues = self.route(&content.exchange, content)?;
        queues.retain(|queue| self.faults.by_queue.get(queue) != Some(&PublishFault::Return));
        if queues.is_empty() && request.is_mandatory {
            Err(refusal::returned(content))
        } else {
            Ok(queues)
        }
    }

    fn store_and_answer(&mut self, mut routed: Routed, now: Instant) {
        self.store(&mut routed, now);
        if routed.remaining_queues.is_empty() {
            let Unconfirmed { number: publish, request, .. } = routed.publish;
            self.record.add(|| match &routed.answer {
                Ok(()) => {
                    BrokerEvent::Confirmed { publish, is_awaited: !request.reply.is_closed() }
                }
                Err(error) => BrokerEvent::Refused { publish, error: error.clone() },
            });
            request.answer(routed.answer);
        } else {
            self.stalled.push(routed);
        }
    }

    /// Offers the message to each of its remaining queues that is not stalled.
    fn store(&mut self, routed: &mut Routed, now: Instant) {
        let origin = Origin::Publish(routed.publish.number);
        routed.remaining_queues.retain(|queue| {
            if self.faults.stalled_queues.contains(queue) {
                return true;
            }
            if self.faults.by_queue.get(queue) == Some(&PublishFault::Nack)
                || !self.enqueue(queue, &routed.publish.request.content, origin, now)
            {
                routed.answer = Err(refusal::nacked());
            }
            false
        });
    }
}
