//! A subscription to a queue, which is one channel.

mod opening;
mod receive;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;
use tower_rabbitmq_layers::driver::CHANNEL_CLOSE;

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
            Ok(Box::new(QueueSubscription {
                context,
                channel,
                reception,
                tenancy,
                is_subscribed: false,
                was_lost: false,
            }) as _)
        })
    }
}

struct QueueSubscription {
    context: Arc<Context>,
    channel: Box<dyn Channel>,
    reception: Reception,
    tenancy: Tenancy,
    /// From a subscribe until the answer to a cancel.
    is_subscribed: bool,
    was_lost: bool,
}

impl Subscription for QueueSubscription {
    fn returns(&self) -> Returns {
        self.reception.returns()
    }

    fn cancel_cost(&self) -> CancelCost {
        self.context.control.cancel_cost()
    }

    fn consume(&mut self, prefetch: u16) {
        self.is_subscribed = true;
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
            ChannelEvent::Cancelled => {
                self.is_subscribed = false;
                Event::Cancelled
            }
            ChannelEvent::Lost(cause) => {
                self.was_lost = true;
                Event::Lost(cause)
            }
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
        let Self { channel, tenancy, is_subscribed, was_lost, .. } = *self;
        let closing = if was_lost && channel.is_open() {
            requeue_all_and_close(channel, is_subscribed).boxed()
        } else {
            channel.close()
        };
        closing.inspect(|_| drop(tenancy)).boxed()
    }
}

/// From RabbitMQ 4.3 on, a consumer timeout ends only the subscription. There a close counts against
/// the delivery limit of all that the channel holds, and a requeue does not.
async fn requeue_all_and_close(mut channel: Box<dyn Channel>, is_subscribed: bool) -> LastAcks {
    // The subscription that ended may have been replaced, and the new one would get it all again.
    if is_subscribed {
        channel.cancel();
        let answer = async {
            while channel.is_open()
                && !matches!(poll_fn(|cx| channel.poll_event(cx)).await, ChannelEvent::Cancelled)
            {
            }
        };
        let _ = timeout(CHANNEL_CLOSE, answer).await;
    }
    channel.settle(SettleFrame::REQUEUE_ALL);
    channel.close().await
}
