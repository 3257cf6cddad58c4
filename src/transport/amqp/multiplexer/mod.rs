//! The channels of one connection, as plain data. It is told what the broker sent and what time it
//! is, and is asked for the frames to write.

mod calls;
mod channels;
mod consumers;
mod publishing;
#[cfg(test)]
mod tests;

use std::task::{Context, Poll, Waker};

use bytes::BytesMut;
use tokio::{sync::oneshot, time::Instant};

use self::{calls::Calls, channels::Channels, consumers::Consumers, publishing::Publishing};
pub(super) use self::{
    consumers::{ConsumerKey, Opened},
    publishing::ChannelAllowance,
};
use super::{
    protocol::{CHANNEL_CLOSE_OK, CHANNEL_OPEN_OK, TX_SELECT_OK},
    read::{Arrived, Close, Method, Reason},
    write::Command,
};
use crate::{
    transport::{PublishRequest, RawDelivery, SettleFrame, Terms},
    wire::{Error, Result, refusal::not_sent},
};

/// What the handshake agreed on.
#[derive(Clone, Copy)]
pub(super) struct Tuning {
    pub(super) channel_max: u16,
    pub(super) frame_size: usize,
}

/// Counts the buffers of frames that have been taken for writing, from 1.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Batch(u64);

#[derive(Default)]
pub(super) struct Multiplexer {
    channels: Channels,
    calls: Calls,
    consumers: Consumers,
    publishing: Publishing,
    is_blocked: bool,
    ended: Option<Error>,
    last_taken: Batch,
    last_written: Batch,
    awaiting_write: Vec<Waker>,
}

/// What the users of the connection ask for. After the end, each of them fails or does nothing.
impl Multiplexer {
    pub(super) fn new(allowance: ChannelAllowance) -> Self {
        Self {
            calls: Calls::new(allowance.clone()),
            publishing: Publishing::new(allowance),
            ..Self::default()
        }
    }

    pub(super) fn call(&mut self, command: Command) -> Result<oneshot::Receiver<Result<Method>>> {
        self.unless_ended()?;
        Ok(self.calls.queue(command))
    }

    pub(super) fn open_consumer(&mut self) -> Result<oneshot::Receiver<Opened>> {
        self.unless_ended()?;
        self.consumers.queue(&self.channels)
    }

    pub(super) fn consume(&mut self, key: ConsumerKey, queue: &str, prefetch: u16, terms: &Terms) {
        self.consumers.consume(key, queue, prefetch, terms, &mut self.channels);
    }

    pub(super) fn cancel(&mut self, key: ConsumerKey) {
        self.consumers.cancel(key, &mut self.channels);
    }

    /// Returns the batch that the frame goes out in, unless its channel is gone.
    pub(super) fn settle(&mut self, key: ConsumerKey, frame: SettleFrame) -> Option<Batch> {
        self.consumers.settle(key, &[frame], &mut self.channels)?;
        Some(Batch(self.last_taken.0 + 1))
    }

    /// The broker merges a transaction's adjacent frames of one kind, whatever their tags.
    pub(super) fn settle_in_transaction(
        &mut self,
        key: ConsumerKey,
        frames: &[SettleFrame],
    ) -> Option<Batch> {
        self.consumers.select_transactions(key, &mut self.channels);
        self.consumers.settle(key, frames, &mut self.channels)?;
        Some(Batch(self.last_taken.0 + 1))
    }

    /// `closed` is told if the broker agrees to the close, and dropped if the channel ends otherwise.
    pub(super) fn close_consumer(&mut self, key: ConsumerKey, closed: Option<oneshot::Sender<()>>) {
        self.consumers.close(key, closed, &mut self.channels);
    }

    pub(super) fn publish(&mut self, request: PublishRequest) {
        match &self.ended {
            Some(cause) => request.answer(Err(not_sent(cause))),
            None => self.publishing.queue(request, &self.channels),
        }
    }

