//! The channels that consume. Their events reach each owner in the order that they had on the wire.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::channels::Channels;
use crate::{
    transport::{
        ChannelEvent, RawDelivery, SettleFrame, Terms,
        amqp::{
            errors::from_close,
            protocol::{BASIC_CANCEL, BASIC_CANCEL_OK, BASIC_CONSUME, BASIC_CONSUME_OK},
            read::{Close, Method},
            write::{self, Command},
        },
    },
    wire::{Error, Obstacle, Result},
};

/// Names one use of a channel id, so that a late ack cannot reach the id's next owner.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ConsumerKey {
    id: u16,
    serial: u64,
}

pub(crate) struct Opened {
    pub(crate) key: ConsumerKey,
    /// Closes when the channel does.
    pub(crate) events: mpsc::UnboundedReceiver<ChannelEvent>,
}

enum ConsumeState {
    None,
    Active { consumer_tag: String },
    Cancelling,
}

/// A subscription that the broker has yet to grant.
struct Requested {
    consumer_tag: String,
    is_to_be_cancelled: bool,
}

struct Consumer {
    key: ConsumerKey,
    events: mpsc::UnboundedSender<ChannelEvent>,
    subscription: ConsumeState,
    /// Oldest first, as they are answered.
    requested: VecDeque<Requested>,
    /// The unanswered cancels of subscriptions that were replaced, whose answers come first.
    replaced: usize,
    last_tag: u64,
    /// There is no way back from this, so every later frame needs a commit too.
    is_transactional: bool,
}

#[derive(Default)]
pub(super) struct Consumers {
    waiting: VecDeque<oneshot::Sender<Opened>>,
    open: BTreeMap<u16, Consumer>,
    last_serial: u64,
}

impl Consumers {
    pub(super) fn queue(&mut self, channels: &Channels) -> Result<oneshot::Receiver<Opened>> {
        if self.open.len() + self.waiting.len() >= channels.most_to_keep() {
            return Err(Error::connection(format_args!(
                "the connection's channel_max of {} leaves no channel for another consumer",
                channels.channel_max()
            ))
            .with_obstacle(Obstacle::NoChannel));
        }
        let (reply, opened) = oneshot::channel();
        self.waiting.push_back(reply);
        Ok(opened)
    }

    pub(super) fn open_waiting(&mut self, channels: &mut Channels) {
        while self.lacks_channel()
            && let Some(id) = channels.open()
            && let Some(reply) = self.waiting.pop_front()
        {
            self.last_serial += 1;
            let key = ConsumerKey { id, serial: self.last_serial };
            let (sender, events) = mpsc::unbounded_channel();
            let consumer = Consumer {
                key,
                events: sender,
                subscription: ConsumeState::None,
                requested: VecDeque::new(),
                replaced: 0,
                last_tag: 0,
                is_transactional: false,
            };
            self.open.insert(id, consumer);
            let _ = reply.send(Opened { key, events });
        }
    }

