//! A consuming channel: what it holds, and what settling does.

use std::{
    collections::BTreeMap,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{sync::mpsc, time::Instant};

use super::{
    MemoryBroker,
    queue::Stored,
    record::{BrokerEvent, CloseCause, GiveUpCause},
    state::State,
};
use crate::{
    transport::{Acknowledgement, Channel, ChannelEvent, SettleFrame},
    wire::Error,
};

pub(super) struct ChannelState {
    pub(super) connection: u64,
    pub(super) queue: String,
    pub(super) unacked: BTreeMap<u64, Unacked>,
    events: mpsc::UnboundedSender<ChannelEvent>,
    last_tag: u64,
    /// Prefetch is by subscription: tags up to here belong to earlier ones, and take no room.
    last_tag_before_subscribing: u64,
    room: usize,
}

pub(super) struct Unacked {
    /// Its number in the record.
    pub(super) delivery: u64,
    pub(super) stored: Stored,
}

impl ChannelState {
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
}

impl State {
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
            events: sender,
            last_tag: 0,
            last_tag_before_subscribing: 0,
            room: 0,
        };
        self.channels.insert(id, channel);
        MemoryChannel { broker: broker.clone(), id, events }
    }

    pub(super) fn close_channel(&mut self, id: u64, cause: CloseCause, error: Error) {
        self.unsubscribe(id, ChannelEvent::Lost(error));
        if let Some(channel) = self.channels.remove(&id) {
            self.record.add(|| BrokerEvent::ChannelClosed { channel: id, cause });
            self.requeue(&channel.queue, channel.unacked.into_values());
        }
    }

    pub(super) fn unsubscribe(&mut self, id: u64, event: ChannelEvent) {
        let Some(channel) = self.channels.get(&id) else { return };
        channel.send(event);
        if let Some(queue) = self.queues.get_mut(&channel.queue) {
            queue.consumers.retain(|&consumer| consumer != id);
        }
    }

    fn subscribe(&mut self, id: u64, prefetch: u16) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        channel.last_tag_before_subscribing = channel.last_tag;
        channel.room = prefetch.into();
        let queue = channel.queue.clone();
        match self.queue(&queue) {
            Ok(queue) => {
                queue.consumers.push_back(id);
                self.channels[&id].send(ChannelEvent::Subscribed);
            }
            Err(missing) => self.close_channel(id, CloseCause::MissingQueue, missing),
        }
    }

    fn settle(&mut self, id: u64, SettleFrame { tag, multiple, acknowledgement }: SettleFrame) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        if !channel.unacked.contains_key(&tag) {
            self.unknown_tags += 1;
            let error =
                Error::connection(format_args!("PRECONDITION_FAILED - unknown delivery tag {tag}"));
            return self.close_channel(id, CloseCause::UnknownDelivery, error);
        }
        let tags: Vec<_> = channel
            .unacked
            .range(if multiple { 0 } else { tag }..=tag)
            .map(|(&tag, _)| tag)
            .collect();
        channel.room +=
            tags.iter().filter(|&&tag| tag > channel.last_tag_before_subscribing).count();
        let settled: Vec<_> = tags.iter().filter_map(|tag| channel.unacked.remove(tag)).collect();
        for &Unacked { delivery, .. } in &settled {
            self.record.add(|| {
                if acknowledgement == Acknowledgement::Requeue {
                    BrokerEvent::Requeued { delivery }
                } else {
                    BrokerEvent::Acked { delivery }
                }
            });
        }
        if acknowledgement == Acknowledgement::Requeue {
            let queue = channel.queue.clone();
            self.requeue(&queue, settled);
        }
    }

    fn requeue(&mut self, name: &str, deliveries: impl IntoIterator<Item = Unacked>) {
        for Unacked { stored, .. } in deliveries {
            let queue =
                self.queues.get_mut(name).filter(|queue| queue.first_sequence < stored.sequence);
            let Some(queue) = queue else {
                self.drop_with_its_queue(&stored);
                continue;
            };
            if let Err(spent) = queue.take_back(stored) {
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
    fn consume(&mut self, prefetch: u16) {
        self.broker.change(|state| state.subscribe(self.id, prefetch));
    }

    fn cancel(&mut self) {
        self.broker.change(|state| state.unsubscribe(self.id, ChannelEvent::Cancelled));
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<ChannelEvent> {
        self.events.poll_recv(cx).map(|event| event.unwrap_or_else(|| ChannelEvent::Lost(closed())))
    }

    fn is_open(&self) -> bool {
        !self.events.is_closed()
    }

    fn settle(&mut self, frame: SettleFrame) {
        self.broker.change(|state| state.settle(self.id, frame));
    }

    fn poll_flushed(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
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