    /// Ready once `batch` has been written, or never will be.
    pub(super) fn poll_written(&mut self, batch: Batch, cx: &mut Context<'_>) -> Poll<()> {
        if batch <= self.last_written || self.ended.is_some() {
            return Poll::Ready(());
        }
        if !self.awaiting_write.iter().any(|waker| waker.will_wake(cx.waker())) {
            self.awaiting_write.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn unless_ended(&self) -> Result<()> {
        self.ended.as_ref().map_or(Ok(()), |cause| Err(Error::connection(cause)))
    }
}

/// What the socket's side tells it.
impl Multiplexer {
    pub(super) fn tune(&mut self, tuning: Tuning) {
        self.channels.tune(tuning);
    }

    pub(super) fn tuning(&self) -> Option<Tuning> {
        self.channels.tuning()
    }

    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        self.is_blocked = is_blocked;
    }

    pub(super) fn on_message(&mut self, channel: u16, message: Arrived) {
        let Arrived { reason, content, defect } = message;
        match reason {
            Reason::Delivered { tag, redelivered } => {
                let delivery = RawDelivery { tag, redelivered, content, defect };
                self.consumers.on_delivery(channel, delivery, &mut self.channels);
            }
            Reason::Returned => self.publishing.on_return(channel, &content, &mut self.channels),
        }
    }

    /// A channel has at most one owner, and a closing one has none. The others pass over its id.
    pub(super) fn on_method(&mut self, channel: u16, method: Method) {
        match method {
            Method::Confirm(confirm) => self.publishing.on_confirm(channel, confirm),
            Method::ChannelClose(close) => {
                self.channels.on_close(channel);
                self.calls.on_close(channel, &close);
                self.consumers.on_close(channel, &close);
                self.publishing.on_close(channel, &close);
            }
            Method::Other(CHANNEL_CLOSE_OK) => self.channels.on_closed(channel),
            Method::Other(CHANNEL_OPEN_OK | TX_SELECT_OK) => {}
            answer => {
                self.consumers.on_answer(channel, &answer, &mut self.channels);
                self.publishing.on_answer(channel, &answer);
                self.calls.on_answer(channel, answer);
            }
        }
    }

    /// Gives the broker's own reason to whoever asked for what it closed the connection over.
    pub(super) fn on_connection_close(&mut self, close: &Close) {
        self.calls.on_connection_close(close);
        self.consumers.on_connection_close(close);
        self.publishing.on_connection_close(close);
    }

    /// Call this about once a second.
    pub(super) fn tick(&mut self, now: Instant) {
        self.calls.tick(&mut self.channels);
        self.consumers.close_abandoned(&mut self.channels);
        self.publishing.tick(now, &mut self.channels);
    }

    /// Queues whole frames of channel 0.
    pub(super) fn pass_on(&mut self, frames: &[u8]) {
        self.channels.pass_on(frames);
    }

    /// Swaps the empty `buffer` for the frames to write next. Publishes become frames only here, so
    /// those that wait behind a slow socket can still be withdrawn.
    pub(super) fn take_frames(&mut self, buffer: &mut BytesMut, now: Instant) {
        self.share_out_channels();
        if !self.is_blocked {
            self.publishing.write(now, &mut self.channels);
        }
        self.channels.swap_frames(buffer);
        self.last_taken.0 += u64::from(!buffer.is_empty());
    }

    pub(super) fn on_written(&mut self) {
        self.last_written = self.last_taken;
        self.awaiting_write.drain(..).for_each(Waker::wake);
    }

    /// Fails all that is in progress. The frames that are already queued may still be written.
    pub(super) fn end(&mut self, cause: Error) {
        let cause = Error::connection(self.ended.get_or_insert(cause));
        self.channels.end();
        std::mem::take(&mut self.calls).end(&cause);
        std::mem::take(&mut self.consumers).end(&cause);
        std::mem::take(&mut self.publishing).end(&cause);
        self.awaiting_write.drain(..).for_each(Waker::wake);
    }

    /// The first cause that [`end`](Self::end) was given.
    pub(super) fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }

    /// Calls come last, since the others never take the last channel.
    fn share_out_channels(&mut self) {
        let channels = &mut self.channels;
        self.consumers.open_waiting(channels);
        self.publishing.open_waiting(channels);
        self.calls.start_waiting(channels);

        let is_short = self.consumers.lacks_channel()
            || self.publishing.lacks_channel()
            || self.calls.lacks_channel();
        if is_short
            && !channels.is_any_closing()
            && let Some(idle) = self.calls.give_up_idle().or_else(|| self.publishing.give_up_idle())
        {
            channels.close(idle, None);
        }
    }
}
