//! Sorts a timeline by the delivery that each event concerns.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tower_rabbitmq_layers::{Message, Verdict};

use super::history::{
    Delivery, End, Forward, History, Moment, Place, Publish, Reply, StoredCopy, Work,
};
use crate::{
    simulation::{
        event::{Ending, Event},
        timeline::Timeline,
    },
    transport::{
        ConnectionRole,
        memory::record::{BrokerEvent, CloseCause, Origin, delivery_number},
    },
};

pub(super) fn read(timeline: &Timeline) -> History {
    let mut reader = Reader::default();
    for (step, (at, event)) in timeline.events.iter().enumerate() {
        reader.read(event, Moment { step, at: *at });
    }
    for delivery in &mut reader.history.deliveries {
        let from = if delivery.outcome.is_some() { delivery.answered } else { delivery.delivered };
        let process = reader.processes.get(&delivery.process);
        let gaps = process.map_or(&[][..], |it| &it.publishing_gaps);
        delivery.could_not_publish =
            gaps.iter().any(|gap| gap.start < delivery.ended && from < gap.end);
        // The broker blocks a connection only at its next publish, which may be for the delivery before.
        delivery.came_while_unable_to_publish = gaps
            .iter()
            .any(|gap| gap.start.at <= delivery.delivered.at && delivery.delivered < gap.end);
    }
    reader.history
}

#[derive(Default)]
struct Reader {
    history: History,
    /// By publish, and by piece of work: the index of its delivery, and its own index there.
    forwards: BTreeMap<u64, (usize, usize)>,
    work: BTreeMap<usize, (usize, usize)>,
    /// The channel of each delivery that is held.
    held: BTreeMap<u64, u64>,
    /// By name.
    processes: BTreeMap<String, ProcessState>,
    /// The name of each connection's process.
    owners: BTreeMap<u64, String>,
    /// The drain of one queue's consumer alone.
    stop: Option<(String, Moment, Duration)>,
}

#[derive(Default)]
struct ProcessState {
    has_ended: bool,
    drain: Option<(Moment, Duration)>,
    publishing_connection: Option<u64>,
    /// The times at which that connection was missing or blocked.
    publishing_gaps: Vec<Range<Moment>>,
}

impl ProcessState {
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
}

