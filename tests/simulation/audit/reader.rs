//! Sorts a timeline by the delivery that each event concerns.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tower_rabbitmq::{
    ConnectionRole, Message, PublishErrorKind,
    memory::{BrokerEvent, CloseCause, Origin, delivery_number},
};

use super::history::{Delivery, End, Forward, History, Moment, Place, Reply, StoredCopy, Work};
use crate::probe::{Ending, Event, Timeline};

pub(super) fn read(timeline: &Timeline) -> History {
    let mut reader = Reader::default();
    for (step, (at, event)) in timeline.0.iter().enumerate() {
        reader.read(event, Moment { step, at: *at });
    }
    for delivery in reader.history.deliveries.values_mut() {
        let from = if delivery.outcome.is_some() { delivery.answered } else { delivery.delivered };
        let overlaps = |gap: &Range<Moment>| gap.start < delivery.ended && from < gap.end;
        delivery.could_not_publish = reader.publishing_gaps.iter().any(overlaps);
    }
    reader.history
}

#[derive(Default)]
struct Reader {
    history: History,
    published: BTreeMap<u64, Message>,
    /// By publish, and by piece of work: its delivery, and its index there.
    forwards: BTreeMap<u64, (u64, usize)>,
    work: BTreeMap<usize, (u64, usize)>,
    /// The channel of each delivery that is held.
    held: BTreeMap<u64, u64>,
    of_this_process: Vec<u64>,
    drain: Option<(Moment, Duration)>,
    publishing_connection: Option<u64>,
    /// The times at which that connection was missing or blocked.
    publishing_gaps: Vec<Range<Moment>>,
}

impl Reader {
    fn read(&mut self, event: &Event, now: Moment) {
        match *event {
            Event::Broker(ref event) => self.read_broker(event, now),
            Event::Called { delivery } => self.delivery(delivery).calls.push(now),
            Event::Answered { delivery, ref outcome } => {
                let delivery = self.delivery(delivery);
                delivery.outcome = Some(outcome.clone());
                delivery.answered = now;
            }
            Event::WorkStarted { work, delivery, attempt, worker } => {
                let all = &mut self.delivery(delivery).work;
                let index = all.len();
                let ending = Ending::Interrupted;
                all.push(Work { worker, attempt, started: now, ending, ended: Moment::NEVER });
                self.work.insert(work, (delivery, index));
            }
            Event::WorkEnded { work, ref ending } => {
                let (delivery, index) = self.work[&work];
                let work = &mut self.delivery(delivery).work[index];
                work.ending = ending.clone();
                work.ended = now;
            }
            Event::DrainBegan { bound } => self.drain = Some((now, now.at + bound)),
            Event::ProcessEnded { .. } => {
                let (drain, bound) = self.drain.take().unwrap_or((Moment::NEVER, Duration::MAX));
                for number in std::mem::take(&mut self.of_this_process) {
                    let delivery = self.delivery(number);
                    delivery.drain = drain;
                    delivery.bound = bound;
                }
            }
            Event::CallDropped { .. } | Event::RunEnded { .. } | Event::Note(_) => {}
        }
    }

    fn read_broker(&mut self, event: &BrokerEvent, now: Moment) {
        match *event {
            BrokerEvent::Connected { connection, role: ConnectionRole::Publishing, .. } => {
                self.publishing_connection = Some(connection);
                self.end_publishing_gap(now);
            }
            BrokerEvent::Disconnected { connection, .. }
                if self.publishing_connection == Some(connection) =>
            {
                self.publishing_connection = None;
                self.begin_publishing_gap(now);
            }
            BrokerEvent::Blocked { .. } => self.begin_publishing_gap(now),
            BrokerEvent::Unblocked { .. } if self.publishing_connection.is_some() => {
                self.end_publishing_gap(now);
            }
            BrokerEvent::Published {
                publish, ref exchange, ref routing_key, ref message, ..
            } => {
                self.published.insert(publish, message.clone());
                self.add_forward(publish, exchange, routing_key, message, now);
            }
            BrokerEvent::Confirmed { publish, is_awaited, .. } => {
                self.reply(
                    publish,
                    if is_awaited { Reply::Confirmed } else { Reply::Missing },
                    now,
                );
            }
            BrokerEvent::Refused { publish, ref error, .. } => {
                self.reply(publish, Reply::Refused, now);
                if let Some(forward) = self.forward(publish) {
                    forward.is_unroutable = error.kind() == PublishErrorKind::Unroutable;
                }
            }
            BrokerEvent::Stored { copy, ref queue, origin, .. } => self.store(copy, queue, origin),
            BrokerEvent::Delivered { delivery, copy, channel, returns, .. } => {
                self.held.insert(delivery, channel);
                self.add_delivery(delivery, copy, returns, now);
            }
            BrokerEvent::Acked { delivery, .. } => {
                self.end(delivery, End::Acked, now);
                let copy = self.delivery(delivery).copy;
                self.copy(copy).is_acked = true;
            }
            BrokerEvent::Requeued { delivery, .. } => self.end(delivery, End::HandedBack, now),
            BrokerEvent::SubscriptionCancelled { channel, .. } => {
                for delivery in self.held_by(channel) {
                    self.delivery(delivery).lost_its_channel = true;
                }
            }
            BrokerEvent::ChannelClosed { channel, cause, .. } => {
                for delivery in self.held_by(channel) {
                    self.delivery(delivery).lost_its_channel |= cause == CloseCause::ConnectionCut;
                    self.end(delivery, End::HandedBack, now);
                }
            }
            BrokerEvent::GivenUp { copy, cause, .. } => self.copy(copy).given_up = Some(cause),
            BrokerEvent::Dropped { copy, .. } => self.copy(copy).is_dropped = true,
            _ => {}
        }
    }

