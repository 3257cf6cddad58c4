//! A subscription to a queue, which is one channel.

mod opening;
mod receive;
mod turn;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, timeout};
use tower_rabbitmq_layers::driver::CHANNEL_CLOSE;

use self::{receive::Reception, turn::Company};
use super::{
    Context,
    clean_returns::read_note,
    state::{holdings::CancelCost, returns::Returns, suspects::SUSPECT},
    subscription::{Event, Subscriber, Subscription, SubscriptionState},
};
use crate::{
    link::Tenancy,
    transport::{Channel, ChannelEvent, LastAcks, RawDelivery, SettleFrame},
    wire::Result,
};

/// What one close has returned comes within this time, so one look at the note serves for all of it.
const NOTE_IS_FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct QueueSubscriber;

impl Subscriber for QueueSubscriber {
    fn open<'a>(
        &'a self,
        context: &'a Arc<Context>,
        mut again: bool,
    ) -> BoxFuture<'a, Result<Box<dyn Subscription>>> {
        Box::pin(async move {
            loop {
                let tenancy = context.broker.consuming().tenancy().await;
                let channel = opening::open_channel(context, again).await?;
                let company = if turn::is_needed(context) {
                    turn::take(context, again).await?
                } else {
                    Some(Company::Unchecked)
                };
                if let Some(company) = company {
                    return Ok(
                        Box::new(QueueSubscription::new(context, channel, tenancy, company)) as _,
                    );
                }
                drop((channel, tenancy));
                turn::stand_by(context).await?;
                again = true;
            }
        })
    }
}

struct QueueSubscription {
    context: Arc<Context>,
    channel: Box<dyn Channel>,
    reception: Reception,
    tenancy: Tenancy,
    company: Company,
    /// A delivery whose count depends on the note that is being read. Later events wait behind it.
    awaiting_note: Option<(RawDelivery, BoxFuture<'static, ()>)>,
    note_read_at: Option<Instant>,
    /// From a subscribe until the answer to a cancel.
    is_subscribed: bool,
    /// Whether the broker has answered a subscribe.
    has_subscribed: bool,
    has_received: bool,
    was_lost: bool,
}

impl QueueSubscription {
    fn new(
        context: &Arc<Context>,
        channel: Box<dyn Channel>,
        tenancy: Tenancy,
        company: Company,
    ) -> Self {
        Self {
            context: context.clone(),
            reception: Reception::new(context.clone()),
            channel,
            tenancy,
            company,
            awaiting_note: None,
            note_read_at: None,
            is_subscribed: false,
            has_subscribed: false,
            has_received: false,
            was_lost: false,
        }
    }

    fn poll_channel(&mut self, cx: &mut task::Context<'_>) -> Poll<ChannelEvent> {
        loop {
            if let Some((_, reading)) = &mut self.awaiting_note {
                ready!(reading.poll_unpin(cx));
                self.note_read_at = Some(Instant::now());
            }
            if let Some((delivery, _)) = self.awaiting_note.take() {
                return Poll::Ready(ChannelEvent::Delivery(delivery));
            }
            match ready!(self.channel.poll_event(cx)) {
                ChannelEvent::Delivery(delivery)
                    if self.reception.returns_of(&delivery) >= SUSPECT
                        && self.note_read_at.is_none_or(|at| at.elapsed() >= NOTE_IS_FRESH_FOR) =>
                {
                    self.awaiting_note = Some((delivery, read_note(self.context.clone()).boxed()));
                }
                event => return Poll::Ready(event),
            }
        }
    }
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
        let Poll::Ready(event) = self.poll_channel(cx) else {
            self.tenancy.poll_notice(cx);
            if !self.has_subscribed {
                return Poll::Pending;
            }
            let has_received = self.has_received || self.awaiting_note.is_some();
            return self.company.poll_check(&self.context, has_received, cx);
        };
        Poll::Ready(match event {
            ChannelEvent::Delivery(delivery) => {
                self.has_received = true;
                Event::Delivery(self.reception.receive(delivery))
            }
            ChannelEvent::Subscribed => {
                self.has_subscribed = true;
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
            (true, false) if self.company.is_in_doubt(&self.context) => {
                SubscriptionState::Suspended
            }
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
        let Self { channel, tenancy, company, is_subscribed, was_lost, .. } = *self;
        let closing = if was_lost && channel.is_open() {
            requeue_all_and_close(channel, is_subscribed).boxed()
        } else {
            channel.close()
        };
        closing.inspect(|_| drop((tenancy, company))).boxed()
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
