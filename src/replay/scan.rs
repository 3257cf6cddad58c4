//! One pass over a queue, a window at a time, holding what it does not remove.
//!
//! AMQP limits deliveries by number, never by size. So a window is filled by small subscriptions,
//! one after another, until it has enough bytes. The last is cancelled before anything is acked, so
//! the broker sends no more until it is asked.

use std::{collections::HashSet, future::poll_fn, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tower_rabbitmq_layers::{Source, format::limits::properties_size};

use super::{
    Failure, State,
    moving::Mover,
    safety::{Afterwards, Safety},
};
use crate::{
    broker::Broker,
    transport::{Acknowledgement, Channel, ChannelEvent, Connection, SettleFrame},
    wire::{Content, Error, ErrorKind, Result},
};

pub(super) const WINDOW_BYTES: usize = 4 << 20;
/// Each subscription's acks are one command, and a quorum queue's channel keeps 32 in flight.
pub(super) const LARGEST_WINDOW: usize = 16 * LARGEST_SUBSCRIPTION;
/// The most messages that are asked for before their sizes are known.
const LARGEST_SUBSCRIPTION: usize = 16;
/// The broker searches a channel's unacked messages for every ack, so each holds only so many.
const HELD_BY_A_CHANNEL: usize = 2000;
/// After this long with no delivery, it asks whether someone else has emptied the queue.
const QUIET: Duration = Duration::from_millis(500);

pub(super) struct Seen {
    tag: u64,
    pub(super) failure: Failure,
}

/// The memory that a message takes, near enough.
pub(super) fn weight(content: &Content) -> usize {
    content.body.len() + properties_size(&content.properties).unwrap_or_default()
}

pub(super) struct Scan {
    afterwards: Afterwards,
    mover: Mover,
    has_met_a_new_copy: bool,
    /// The tags of the last window that have been acked.
    removed: HashSet<u64>,
    state: State,
    source: Source,
    connection: Arc<dyn Connection>,
    /// In the order of their messages; the last is in use.
    channels: Vec<Box<dyn Channel>>,
    held_by_last: usize,
    held: u64,
    remaining: u64,
    /// How many the next subscription asks for.
    prefetch: usize,
}

impl Scan {
    /// `None` if there is no such queue.
    pub(super) async fn prepare(
        broker: &Broker,
        state: State,
        queue: &str,
        safety: Safety,
    ) -> Result<Option<Self>> {
        let Some(status) = broker.queue_status(queue).await? else { return Ok(None) };
        let connection = broker.consuming().connected().await?;
        let afterwards = match status.messages {
            0 => Afterwards::Return,
            _ => safety.check(broker, &*connection, queue).await?,
        };
        Ok(Some(Self {
            afterwards,
            mover: Mover::new(),
            has_met_a_new_copy: false,
            removed: HashSet::new(),
            state,
            source: Source::new(queue, 1, broker.shutdown()),
            connection,
            channels: Vec::new(),
            held_by_last: 0,
            held: 0,
            remaining: status.messages.into(),
            prefetch: 1,
        }))
    }

    pub(super) fn queue(&self) -> &str {
        self.source.queue()
    }

    pub(super) fn remaining(&self) -> u64 {
        self.remaining
    }

    pub(super) fn held(&self) -> u64 {
        self.held
    }

    /// Those of the last window that must be replaced by copies, and not given back.
    pub(super) fn to_move<'a>(&self, window: &'a [Seen]) -> Vec<&'a Seen> {
        let must_move = |seen: &&Seen| {
            self.afterwards == Afterwards::MoveToTheBack && !self.removed.contains(&seen.tag)
        };
        window.iter().filter(must_move).collect()
    }

    pub(super) fn copy_of(&self, seen: &Seen) -> Content {
        self.mover.copy(self.queue(), &seen.failure.message)
    }

    /// Fails once it could no longer see each message just once.
    pub(super) fn check_alone(&self) -> Result<()> {
        if !self.has_met_a_new_copy {
            return Ok(());
        }
        let text = format_args!(
            "{:?} changed while it was read, as when another command reads it too; nothing is lost, so run it again",
            self.queue()
        );
        Err(Error::new(ErrorKind::Conflict, text))
    }

    pub(super) async fn next_window(&mut self, at_most: u64) -> Result<Vec<Seen>> {
        self.removed.clear();
        let is_first = self.channels.is_empty();
        if self.channels.is_empty() || self.held_by_last >= HELD_BY_A_CHANNEL {
            self.channels.push(self.connection.channel(self.source.queue()).await?);
            self.held_by_last = 0;
        }
        // If its copy is refused, a message has to be given back after all. So one is tried before many are taken.
        let is_first_move = self.afterwards == Afterwards::MoveToTheBack && is_first;
        let at_most = if is_first_move { 1 } else { at_most };
        let size = self.remaining.min(at_most).min(LARGEST_WINDOW as u64) as usize;
        let seen = self.receive(size).await?;
        self.held += seen.len() as u64;
        self.held_by_last += seen.len();
        Ok(seen)
    }

    async fn receive(&mut self, size: usize) -> Result<Vec<Seen>> {
        let Self {
            state,
            source,
            connection,
            channels,
            remaining,
            prefetch,
            mover,
            has_met_a_new_copy,
            ..
        } = self;
        let mut seen = Vec::new();
        let Some(channel) = channels.last_mut() else { return Ok(seen) };
        let mut asked = size.min(*prefetch);
        channel.consume(asked as u16);
        let mut bytes = 0;
        let mut largest = 1;
        let mut is_cancelling = false;
        loop {
            let has_run_out = match timeout(QUIET, poll_fn(|cx| channel.poll_event(cx))).await {
                Ok(ChannelEvent::Cancelled) => break,
                Ok(ChannelEvent::Lost(cause)) => return Err(cause),
                Ok(ChannelEvent::Subscribed) => false,
                Ok(ChannelEvent::Delivery(mut delivery)) => {
                    *has_met_a_new_copy |= mover.restore(&mut delivery.content.properties);
                    let weight = weight(&delivery.content);
                    bytes += weight;
                    largest = largest.max(weight);
                    let message = delivery
                        .content
                        .into_message()
                        .redelivered(delivery.redelivered)
                        .source(source.clone())
                        .build();
                    seen.push(Seen {
                        tag: delivery.tag,
                        failure: Failure { state: *state, message },
                    });
                    false
                }
                Err(_quiet) => {
                    source.shutdown().is_triggered()
                        || connection.queue_status(source.queue()).await?.messages == 0
                }
            };
            if is_cancelling || (seen.len() < asked && !has_run_out) {
                continue;
            }
            *prefetch = (WINDOW_BYTES / largest).clamp(1, LARGEST_SUBSCRIPTION.min(4 * *prefetch));
            is_cancelling = has_run_out || asked == size || bytes >= WINDOW_BYTES;
            if is_cancelling {
                channel.cancel();
            } else {
                // The subscription that this replaces is full, so nothing more can come from it.
                let more = (size - asked).min(*prefetch);
                channel.consume(more as u16);
                asked += more;
            }
        }
        // Fewer than were asked for means that the queue has run out.
        *remaining = if seen.len() < asked { 0 } else { *remaining - asked as u64 };
        Ok(seen)
    }

    /// Acks messages of the last window.
    pub(super) fn remove<'a>(&mut self, messages: impl Iterator<Item = &'a Seen>) -> Result<()> {
        self.check_channels()?;
        let Some(channel) = self.channels.last_mut() else { return Ok(()) };
        let ack = |seen: &Seen| SettleFrame {
            tag: seen.tag,
            multiple: false,
            acknowledgement: Acknowledgement::Ack,
        };
        let frames: Vec<_> = messages.map(ack).collect();
        channel.settle_together(&frames);
        self.removed.extend(frames.iter().map(|frame| frame.tag));
        self.held -= frames.len() as u64;
        self.held_by_last -= frames.len();
        Ok(())
    }

    /// Closing, unlike a nack, keeps the order on every kind of queue. Gives how many have not come back.
    pub(super) async fn give_back(mut self) -> Result<u64> {
        let intact = self.check_channels();
        let expected = if self.held > 0 { self.depth().await? + self.held } else { 0 };
        for channel in std::mem::take(&mut self.channels) {
            channel.close().await;
        }
        // The queue takes them back a moment after the close. Another reader may take them again.
        let mut absent = self.held;
        for _ in 0..100 {
            if absent > 0 {
                absent = expected.saturating_sub(self.depth().await?);
            }
            if absent == 0 {
                break;
            }
            sleep(Duration::from_millis(20)).await;
        }
        intact.map(|()| absent)
    }

    async fn depth(&mut self) -> Result<u64> {
        Ok(self.connection.queue_status(self.source.queue()).await?.messages.into())
    }

    /// What a closed channel held is at the head of the queue again, and would be seen twice.
    pub(super) fn check_channels(&self) -> Result<()> {
        if self.channels.iter().all(|channel| channel.is_open()) {
            return Ok(());
        }
        Err(Error::connection(
            "the broker closed a channel, perhaps at its consumer timeout; nothing is lost, so run it again",
        ))
    }
}