    fn add_forward(
        &mut self,
        publish: u64,
        exchange: &str,
        key: &str,
        message: &Message,
        now: Moment,
    ) {
        let Some(number) = delivery_number(message) else { return };
        let delivery = self.delivery(number);
        let place = match exchange {
            "" => Place::of_queue(key, &delivery.queue),
            exchange => Place::Elsewhere(exchange.to_owned()),
        };
        let index = delivery.forwards.len();
        delivery.forwards.push(Forward {
            place,
            message: message.clone(),
            sent: now,
            is_stored: false,
            is_unroutable: false,
            reply: Reply::Missing,
            replied: Moment::NEVER,
        });
        self.forwards.insert(publish, (number, index));
    }

    fn reply(&mut self, publish: u64, reply: Reply, now: Moment) {
        if let Some(forward) = self.forward(publish) {
            forward.reply = reply;
            forward.replied = now;
        }
    }

    fn store(&mut self, copy: u64, queue: &str, origin: Origin) {
        let message = match origin {
            Origin::Publish(publish) => {
                if let Some(forward) = self.forward(publish) {
                    forward.is_stored = true;
                }
                self.published[&publish].clone()
            }
            Origin::DeadLetter(earlier) => self.copy(earlier).message.clone(),
            unknown => panic!("the audit does not know the origin {unknown:?}"),
        };
        let queue = queue.to_owned();
        let stored =
            StoredCopy { queue, message, is_acked: false, given_up: None, is_dropped: false };
        self.history.copies.insert(copy, stored);
    }

    fn add_delivery(&mut self, number: u64, copy: u64, returns: u32, now: Moment) {
        let stored = self.copy(copy);
        let delivery = Delivery {
            number,
            copy,
            queue: stored.queue.clone(),
            message: stored.message.clone(),
            returns,
            delivered: now,
            calls: Vec::new(),
            work: Vec::new(),
            outcome: None,
            answered: Moment::NEVER,
            forwards: Vec::new(),
            end: End::StillHeld,
            ended: Moment::NEVER,
            lost_its_channel: false,
            could_not_publish: false,
            drain: Moment::NEVER,
            bound: Duration::MAX,
        };
        self.history.deliveries.insert(number, delivery);
        self.of_this_process.push(number);
    }

    fn end(&mut self, number: u64, end: End, now: Moment) {
        self.held.remove(&number);
        let delivery = self.delivery(number);
        delivery.end = end;
        delivery.ended = now;
    }

    fn begin_publishing_gap(&mut self, now: Moment) {
        if self.publishing_gaps.last().is_none_or(|gap| gap.end != Moment::NEVER) {
            self.publishing_gaps.push(now..Moment::NEVER);
        }
    }

    fn end_publishing_gap(&mut self, now: Moment) {
        if let Some(gap) = self.publishing_gaps.last_mut() {
            gap.end = gap.end.min(now);
        }
    }

    fn held_by(&self, channel: u64) -> Vec<u64> {
        let held = self.held.iter().filter(|&(_, &holder)| holder == channel);
        held.map(|(&delivery, _)| delivery).collect()
    }

    fn delivery(&mut self, number: u64) -> &mut Delivery {
        self.history.deliveries.get_mut(&number).expect("it was delivered earlier")
    }

    fn copy(&mut self, number: u64) -> &mut StoredCopy {
        self.history.copies.get_mut(&number).expect("it was stored earlier")
    }

    fn forward(&mut self, publish: u64) -> Option<&mut Forward> {
        let &(delivery, index) = self.forwards.get(&publish)?;
        Some(&mut self.delivery(delivery).forwards[index])
    }
}
