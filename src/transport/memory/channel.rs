//! A consuming channel: what it holds, and what settling does.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{sync::mpsc, time::Instant};
use tower_rabbitmq_layers::HeaderValue;

use super::{
    Access, MemoryBroker, Version,
    faults::Faults,
    queue::{MemoryQueue, Return, Stored},
    record::{BrokerEvent, CloseCause, GiveUpCause},
    state::VirtualHost,
};
use crate::{
    transport::{
        Acknowledgement, CONSUMER_PRIORITY, Channel, ChannelEvent, LastAcks, SettleFrame, Terms,
    },
    wire::{Error, ErrorKind, Result},
};

pub(super) struct ChannelState {
    pub(super) connection: u64,
    pub(super) queue: String,
    pub(super) unacked: BTreeMap<u64, Unacked>,
    terms: Terms,
    /// The tags of deliveries that the queue has taken back. Settling one does nothing.
    timed_out: BTreeSet<u64>,
    /// The frames that are on their way, and when each arrives.
    in_flight: VecDeque<(Instant, SettleFrame)>,
    events: mpsc::UnboundedSender<ChannelEvent>,
    last_tag: u64,
    /// Prefetch is by subscription: tags up to here belong to earlier ones, and take no room.
    last_tag_before_subscribing: u64,
    room: usize,
    /// On a stream, the offset that it reads next.
    pub(super) next_offset: u64,
}

pub(super) struct Unacked {
    /// Its number in the record.
    pub(super) delivery: u64,
    pub(super) stored: Stored,
    pub(super) since: Instant,
}

impl ChannelState {
    pub(super) fn priority(&self) -> i64 {
        self.terms.arguments.get(CONSUMER_PRIORITY).and_then(HeaderValue::as_i64).unwrap_or(0)
    }

    pub(super) fn has_room(&self) -> bool {
        self.room > 0
    }

    pub(super) fn hold(&mut self, unacked: Unacked) -> u64 {
        self.last_tag += 1;
        self.room -= 1;
        self.unacked.insert(self.last_tag, unacked);
        self.last_tag
    }

    pub(super) fn send(&self, event: ChannelEvent) {
        let _ = self.events.send(event);
    }

    pub(super) fn next_settlement(&self) -> Option<Instant> {
        self.in_flight.front().map(|&(arrival, _)| arrival)
    }

    pub(super) fn times_out_at(
        &self,
        faults: &Faults,
        queues: &BTreeMap<String, MemoryQueue>,
    ) -> Option<Instant> {
        let timeout = faults.consumer_timeout?;
        let is_exempt = faults.version == Version::V4_3
            && queues.get(&self.queue).is_some_and(|queue| !queue.declared.is_quorum());
        self.unacked.first_key_value().filter(|_| !is_exempt)?.1.since.checked_add(timeout)
    }

    fn covered_by(&self, frame: SettleFrame) -> impl Iterator<Item = (&u64, &Unacked)> {
        self.unacked.range(match frame {
            SettleFrame { multiple: true, tag: 0, .. } => 0..=u64::MAX,
            SettleFrame { multiple: true, tag, .. } => 0..=tag,
            SettleFrame { tag, .. } => tag..=tag,
        })
    }
}

impl VirtualHost {
    pub(super) fn open_channel(
        &mut self,
        broker: &MemoryBroker,
        connection: u64,
        queue: &str,
    ) -> MemoryChannel {
        let (sender, events) = mpsc::unbounded_channel();
        let id = self.next_id();
        let channel = ChannelState {
            connection,
            queue: queue.to_owned(),
            unacked: BTreeMap::new(),
            terms: Terms::default(),
            timed_out: BTreeSet::new(),
            in_flight: VecDeque::new(),
            events: sender,
            last_tag: 0,
            last_tag_before_subscribing: 0,
            room: 0,
            next_offset: 0,
        };
        self.channels.insert(id, channel);
        MemoryChannel { broker: broker.clone(), id, events }
    }

    pub(super) fn close_channel(&mut self, id: u64, cause: CloseCause, error: Error) {
        if cause == CloseCause::Client {
            self.receive_all_settlements(id);
        }
        self.unsubscribe(id, ChannelEvent::Lost(error));
        if let Some(channel) = self.channels.remove(&id) {
            self.record.add(|| BrokerEvent::ChannelClosed { channel: id, cause });
            self.requeue(&channel.queue, channel.unacked.into_values(), Return::WithItsChannel);
        }
    }