impl Reader {
    fn read(&mut self, event: &Event, now: Moment) {
        match *event {
            Event::Broker(ref event) => self.read_broker(event, now),
            Event::Called { delivery, attempt } => self.call(delivery, attempt, now),
            Event::Answered { delivery, ref outcome } => {
                let queue = self.delivery(delivery).queue.clone();
                let pause = self.history.pauses.last();
                let is_paused =
                    pause.is_some_and(|(of, pause)| *of == queue && pause.contains(&now));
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
            Event::DrainBegan { ref process, bound } => {
                self.process(process).drain = Some((now, now.at + bound))
            }
            Event::Paused { ref queue, is_paused: true } => {
                self.history.pauses.push((queue.clone(), now..Moment::NEVER))
            }
            Event::Paused { is_paused: false, .. } => self.end_pause(now),
            Event::StopBegan { ref queue, bound } => {
                self.stop = Some((queue.clone(), now, now.at + bound))
            }
            Event::Stopped => self.end_stop(),
            Event::ProcessEnded { ref process, .. } => self.end_process(process, now),
            _ => {}
        }
    }

    fn end_process(&mut self, name: &str, now: Moment) {
        self.end_pause(now);
        self.end_stop();
        self.process(name).has_ended = true;
        let Some((drain, bound)) = self.process(name).drain else { return };
        for delivery in self.history.deliveries.iter_mut().filter(|it| it.process == name) {
            delivery.note_drain(drain, bound);
        }
    }

    fn end_pause(&mut self, now: Moment) {
        if let Some((_, pause)) = self.history.pauses.last_mut() {
            pause.end = pause.end.min(now);
        }
    }

    fn end_stop(&mut self) {
        let Some((queue, drain, bound)) = self.stop.take() else { return };
        let is_running =
            |process: &str| self.processes.get(process).is_some_and(|it| !it.has_ended);
        for delivery in self.history.deliveries.iter_mut().filter(|it| it.queue == queue) {
            if is_running(&delivery.process) {
                delivery.note_drain(drain, bound);
            }
        }
    }

    fn read_broker(&mut self, event: &BrokerEvent, now: Moment) {
        match *event {
            BrokerEvent::Connected { connection, role, ref client } => {
                self.owners.insert(connection, client.clone());
                let process = self.process(client);
                if role == ConnectionRole::Publishing {
                    process.publishing_connection = Some(connection);
                    process.end_publishing_gap(now);
                }
            }
            BrokerEvent::Disconnected { connection } => {
                let process = self.owner_of(connection);
                if process.publishing_connection.take_if(|it| *it == connection).is_some() {
                    process.begin_publishing_gap(now);
                } else {
                    self.history.channel_faults.push(now.at);
                }
            }
            BrokerEvent::Blocked { connection } => {
                self.owner_of(connection).begin_publishing_gap(now)
            }
            BrokerEvent::Unblocked {} => {
                let all = self.processes.values_mut();
                let connected = all.filter(|it| it.publishing_connection.is_some());
                connected.for_each(|process| process.end_publishing_gap(now));
            }
            BrokerEvent::Published {
                publish,
                ref exchange,
                ref routing_key,
                is_mandatory,
                ref message,
                ..
            } => {
                let sent = Publish {
                    exchange: exchange.clone(),
                    routing_key: routing_key.clone(),
                    message: message.clone(),
                    is_mandatory,
                    sent: now,
                    is_stored: false,
                    reply: Reply::Missing,
                    replied: Moment::NEVER,
                };
                self.history.publishes.insert(publish, sent);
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
            BrokerEvent::Stored { copy, ref queue, origin, .. } => self.store(copy, queue, origin),
            BrokerEvent::Delivered { delivery, copy, connection, channel, returns } => {
                self.held.insert(delivery, channel);
                self.add_delivery(delivery, copy, connection, returns, now);
            }
            BrokerEvent::Acked { delivery, .. } => {
                self.end(delivery, End::Acked, now);
                let copy = self.delivery(delivery).copy;
                self.copy(copy).is_acked = true;
            }
            BrokerEvent::Requeued { delivery, .. } => self.end(delivery, End::HandedBack, now),
            BrokerEvent::Rejected { delivery } => self.end(delivery, End::Rejected, now),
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
            let delivery = self.delivery(delivery);
            delivery.lost = delivery.lost.min(now);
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
            let message = last.deciding_forward().map_or(&last.message, |forward| &forward.message);
            let refused_for =
                last.deciding_forward().filter(|it| it.refusal.is_some()).map(|refused| {
                    let earlier = last.refused_for.as_ref().map(|span| span.start);
                    earlier.unwrap_or(refused.sent.at)..refused.replied.at
                });
            let next = Delivery {
                refused_for,
                lost: last.lost,
                // The broker may have taken it back a moment before the consumer heard of that.
                end: last.end,
                ended: last.ended,
                released: last.released,
                ..Delivery::new(
                    number,
                    last.copy,
                    &last.queue,
                    &last.process,
                    message,
                    last.returns,
                    now,
                )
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
        let is_known = |number: &u64| self.history.last_rounds.contains_key(number);
        let Some(number) = delivery_number(message).filter(is_known) else { return };
        let delivery = self.delivery(number);
        let (queue, place) = match exchange {
            "" => (key, Place::of_queue(key, &delivery.queue)),
            inlet
                if Place::of_queue(inlet, &delivery.queue) == Place::Back
                    && inlet != delivery.queue =>
            {
                (inlet, Place::Back)
            }
            exchange => (key, Place::Elsewhere(exchange.to_owned())),
        };
        let index = delivery.forwards.len();
        delivery.forwards.push(Forward {
            queue: queue.to_owned(),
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
        self.publish(publish).reply = reply;
        self.publish(publish).replied = now;
        if let Some(forward) = self.forward(publish) {
            forward.reply = reply;
            forward.replied = now;
        }
    }

    fn store(&mut self, copy: u64, queue: &str, origin: Origin) {
        let (message, source) = match origin {
            Origin::Publish(publish) => {
                self.publish(publish).is_stored = true;
                if let Some(forward) = self.forward(publish) {
                    forward.is_stored = true;
                }
                let source = self.forwards.get(&publish).map(|&(delivery, _)| delivery);
                (self.publish(publish).message.clone(), source)
            }
            Origin::DeadLetter(earlier) => {
                (self.copy(earlier).message.clone(), self.copy(earlier).source)
            }
        };
        let queue = queue.to_owned();
        let stored = StoredCopy {
            queue,
            message,
            source,
            is_acked: false,
            given_up: None,
            is_dropped: false,
        };
        self.history.copies.insert(copy, stored);
    }

    fn add_delivery(&mut self, number: u64, copy: u64, connection: u64, returns: u32, now: Moment) {
        let stored = &self.history.copies[&copy];
        let process = &self.owners[&connection];
        let delivery =
            Delivery::new(number, copy, &stored.queue, process, &stored.message, returns, now);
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

    fn process(&mut self, name: &str) -> &mut ProcessState {
        self.processes.entry(name.to_owned()).or_default()
    }

    fn owner_of(&mut self, connection: u64) -> &mut ProcessState {
        self.processes.entry(self.owners[&connection].clone()).or_default()
    }

    fn publish(&mut self, number: u64) -> &mut Publish {
        self.history.publishes.get_mut(&number).expect("it was published earlier")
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
