//! A consuming channel, as its consumer holds it.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};

use super::{
    close_within_bound,
    driver::Shared,
    multiplexer::{Batch, ConsumerKey, Opened},
};
use crate::{
    transport::{Channel, ChannelEvent, SettleFrame},
    wire::Error,
};

/// A channel keeps 32 commands in flight to a quorum queue, stashes the rest, and forgets the stash
/// when it closes. No round trip flushes it, so a close waits this long after so many frames.
const BURST: usize = 24;
const LINGER: Duration = Duration::from_millis(250);

pub(super) struct AmqpChannel {
    key: ConsumerKey,
    queue: String,
    events: mpsc::UnboundedReceiver<ChannelEvent>,
    shared: Arc<Shared>,
    /// Whether a subscription was asked for, and its end has not been told.
    is_subscribed: bool,
    /// That of the last frame, until it is known to be written.
    unwritten: Option<Batch>,
    recent_frames: VecDeque<Instant>,
    runtime: &'static Handle,
}

impl AmqpChannel {
    pub(super) fn new(
        Opened { key, events }: Opened,
        queue: &str,
        shared: Arc<Shared>,
        runtime: &'static Handle,
    ) -> Self {
        Self {
            key,
            queue: queue.to_owned(),
            events,
            shared,
            is_subscribed: false,
            unwritten: None,
            recent_frames: VecDeque::with_capacity(BURST),
            runtime,
        }
    }

    fn linger(&self) -> Duration {
        match (self.recent_frames.front(), self.recent_frames.back()) {
            (Some(oldest), Some(newest))
                if self.recent_frames.len() == BURST && oldest.elapsed() < LINGER =>
            {
                LINGER.saturating_sub(newest.elapsed())
            }
            _ => Duration::ZERO,
        }
    }
}

impl Channel for AmqpChannel {
    fn consume(&mut self, prefetch: u16) {
        self.is_subscribed = true;
        self.shared.update(|multiplexer| multiplexer.consume(self.key, &self.queue, prefetch));
    }

    fn cancel(&mut self) {
        if self.is_subscribed {
            self.shared.update(|multiplexer| multiplexer.cancel(self.key));
            // A quorum queue has taken all that came before a cancel by the time it answers.
            self.recent_frames.clear();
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
        self.is_subscribed &= !matches!(event, ChannelEvent::Cancelled | ChannelEvent::Lost(_));
        Poll::Ready(event)
    }

    fn is_open(&self) -> bool {
        !self.events.is_closed()
    }

    fn settle(&mut self, frame: SettleFrame) {
        self.unwritten = self.shared.update(|multiplexer| multiplexer.settle(self.key, frame));
        if self.recent_frames.len() == BURST {
            self.recent_frames.pop_front();
        }
        self.recent_frames.push_back(Instant::now());
    }

    fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(batch) = self.unwritten {
            ready!(self.shared.inspect(|multiplexer| multiplexer.poll_written(batch, cx)));
            self.unwritten = None;
        }
        Poll::Ready(())
    }

    fn close(mut self: Box<Self>) -> BoxFuture<'static, ()> {
        close_within_bound(self.runtime, async move {
            poll_fn(|cx| self.poll_flushed(cx)).await;
            if self.is_open() && !self.linger().is_zero() {
                tokio::time::sleep(self.linger()).await;
            }
            let (sender, closed) = oneshot::channel();
            self.shared.update(|multiplexer| multiplexer.close_consumer(self.key, Some(sender)));
            let _ = closed.await;
        })
    }
}

impl Drop for AmqpChannel {
    fn drop(&mut self) {
        self.shared.update(|multiplexer| multiplexer.close_consumer(self.key, None));
    }
}