    pub(super) fn unsubscribe(&mut self, id: u64, event: ChannelEvent) {
        let Some(channel) = self.channels.get(&id) else { return };
        channel.send(event);
        let Some(queue) = self.queues.get_mut(&channel.queue) else { return };
        let was_the_last = queue.consumers == [id];
        queue.consumers.retain(|&consumer| consumer != id);
        queue.last_used = Instant::now();
        if was_the_last && queue.declared.auto_delete {
            self.delete_queue(&channel.queue.clone());
        }
    }

    fn subscribe(&mut self, id: u64, prefetch: u16) {
        self.receive_all_settlements(id);
        let Some(channel) = self.channels.get_mut(&id) else { return };
        channel.last_tag_before_subscribing = channel.last_tag;
        channel.room = prefetch.into();
        let queue = channel.queue.clone();
        let connection = channel.connection;
        match self.add_consumer(&queue, id, connection) {
            Ok(()) => self.channels[&id].send(ChannelEvent::Subscribed),
            Err(refusal) => self.close_channel(id, CloseCause::RefusedSubscription, refusal),
        }
    }

    fn add_consumer(&mut self, queue: &str, channel: u64, connection: u64) -> Result<()> {
        self.check_access(Access::Read, queue)?;
        self.check_lock(queue, connection)?;
        self.check_exclusive_use(queue, channel)?;
        if let Some(channel) = self.channels.get_mut(&channel)
            && let Some(queue) = self.queues.get(queue)
        {
            channel.next_offset = queue.starting_offset(&channel.terms.arguments)?;
        }
        let consumers = &mut self.queue(queue)?.consumers;
        consumers.retain(|&replaced| replaced != channel);
        consumers.push_back(channel);
        Ok(())
    }

    /// A quorum queue or a stream ignores a consumer's wish to be the only one.
    fn check_exclusive_use(&self, name: &str, channel: u64) -> Result<()> {
        let Some(queue) = self.queues.get(name).filter(|it| it.declared.is_classic()) else {
            return Ok(());
        };
        let is_exclusive = |id: &u64| self.channels.get(id).is_some_and(|it| it.terms.is_exclusive);
        if queue.consumers.iter().any(|other| is_exclusive(other) || is_exclusive(&channel)) {
            let text =
                format_args!("ACCESS_REFUSED - queue '{}' in exclusive use", name.escape_debug());
            return Err(Error::of_the_broker(ErrorKind::AccessRefused, text));
        }
        Ok(())
    }

    fn send_settlement(&mut self, id: u64, frame: SettleFrame) {
        let delay = self.faults.ack_delay;
        let Some(channel) = self.channels.get_mut(&id) else { return };
        if delay.is_zero() && channel.in_flight.is_empty() {
            return self.settle(id, frame);
        }
        for (_, &Unacked { delivery, .. }) in channel.covered_by(frame) {
            self.record.add(|| BrokerEvent::SettlementDelayed { delivery });
        }
        channel.in_flight.push_back((Instant::now() + delay, frame));
    }

    pub(super) fn receive_settlements(&mut self, now: Instant) {
        let is_due = |channel: &ChannelState| channel.next_settlement().is_some_and(|at| at <= now);
        while let Some(id) = self.channels.find_awake(is_due)
            && let Some((_, frame)) =
                self.channels.get_mut(&id).and_then(|it| it.in_flight.pop_front())
        {
            self.settle(id, frame);
        }
    }

    /// A channel's frames arrive in order, so any other one brings these in first.
    fn receive_all_settlements(&mut self, id: u64) {
        while let Some((_, frame)) =
            self.channels.get_mut(&id).and_then(|it| it.in_flight.pop_front())
        {
            self.settle(id, frame);
        }
    }

