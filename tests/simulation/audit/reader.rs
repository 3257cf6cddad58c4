//! Sorts a timeline by the delivery that each event concerns.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tower_rabbitmq::{
    ConnectionRole, Message, Verdict,
    memory::{BrokerEvent, CloseCause, Origin, delivery_number},
};

use super::history::{Delivery, End, Forward, History, Moment, Place, Reply, StoredCopy, Work};
use crate::probe::{Ending, Event, Timeline};

pub(super) fn read(timeline: &Timeline) -> History {
    let mut reader = Reader::default();
    for (step, (at, event)) in timeline.0.iter().enumerate() {
        reader.read(event, Moment { step, at: *at });
    }
    for delivery in &mut reader.history.deliveries {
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
    /// By publish, and by piece of work: the index of its delivery, and its own index there.
    forwards: BTreeMap<u64, (usize, usize)>,
    work: BTreeMap<usize, (usize, usize)>,
    /// The channel of each delivery that is held.
    held: BTreeMap<u64, u64>,
    /// The index of the running process's first delivery.
    process_start: usize,
    drain: Option<(Moment, Duration)>,
    /// The drain of one consumer alone.
    stop: Option<(&'static str, Moment, Duration)>,
    publishing_connection: Option<u64>,
    /// The times at which that connection was missing or blocked.
    publishing_gaps: Vec<Range<Moment>>,
}

impl Reader {
    fn read(&mut self, event: &Event, now: Moment) {
        match *event {
            Event::Broker(ref event) => self.read_broker(event, now),
            Event::Called { delivery, attempt } => self.call(delivery, attempt, now),
            Event::Answered { delivery, ref outcome } => {
                let pause = self.history.pauses.last().filter(|(_, pause)| pause.contains(&now));
                let is_paused = pause
                    .map(|&(queue, _)| queue)
                    .is_some_and(|queue| self.delivery(delivery).queue == queue);
                let delivery = self.delivery(delivery);
                delivery.outcome = Some(outcome.clone());
                delivery.answered = now;
                delivery.was_turned_back = is_paused && outcome.verdict() == Verdict::Requeue;
            }
            Event::WorkStarted { work, delivery, attempt, worker } => {
                let all = &mut self.delivery(delivery).work;
                let index = all.len();
                let ending = Ending::Interrupted;
                all.push(Work { worker, attempt, started: now, ending, ended: Moment::NEVER });
                self.work.insert(work, (self.history.last_rounds[&delivery], index));
            }
            Event::WorkEnded { work, ref ending } => {
                let (delivery, index) = self.work[&work];
                let work = &mut self.history.deliveries[delivery].work[index];
                work.ending = ending.clone();
                work.ended = now;
            }
            Event::DrainBegan { bound } => self.drain = Some((now, now.at + bound)),
            Event::Paused { queue, is_paused: true } => {
                self.history.pauses.push((queue, now..Moment::NEVER))
            }
            Event::Paused { is_paused: false, .. } => self.end_pause(now),
            Event::StopBegan { queue, bound } => self.stop = Some((queue, now, now.at + bound)),
            Event::Stopped => self.end_stop(),
            Event::ProcessEnded { .. } => {
                self.end_pause(now);
                self.end_stop();
                if let Some((drain, bound)) = self.drain.take() {
                    self.note_drain(None, drain, bound);
                }
                self.process_start = self.history.deliveries.len();
            }
            Event::CallDropped { .. }
            | Event::HealthChecked { .. }
            | Event::RunEnded { .. }
            | Event::Note(_) => {}
        }
    }

    fn end_pause(&mut self, now: Moment) {
        if let Some((_, pause)) = self.history.pauses.last_mut() {
            pause.end = pause.end.min(now);
        }
    }

    fn end_stop(&mut self) {
        if let Some((queue, drain, bound)) = self.stop.take() {
            self.note_drain(Some(queue), drain, bound);
        }
    }

    fn note_drain(&mut self, queue: Option<&str>, drain: Moment, bound: Duration) {
        let of_this_process = self.history.deliveries[self.process_start..].iter_mut();
        for delivery in of_this_process.filter(|it| queue.is_none_or(|queue| it.queue == queue)) {
            delivery.drain = delivery.drain.min(drain);
            delivery.bound = delivery.bound.min(bound);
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
            BrokerEvent::Disconnected { .. } => self.history.channel_faults.push(now.at),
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
                    forward.refusal = Some(error.kind());
                }
            }
            BrokerEvent::Stored { copy, ref queue, origin, .. } => {
                self.store(copy, queue, origin, now)
            }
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
            BrokerEvent::SettlementDelayed { delivery, .. } => self.delivery(delivery).ended = now,
            BrokerEvent::TimedOut { delivery, .. } => {
                self.delivery(delivery).timed_out = true;
                self.end(delivery, End::HandedBack, now);
            }
            BrokerEvent::SubscriptionCancelled { channel, .. } => self.lose(channel, now),
            BrokerEvent::ChannelClosed { channel, cause, .. } => self.close(channel, cause, now),
            BrokerEvent::GivenUp { copy, cause, .. } => {
                self.copy(copy).given_up = Some((cause, now))
            }
            BrokerEvent::Dropped { copy, .. } => self.copy(copy).is_dropped = true,
            _ => {}
        }
    }

    fn lose(&mut self, channel: u64, now: Moment) {
        self.history.channel_faults.push(now.at);
        for delivery in self.held_by(channel) {
            self.delivery(delivery).lost_its_channel = true;
        }
    }

    fn close(&mut self, channel: u64, cause: CloseCause, now: Moment) {
        use CloseCause::{ConnectionCut, ConsumerTimeout, Killed};
        if matches!(cause, ConnectionCut | ConsumerTimeout | Killed) {
            self.lose(channel, now);
        }
        for (place, delivery) in self.held_by(channel).into_iter().enumerate() {
            self.delivery(delivery).timed_out = cause == ConsumerTimeout && place == 0;
            self.end(delivery, End::HandedBack, now);
        }
    }

    fn call(&mut self, number: u64, attempt: u32, now: Moment) {
        let last = self.delivery(number);
        if last.call.is_some() || !last.forwards.is_empty() {
            let message = last.forwards.last().map_or(&last.message, |forward| &forward.message);
            let refused_for =
                last.forwards.last().filter(|it| it.refusal.is_some()).map(|refused| {
                    let earlier = last.refused_for.as_ref().map(|span| span.start);
                    earlier.unwrap_or(refused.sent.at)..refused.replied.at
                });
            let next = Delivery {
                refused_for,
                lost_its_channel: last.lost_its_channel,
                // The broker may have taken it back a moment before the consumer heard of that.
                end: last.end,
                ended: last.ended,
                released: last.released,
                ..Delivery::new(number, last.copy, &last.queue, message, last.returns, now)
            };
            last.end = End::RanInPlace;
            last.ended = now;
            last.released = now;
            self.add_round(next);
        }
        self.delivery(number).call = Some((now, attempt));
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
            queue: key.to_owned(),
            place,
            message: message.clone(),
            sent: now,
            is_stored: false,
            refusal: None,
            reply: Reply::Missing,
            replied: Moment::NEVER,
        });
        self.forwards.insert(publish, (self.history.last_rounds[&number], index));
    }

    fn reply(&mut self, publish: u64, reply: Reply, now: Moment) {
        if let Some(forward) = self.forward(publish) {
            forward.reply = reply;
            forward.replied = now;
        }
    }

    fn store(&mut self, copy: u64, queue: &str, origin: Origin, now: Moment) {
        let (message, source) = match origin {
            Origin::Publish(publish) => {
                if let Some(forward) = self.forward(publish) {
                    forward.is_stored = true;
                }
                let source = self.forwards.get(&publish).map(|&(delivery, _)| delivery);
                (self.published[&publish].clone(), source)
            }
            Origin::DeadLetter(earlier) => {
                (self.copy(earlier).message.clone(), self.copy(earlier).source)
            }
            unknown => panic!("the audit does not know the origin {unknown:?}"),
        };
        let queue = queue.to_owned();
        let stored = StoredCopy {
            queue,
            message,
            source,
            stored: now,
            is_acked: false,
            given_up: None,
            is_dropped: false,
        };
        self.history.copies.insert(copy, stored);
    }

    fn add_delivery(&mut self, number: u64, copy: u64, returns: u32, now: Moment) {
        let stored = self.copy(copy);
        let delivery = Delivery::new(number, copy, &stored.queue, &stored.message, returns, now);
        self.add_round(delivery);
    }

    fn add_round(&mut self, delivery: Delivery) {
        self.history.last_rounds.insert(delivery.number, self.history.deliveries.len());
        self.history.deliveries.push(delivery);
    }

    fn end(&mut self, number: u64, end: End, now: Moment) {
        self.held.remove(&number);
        let delivery = self.delivery(number);
        delivery.end = end;
        delivery.ended = delivery.ended.min(now);
        delivery.released = now;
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
        &mut self.history.deliveries[self.history.last_rounds[&number]]
    }

    fn copy(&mut self, number: u64) -> &mut StoredCopy {
        self.history.copies.get_mut(&number).expect("it was stored earlier")
    }

    fn forward(&mut self, publish: u64) -> Option<&mut Forward> {
        let &(delivery, index) = self.forwards.get(&publish)?;
        Some(&mut self.history.deliveries[delivery].forwards[index])
    }
}
