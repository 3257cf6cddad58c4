//! A consuming channel, as its consumer holds it.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};

use super::{
    backlog::Backlog,
    close_within_bound,
    driver::SharedMultiplexer,
    multiplexer::{Batch, ConsumerKey, Opened},
};
use crate::{
    transport::{Channel, ChannelEvent, LastAcks, SettleFrame, Terms},
    wire::Error,
};

/// More than a batch could span without overflowing the [`Backlog`].
const SUBSCRIPTIONS_KEPT: usize = 64;

pub(super) struct AmqpChannel {
    key: ConsumerKey,
    queue: String,
    terms: Terms,
    events: mpsc::UnboundedReceiver<ChannelEvent>,
    shared: Arc<SharedMultiplexer>,
    /// From a subscribe until the answer to a cancel, or the end of the channel, has been told.
    is_subscribed: bool,
    /// That of the last frame, until it is known to be written.
    unwritten: Option<Batch>,
    backlog: Backlog,
    last_tag: u64,
    /// The last tag before each of the latest subscriptions, newest first.
    subscribed_after: VecDeque<u64>,
    runtime: &'static Handle,
}

impl AmqpChannel {
    pub(super) fn new(
        Opened { key, events }: Opened,
        queue: &str,
        shared: Arc<SharedMultiplexer>,
        runtime: &'static Handle,
    ) -> Self {
        Self {
            key,
            queue: queue.to_owned(),
            terms: Terms::default(),
            events,
            shared,
            is_subscribed: false,
            unwritten: None,
            backlog: Backlog::default(),
            last_tag: 0,
            subscribed_after: VecDeque::new(),
            runtime,
        }
    }

    /// Whether a transaction makes one command of two adjacent frames.
    fn would_merge(&self, one: &SettleFrame, next: &SettleFrame) -> bool {
        let subscription = |tag| self.subscribed_after.partition_point(|&last| last >= tag);
        one.acknowledgement == next.acknowledgement
            && subscription(one.tag) == subscription(next.tag)
    }
}

impl Channel for AmqpChannel {
    fn set_terms(&mut self, terms: Terms) {
        self.terms = terms;
    }

    fn consume(&mut self, prefetch: u16) {
        self.is_subscribed = true;
        self.shared.update(|multiplexer| {
            multiplexer.consume(self.key, &self.queue, prefetch, &self.terms)
        });
    }

    fn cancel(&mut self) {
        if self.is_subscribed {
            self.shared.update(|multiplexer| multiplexer.cancel(self.key));
            // A quorum queue has taken all that came before a cancel by the time it answers.
            self.backlog = Backlog::default();
        }
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<ChannelEvent> {
        let event = match ready!(self.events.poll_recv(cx)) {
            Some(event) => event,
            None if self.is_subscribed => {
                ChannelEvent::Lost(Error::connection("the channel was closed"))
            }
            None => return Poll::Pending,
        };
        match &event {
            ChannelEvent::Delivery(delivery) => {
                self.last_tag = delivery.tag;
                self.backlog.note_progress();
            }
            ChannelEvent::Subscribed => {
                self.subscribed_after.truncate(SUBSCRIPTIONS_KEPT - 1);
                self.subscribed_after.push_front(self.last_tag);
                self.backlog.note_progress();
            }
            ChannelEvent::Cancelled => self.is_subscribed = false,
            ChannelEvent::Lost(_) => self.is_subscribed &= self.is_open(),
        }
        Poll::Ready(event)
    }

    fn is_open(&self) -> bool {
        !self.events.is_closed()
    }

    fn settle(&mut self, frame: SettleFrame) {
        self.unwritten = self.shared.update(|multiplexer| multiplexer.settle(self.key, frame));
        self.backlog.note_command(frame.acknowledgement, Instant::now());
    }

    fn settle_together(&mut self, frames: &[SettleFrame]) {
        let commands: Vec<_> = frames.chunk_by(|one, next| self.would_merge(one, next)).collect();
        if commands.len() == frames.len() {
            return frames.iter().for_each(|&frame| self.settle(frame));
        }
        self.unwritten =
            self.shared.update(|multiplexer| multiplexer.settle_in_transaction(self.key, frames));
        for command in commands {
            self.backlog.note_command(command[0].acknowledgement, Instant::now());
        }
    }

    fn gathering_time(&self) -> Duration {
        self.backlog.gathering_time(Instant::now())
    }

    fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(batch) = self.unwritten {
            ready!(self.shared.inspect(|multiplexer| multiplexer.poll_written(batch, cx)));
            self.unwritten = None;
        }
        Poll::Ready(())
    }

    fn close(mut self: Box<Self>) -> BoxFuture<'static, LastAcks> {
        let runtime = self.runtime;
        let closing = async move {
            poll_fn(|cx| self.poll_flushed(cx)).await;
            let linger = self.backlog.linger(Instant::now());
            if self.is_open() && !linger.is_zero() {
                tokio::time::sleep(linger).await;
            }
            let (sender, closed) = oneshot::channel();
            self.shared.update(|multiplexer| multiplexer.close_consumer(self.key, Some(sender)));
            if closed.await.is_err() || self.backlog.may_have_stashed_an_ack(Instant::now()) {
                LastAcks::InDoubt
            } else {
                LastAcks::PassedOn
            }
        };
        close_within_bound(runtime, closing).map(|end| end.unwrap_or(LastAcks::InDoubt)).boxed()
    }
}

impl Drop for AmqpChannel {
    fn drop(&mut self) {
        self.shared.update(|multiplexer| multiplexer.close_consumer(self.key, None));
    }
}
