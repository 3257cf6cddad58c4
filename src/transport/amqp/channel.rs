//! A consuming channel. It settles by raw tag, because lapin's `Acker` reorders acks.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::{runtime::Handle, sync::mpsc::UnboundedReceiver};

use super::{close_within_bound, encode::name, from_lapin};
use crate::{
    transport::{Channel, Delivery, Event, SettleFrame, Settlement},
    wire::Error,
};

/// A channel keeps 32 commands in flight to a quorum queue, stashes the rest, and forgets the stash
/// when it closes. No round trip flushes it, so a close waits this long after so many frames.
const BURST: usize = 24;
const LINGER: Duration = Duration::from_millis(250);

enum Subscription {
    None,
    Opening(BoxFuture<'static, lapin::Result<lapin::Consumer>>),
    Open(lapin::Consumer),
    Cancelling(lapin::Consumer, Option<BoxFuture<'static, lapin::Result<()>>>),
}

pub(super) struct AmqpChannel {
    channel: Arc<lapin::Channel>,
    queue: String,
    inbox: UnboundedReceiver<Delivery>,
    subscription: Subscription,
    cancel_wanted: bool,
    ended: Option<Event>,
    last_write: Option<BoxFuture<'static, lapin::Result<()>>>,
    recent_frames: VecDeque<Instant>,
    runtime: &'static Handle,
}

impl AmqpChannel {
    pub(super) fn new(
        channel: lapin::Channel,
        queue: &str,
        inbox: UnboundedReceiver<Delivery>,
        runtime: &'static Handle,
    ) -> Self {
        Self {
            channel: Arc::new(channel),
            queue: queue.to_owned(),
            inbox,
            subscription: Subscription::None,
            cancel_wanted: false,
            ended: None,
            last_write: None,
            recent_frames: VecDeque::with_capacity(BURST),
            runtime,
        }
    }

    fn poll_subscription(&mut self, cx: &mut Context<'_>) -> Poll<lapin::Result<Event>> {
        if self.cancel_wanted
            && let Subscription::Open(consumer) = &self.subscription
        {
            let (channel, tag) = (self.channel.clone(), consumer.tag());
            let cancel = async move { channel.basic_cancel(tag, Default::default()).await };
            self.subscription = Subscription::Cancelling(consumer.clone(), Some(cancel.boxed()));
            // A quorum queue has taken all that came before a cancel by the time it answers.
            self.recent_frames.clear();
        }
        let consumer = match &mut self.subscription {
            Subscription::None => return Poll::Pending,
            Subscription::Opening(opening) => {
                self.subscription = Subscription::Open(ready!(opening.poll_unpin(cx))?);
                return Poll::Ready(Ok(Event::Subscribed));
            }
            Subscription::Open(consumer) => consumer,
            Subscription::Cancelling(consumer, answer) => {
                if let Some(pending) = answer {
                    ready!(pending.poll_unpin(cx))?;
                    *answer = None;
                }
                consumer
            }
        };
        // The stream only ever ends or fails: the screen has taken its deliveries.
        let _ = ready!(consumer.poll_next_unpin(cx)).transpose()?;
        Poll::Ready(Ok(if self.cancel_wanted {
            Event::Cancelled
        } else {
            Event::Lost(Error::connection("the broker cancelled the subscription"))
        }))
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
        let (channel, queue) = (self.channel.clone(), name(&self.queue));
        let opening = async move {
            channel.basic_qos(prefetch, Default::default()).await?;
            channel.basic_consume(queue, name(""), Default::default(), Default::default()).await
        };
        self.subscription = Subscription::Opening(opening.boxed());
        self.cancel_wanted = false;
    }

    fn cancel(&mut self) {
        self.cancel_wanted = true;
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        let is_opening = matches!(self.subscription, Subscription::Opening(_));
        if self.ended.is_none() && (is_opening || self.cancel_wanted || self.inbox.is_empty()) {
            match self.poll_subscription(cx) {
                Poll::Ready(Ok(Event::Subscribed)) => return Poll::Ready(Event::Subscribed),
                Poll::Ready(end) => {
                    self.ended = Some(end.unwrap_or_else(|error| Event::Lost(from_lapin(error))));
                    self.subscription = Subscription::None;
                }
                // The screen can be ahead of lapin, and events must keep their order on the wire.
                Poll::Pending if is_opening => return Poll::Pending,
                Poll::Pending => {}
            }
        }
        // An end comes after the deliveries that preceded it.
        if self.inbox.is_empty()
            && let Some(end) = self.ended.take()
        {
            return Poll::Ready(end);
        }
        match self.inbox.poll_recv(cx) {
            Poll::Ready(Some(delivery)) => Poll::Ready(Event::Delivery(delivery)),
            Poll::Ready(None) => {
                Poll::Ready(Event::Lost(Error::connection("the channel was closed")))
            }
            Poll::Pending => Poll::Pending,
        }
    }

    fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    fn settle(&mut self, SettleFrame { tag, multiple, settlement }: SettleFrame) {
        let channel = self.channel.clone();
        let mut write = async move {
            match settlement {
                Settlement::Ack => channel.basic_ack(tag, BasicAckOptions { multiple }).await,
                Settlement::Requeue => {
                    channel.basic_nack(tag, BasicNackOptions { multiple, requeue: true }).await
                }
            }
        }
        .boxed();
        // The first poll queues the frame; the rest of the future only waits for the write.
        self.last_write =
            write.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending().then_some(write);

        if self.recent_frames.len() == BURST {
            self.recent_frames.pop_front();
        }
        self.recent_frames.push_back(Instant::now());
    }

    fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(write) = &mut self.last_write {
            let _ = ready!(write.poll_unpin(cx));
            self.last_write = None;
        }
        Poll::Ready(())
    }

    fn close(mut self: Box<Self>) -> BoxFuture<'static, ()> {
        close_within_bound(self.runtime, async move {
            std::future::poll_fn(|cx| self.poll_flushed(cx)).await;
            if self.is_open() && !self.linger().is_zero() {
                tokio::time::sleep(self.linger()).await;
            }
            self.channel.close(200, name("closed")).await
        })
    }
}
