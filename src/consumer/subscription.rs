//! What the engine needs of a queue or a stream: deliveries, and a way to say that one is finished.

use std::{
    fmt,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tower_rabbitmq_layers::Message;

use super::{
    Context,
    state::{holdings::CancelCost, returns::Returns},
};
use crate::{
    transport::{LastAcks, SettleFrame},
    wire::{Error, Result},
};

/// Makes one subscription after another, for as long as the consumer runs.
pub(super) trait Subscriber: fmt::Debug + Send + Sync {
    /// `again` if an earlier one has begun to deliver. It is safe to drop at any await.
    fn open<'a>(
        &'a self,
        context: &'a Arc<Context>,
        again: bool,
    ) -> BoxFuture<'a, Result<Box<dyn Subscription>>>;

    /// `failure` has ended the consumer. Gives whether that triggers the shared shutdown.
    fn note_failure(&self, context: &Context, _failure: &Error) -> bool {
        context.options.drains_others
    }
}

/// A channel on a queue, or a term of a stream's lease. Its tags rise, and mean nothing to another.
/// What is unsettled when it ends will be delivered again.
pub(super) trait Subscription: Send {
    fn returns(&self) -> Returns;

    fn cancel_cost(&self) -> CancelCost;

    /// Asks for deliveries, up to `prefetch` unsettled ones. [`Event::Subscribed`] follows.
    fn consume(&mut self, prefetch: u16);

    /// Asks for no more. [`Event::Cancelled`] follows the last.
    fn cancel(&mut self);

    /// The task is also woken when the [`state`](Self::state) changes.
    fn poll_event(&mut self, cx: &mut task::Context<'_>) -> Poll<Event>;

    fn state(&self) -> SubscriptionState;

    fn settle(&mut self, frame: SettleFrame);

    /// For frames that a close may soon follow.
    fn settle_together(&mut self, frames: &[SettleFrame]) {
        frames.iter().for_each(|&frame| self.settle(frame));
    }

    /// How long the next such frames should gather, so that a close loses none of them.
    fn gathering_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Ready once every frame has left the process, or never will.
    fn poll_flushed(&mut self, _: &mut task::Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Whether only its close lets another replica have its messages, which should then wait for
    /// the handlers that still run.
    fn closes_after_its_handlers(&self) -> bool {
        false
    }

    /// Within a bound of its own.
    fn close(self: Box<Self>) -> BoxFuture<'static, LastAcks>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SubscriptionState {
    Open,
    /// Nothing may start for now.
    Suspended,
    /// Nothing may start, and it should be closed once what has started is settled.
    Retiring,
    /// It takes no more frames.
    Closed,
}

pub(super) enum Event {
    Subscribed,
    Delivery(Arrival),
    Cancelled,
    /// It has ended unasked, and another may do better.
    Lost(Error),
    /// The consumer cannot go on.
    Failed(Error),
}

pub(super) struct Arrival {
    pub(super) tag: u64,
    pub(super) message: Message,
    /// How often the broker has had this very copy back.
    pub(super) returns: u32,
    /// Those of them that are [known](super::clean_returns) to have been no crashes.
    pub(super) clean_returns: u32,
    /// What could not be read of it.
    pub(super) defect: Option<String>,
}