    fn settle(&mut self, id: u64, frame: SettleFrame) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let tag = frame.tag;
        let is_for_all = frame.multiple && tag == 0;
        if !is_for_all && !channel.unacked.contains_key(&tag) && !channel.timed_out.remove(&tag) {
            self.unknown_tags += 1;
            let error =
                Error::connection(format_args!("PRECONDITION_FAILED - unknown delivery tag {tag}"));
            return self.close_channel(id, CloseCause::UnknownDelivery, error);
        }
        let tags: Vec<_> = channel.covered_by(frame).map(|(&tag, _)| tag).collect();
        channel.room +=
            tags.iter().filter(|&&tag| tag > channel.last_tag_before_subscribing).count();
        let settled: Vec<_> = tags.iter().filter_map(|tag| channel.unacked.remove(tag)).collect();
        for &Unacked { delivery, .. } in &settled {
            self.record.add(|| match frame.acknowledgement {
                Acknowledgement::Ack => BrokerEvent::Acked { delivery },
                Acknowledgement::Requeue => BrokerEvent::Requeued { delivery },
                Acknowledgement::Reject => BrokerEvent::Rejected { delivery },
            });
        }
        if frame.acknowledgement == Acknowledgement::Ack {
            return;
        }
        let queue = channel.queue.clone();
        if frame.acknowledgement == Acknowledgement::Requeue {
            return self.requeue(&queue, settled, Return::Nacked);
        }
        for Unacked { stored, .. } in settled {
            self.dead_letter(&queue, stored, GiveUpCause::Rejected, Instant::now());
        }
    }

    pub(super) fn time_consumers_out(&mut self, now: Instant) {
        while let Some(id) = self.channels.find_awake(|it| {
            it.times_out_at(&self.faults, &self.queues).is_some_and(|at| at <= now)
        }) && let Some(channel) = self.channels.get_mut(&id)
        {
            let text = "PRECONDITION_FAILED - delivery acknowledgement timed out";
            let error = Error::new(ErrorKind::Conflict, text);
            if self.faults.version != Version::V4_3 {
                self.close_channel(id, CloseCause::ConsumerTimeout, error);
            } else if let Some((tag, overdue)) = channel.unacked.pop_first() {
                channel.timed_out.insert(tag);
                let queue = channel.queue.clone();
                self.record.add(|| BrokerEvent::SubscriptionCancelled { channel: id });
                self.record.add(|| BrokerEvent::TimedOut { delivery: overdue.delivery });
                self.unsubscribe(id, ChannelEvent::Lost(error));
                self.requeue(&queue, [overdue], Return::TimedOut);
            }
        }
    }

    fn requeue(&mut self, name: &str, deliveries: impl IntoIterator<Item = Unacked>, how: Return) {
        for Unacked { stored, .. } in deliveries {
            let queue =
                self.queues.get_mut(name).filter(|queue| queue.first_sequence < stored.sequence);
            let Some(queue) = queue else {
                self.drop_stored(&stored, GiveUpCause::QueueDeleted);
                continue;
            };
            if let Err(spent) = queue.take_back(stored, how, self.faults.version) {
                self.dead_letter(name, spent, GiveUpCause::DeliveryLimit, Instant::now());
            }
        }
    }
}

pub(super) struct MemoryChannel {
    broker: MemoryBroker,
    id: u64,
    events: mpsc::UnboundedReceiver<ChannelEvent>,
}

impl Channel for MemoryChannel {
    fn set_terms(&mut self, terms: Terms) {
        self.broker.change(|state| {
            if let Some(channel) = state.channels.get_mut(&self.id) {
                channel.terms = terms;
            }
        });
    }

    fn consume(&mut self, prefetch: u16) {
        self.broker.change(|state| state.subscribe(self.id, prefetch));
    }

    fn cancel(&mut self) {
        self.broker.change(|state| {
            state.receive_all_settlements(self.id);
            state.unsubscribe(self.id, ChannelEvent::Cancelled);
        });
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<ChannelEvent> {
        self.events.poll_recv(cx).map(|event| event.unwrap_or_else(|| ChannelEvent::Lost(closed())))
    }

    fn is_open(&self) -> bool {
        !self.events.is_closed()
    }

    fn settle(&mut self, frame: SettleFrame) {
        self.broker.change(|state| state.send_settlement(self.id, frame));
    }

    fn poll_flushed(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, LastAcks> {
        let last_acks = if self.is_open() { LastAcks::PassedOn } else { LastAcks::InDoubt };
        std::future::ready(last_acks).boxed()
    }
}

impl Drop for MemoryChannel {
    fn drop(&mut self) {
        self.broker.change(|state| state.close_channel(self.id, CloseCause::Client, closed()));
    }
}

fn closed() -> Error {
    Error::connection("the channel is closed")
}