    pub(super) fn lacks_channel(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Closes the channels whose caller left before it had received them.
    pub(super) fn close_abandoned(&mut self, channels: &mut Channels) {
        for (id, _) in self.open.extract_if(.., |_, consumer| consumer.events.is_closed()) {
            channels.close(id, None);
        }
    }

    pub(super) fn consume(
        &mut self,
        key: ConsumerKey,
        queue: &str,
        prefetch: u16,
        terms: &Terms,
        channels: &mut Channels,
    ) {
        let Some(consumer) = self.find(key) else { return };
        // A quorum queue would take an earlier tag for the earlier subscription, and keep its window.
        let consumer_tag = format!("tower-rabbitmq-{}", Uuid::new_v4().simple());
        channels.send(key.id, &Command::set_prefetch(prefetch));
        channels.send(key.id, &Command::consume(queue, &consumer_tag, terms));
        let requested = Requested { consumer_tag: consumer_tag.clone(), is_to_be_cancelled: false };
        consumer.requested.push_back(requested);
        let before =
            mem::replace(&mut consumer.subscription, ConsumeState::Active { consumer_tag });
        if let ConsumeState::Active { consumer_tag } = before {
            consumer.cancel_once_granted(&consumer_tag, channels);
            consumer.replaced += 1;
        }
    }

    pub(super) fn cancel(&mut self, key: ConsumerKey, channels: &mut Channels) {
        if let Some(consumer) = self.find(key)
            && let ConsumeState::Active { consumer_tag } = &consumer.subscription
        {
            consumer.cancel_once_granted(&consumer_tag.clone(), channels);
            consumer.subscription = ConsumeState::Cancelling;
        }
    }

    pub(super) fn select_transactions(&mut self, key: ConsumerKey, channels: &mut Channels) {
        if let Some(consumer) = self.find(key).filter(|consumer| !consumer.is_transactional) {
            consumer.is_transactional = true;
            channels.send(key.id, &Command::select_transactions());
        }
    }

    /// `None` if the channel is gone.
    pub(super) fn settle(
        &mut self,
        key: ConsumerKey,
        frames: &[SettleFrame],
        channels: &mut Channels,
    ) -> Option<()> {
        let is_transactional = self.find(key)?.is_transactional;
        let out = channels.frames(key.id)?;
        frames.iter().for_each(|&frame| write::settle(out, key.id, frame));
        if is_transactional {
            Command::commit().write(out, key.id);
        }
        Some(())
    }

    pub(super) fn close(
        &mut self,
        key: ConsumerKey,
        closed: Option<oneshot::Sender<()>>,
        channels: &mut Channels,
    ) {
        if self.find(key).is_some() {
            self.open.remove(&key.id);
            channels.close(key.id, closed);
        }
    }

    /// A delivery on a closing channel is dropped, since the close hands it back.
    pub(super) fn on_delivery(&mut self, id: u16, delivery: RawDelivery, channels: &mut Channels) {
        let Some(consumer) = self.open.get_mut(&id) else { return };
        let expected = consumer.last_tag + 1;
        if delivery.tag == expected {
            consumer.last_tag = expected;
            return consumer.tell(ChannelEvent::Delivery(delivery));
        }
        // A `multiple` ack over the gap would settle a message that no handler saw.
        let gap = format!("the broker sent delivery tag {} in place of {expected}", delivery.tag);
        self.lose(id, Error::connection(gap));
        channels.close(id, None);
    }

    pub(super) fn on_answer(&mut self, id: u16, answer: &Method, channels: &mut Channels) {
        let Some(consumer) = self.open.get_mut(&id) else { return };
        match (answer, &consumer.subscription) {
            (Method::Other(BASIC_CONSUME_OK), _) => consumer.on_granted(channels),
            (Method::Other(BASIC_CANCEL_OK), _) if consumer.replaced > 0 => consumer.replaced -= 1,
            (Method::Other(BASIC_CANCEL_OK), ConsumeState::Cancelling) => {
                consumer.subscription = ConsumeState::None;
                consumer.tell(ChannelEvent::Cancelled);
            }
            // It may be about a subscription that was replaced, so the latest can still be cancelled.
            // The broker answers a cancel of one that has ended too.
            (Method::Other(BASIC_CANCEL), ConsumeState::Active { .. }) => {
                let cause = Error::connection("the broker cancelled the subscription");
                consumer.tell(ChannelEvent::Lost(cause));
            }
            _ => {}
        }
    }

    pub(super) fn on_close(&mut self, id: u16, close: &Close) {
        self.lose(id, from_close(close));
    }

    pub(super) fn on_connection_close(&mut self, close: &Close) {
        if close.refused == BASIC_CONSUME {
            mem::take(self).end(&from_close(close));
        }
    }

    pub(super) fn end(self, cause: &Error) {
        for consumer in self.open.into_values() {
            consumer.tell(ChannelEvent::Lost(cause.clone()));
        }
    }

    fn lose(&mut self, id: u16, cause: Error) {
        if let Some(consumer) = self.open.remove(&id) {
            consumer.tell(ChannelEvent::Lost(cause));
        }
    }

    fn find(&mut self, key: ConsumerKey) -> Option<&mut Consumer> {
        self.open.get_mut(&key.id).filter(|consumer| consumer.key == key)
    }
}

impl Consumer {
    /// A quorum queue grants a subscription behind the frames that follow it. If its cancel is among
    /// them, RabbitMQ 3.13 crashes the channel and closes the connection, under every other consumer.
    fn cancel_once_granted(&mut self, consumer_tag: &str, channels: &mut Channels) {
        match self.requested.iter_mut().find(|it| it.consumer_tag == consumer_tag) {
            Some(requested) => requested.is_to_be_cancelled = true,
            None => channels.send(self.key.id, &Command::cancel(consumer_tag)),
        }
    }

    fn on_granted(&mut self, channels: &mut Channels) {
        if let Some(granted) = self.requested.pop_front().filter(|it| it.is_to_be_cancelled) {
            channels.send(self.key.id, &Command::cancel(&granted.consumer_tag));
        }
        self.tell(ChannelEvent::Subscribed);
    }

    fn tell(&self, event: ChannelEvent) {
        let _ = self.events.send(event);
    }
}
