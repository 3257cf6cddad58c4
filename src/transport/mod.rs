//! The seam between policy and the wire. Reconnecting, retrying and draining stay above it, so the
//! memory broker exercises the same consumer as RabbitMQ does.

#[cfg(feature = "amqp")]
pub(crate) mod amqp;
mod config;
pub(crate) mod memory;
mod request;

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tower_rabbitmq_layers::Headers;

pub(crate) use self::{
    config::Config,
    request::{Confirm, Outstanding, PublishRequest, Target, Traffic, overdue, too_large},
};
use crate::{
    credentials::Credentials,
    secret::Secret,
    topology::{Declaration, QueueStatus, Removal},
    watched::Watched,
    wire::{BrokerVersion, Content, Error, Result},
};

pub(crate) const CONSUMER_PRIORITY: &str = "x-priority";

/// Which of a [`Broker`](crate::Broker)'s connections. They are two because a broker under an alarm
/// stops reading from a connection that publishes, acks included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionRole {
    /// Deliveries, acks and declarations.
    Consuming,
    /// Publishes and forwards.
    Publishing,
}

impl fmt::Display for ConnectionRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Consuming => "consuming",
            Self::Publishing => "publishing",
        })
    }
}

pub(crate) trait Transport: Send + Sync {
    fn virtual_host(&self) -> &str;

    /// Tries each address once. `credentials` take the place of those in the [`Config`].
    fn connect<'a>(
        &'a self,
        role: ConnectionRole,
        credentials: Option<&'a Credentials>,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>>>;
}

/// One connection, which never recovers. Dropping it releases it.
pub(crate) trait Connection: Send + Sync {
    fn status(&self) -> &Watched<Status>;

    fn version(&self) -> BrokerVersion {
        self.status().read(|status| status.version)
    }

    /// Whether the broker can refuse a request about this queue and keep the connection. RabbitMQ 3
    /// crashes while wording the refusal if the queue or its virtual host has a name beyond Latin-1.
    fn can_refuse(&self, _queue: &str) -> bool {
        true
    }

    /// The most bytes that a message's properties may take.
    fn frame_size(&self) -> usize;

    fn declare<'a>(&'a self, step: &'a Declaration) -> BoxFuture<'a, Result<()>>;

    /// Gives how many messages went with it. What is not there counts as removed, unless it is a
    /// queue to purge.
    fn remove<'a>(&'a self, removal: &'a Removal) -> BoxFuture<'a, Result<u32>>;

    /// Fails with `NotFound` if there is no such queue. Unlike a [status](Self::queue_status), it does
    /// not wait a minute for a classic queue whose node is down.
    fn find_queue<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<()>>;

    fn queue_status<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<QueueStatus>>;

    /// Fails with `NotFound` if there is no such exchange.
    fn find_exchange<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Fails with `AccessRefused` if the login may not publish to `exchange`. Nothing is stored.
    fn try_publishing<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Whether the queue is known to be classic. RabbitMQ logs the question as a channel error.
    fn is_classic<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>>;

    /// Whether the queue is a stream. RabbitMQ logs this question too. Not for a queue of which the
    /// broker [cannot refuse](Self::can_refuse) a request.
    fn is_stream<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>>;

    /// Replaces the secret of the login. A broker that refuses it closes the connection, and one
    /// that has blocked the connection does not answer until it lifts the block.
    fn update_secret<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>>;

    /// One round trip that changes nothing.
    fn ping(&self) -> BoxFuture<'_, Result<()>>;

    fn channel<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<Box<dyn Channel>>>;

    /// Sends a message that has passed [`Content::check`]. Those to one [`Target`] go in order.
    fn publish(&self, request: PublishRequest);

    /// Closes, within a bound of its own.
    fn close(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Status {
    pub(crate) blocked: Option<String>,
    pub(crate) lost: Option<Error>,
    pub(crate) version: BrokerVersion,
}

/// What a subscription asks for, beside its prefetch.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) is_exclusive: bool,
    pub(crate) arguments: Headers,
}

/// A channel that consumes one queue. Its tags count up from 1 without gaps, and mean nothing on
/// another channel. Dropping it hands back all that it holds.
pub(crate) trait Channel: Send {
    /// For all later subscriptions.
    fn set_terms(&mut self, terms: Terms);

    /// Subscribes. An open subscription is replaced: it ends only once the new one exists, so that an
    /// auto-delete queue is never without a consumer. Not for use while a cancel is unanswered.
    fn consume(&mut self, prefetch: u16);

    /// Unsubscribes. [`ChannelEvent::Cancelled`] follows the last delivery.
    fn cancel(&mut self);

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<ChannelEvent>;

    fn is_open(&self) -> bool;

    /// Queues a frame behind the earlier ones. A failure shows as [`ChannelEvent::Lost`].
    fn settle(&mut self, frame: SettleFrame);

    /// For frames that a close may soon follow. Those of one acknowledgement must be adjacent.
    fn settle_together(&mut self, frames: &[SettleFrame]) {
        frames.iter().for_each(|&frame| self.settle(frame));
    }

    /// How long the next such frames should gather, so that a close loses none of them.
    fn gathering_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Ready once every frame has been written, or never will be.
    fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Closes once the queue has taken the last frames, within a bound of its own.
    fn close(self: Box<Self>) -> BoxFuture<'static, LastAcks>;
}

/// What is known of a channel's acks once it has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LastAcks {
    PassedOn,
    InDoubt,
}

pub(crate) enum ChannelEvent {
    Subscribed,
    Delivery(RawDelivery),
    Cancelled,
    /// The subscription ended unasked. The channel may still take frames, and a cancel.
    Lost(Error),
}

pub(crate) struct RawDelivery {
    pub(crate) tag: u64,
    pub(crate) redelivered: bool,
    pub(crate) content: Box<Content>,
    /// What could not be read. The raw bytes of that part are in a header.
    pub(crate) defect: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Acknowledgement {
    Ack,
    Requeue,
    /// To the queue's own dead-letter exchange. Without one, the message is dropped.
    Reject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SettleFrame {
    pub(crate) tag: u64,
    /// Also every open tag below `tag`.
    pub(crate) multiple: bool,
    pub(crate) acknowledgement: Acknowledgement,
}

impl SettleFrame {
    /// AMQP reads the tag 0 as every open one.
    pub(crate) const REQUEUE_ALL: Self =
        Self { tag: 0, multiple: true, acknowledgement: Acknowledgement::Requeue };
}
