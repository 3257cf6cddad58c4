//! A subscription to a queue, which is one channel.

mod opening;
mod receive;

use std::{
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};

use self::receive::Reception;
use super::{
    Context,
    state::{holdings::CancelCost, returns::Returns},
    subscription::{Event, Subscriber, Subscription, SubscriptionState},
};
use crate::{
    link::Tenancy,
    transport::{Channel, ChannelEvent, LastAcks, SettleFrame},
    wire::Result,
};

#[derive(Debug)]
pub(super) struct QueueSubscriber;

impl Subscriber for QueueSubscriber {
    fn open<'a>(
        &'a self,
        context: &'a Arc<Context>,
        again: bool,
    ) -> BoxFuture<'a, Result<Box<dyn Subscription>>> {
        Box::pin(async move {
            let tenancy = context.broker.consuming().tenancy().await;
            let channel = opening::open_channel(context, again).await?;
            let reception = Reception::new(context.source().clone(), &context.control.facts());
            let context = context.clone();
            Ok(Box::new(QueueSubscription { context, channel, reception, tenancy }) as _)
        })
    }
}

struct QueueSubscription {
    context: Arc<Context>,
    channel: Box<dyn Channel>,
    reception: Reception,
    tenancy: Tenancy,
}

impl Subscription for QueueSubscription {
    fn returns(&self) -> Returns {
        self.reception.returns()
    }

    fn cancel_cost(&self) -> CancelCost {
        self.context.control.cancel_cost()
    }

    fn consume(&mut self, prefetch: u16) {
        self.channel.consume(prefetch);
    }

    fn cancel(&mut self) {
        self.channel.cancel();
    }

    fn poll_event(&mut self, cx: &mut task::Context<'_>) -> Poll<Event> {
        let event = self.channel.poll_event(cx);
        if event.is_pending() {
            self.tenancy.poll_notice(cx);
        }
        Poll::Ready(match ready!(event) {
            ChannelEvent::Delivery(delivery) => Event::Delivery(self.reception.receive(delivery)),
            ChannelEvent::Subscribed => {
                self.context.note_subscribed();
                Event::Subscribed
            }
            ChannelEvent::Cancelled => Event::Cancelled,
            ChannelEvent::Lost(cause) => Event::Lost(cause),
        })
    }

    fn state(&self) -> SubscriptionState {
        match (self.channel.is_open(), self.tenancy.has_notice()) {
            (false, _) => SubscriptionState::Closed,
            (true, true) => SubscriptionState::Retiring,
            (true, false) => SubscriptionState::Open,
        }
    }

    fn settle(&mut self, frame: SettleFrame) {
        self.channel.settle(frame);
    }

    fn settle_together(&mut self, frames: &[SettleFrame]) {
        self.channel.settle_together(frames);
    }

    fn gathering_time(&self) -> Duration {
        self.channel.gathering_time()
    }

    fn poll_flushed(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        self.channel.poll_flushed(cx)
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, LastAcks> {
        let Self { channel, tenancy, .. } = *self;
        channel.close().inspect(|_| drop(tenancy)).boxed()
    }
}
