use std::{
    fmt,
    ops::Range,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream::BoxStream};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::{transport::ConnectionRole, wire::Error};

/// Whether the broker has blocked publishing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blocked {
    /// It has, for this reason.
    Yes(String),
    /// It has not. A connection hears of an alarm only once it publishes.
    No,
    /// There is no connection to ask.
    Unknown,
}

/// Something that happened to a connection or a subscription. Each is also logged.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Event {
    /// A connection was lost, and is being made again.
    #[non_exhaustive]
    Disconnected { role: ConnectionRole, cause: Error },
    /// A connection is back, with the declared topology. Health names any step that the broker refused.
    #[non_exhaustive]
    Reconnected { role: ConnectionRole },
    /// The broker refused a reconnect. Consumers and publishes fail with the cause, until a later
    /// attempt is [accepted](Self::Reconnected).
    #[non_exhaustive]
    Refused { role: ConnectionRole, cause: Error },
    /// The broker blocked publishing.
    #[non_exhaustive]
    Blocked { reason: String },
    /// The broker lifted the block.
    Unblocked,
    /// A consumer lost its subscription, and is making it again.
    #[non_exhaustive]
    SubscriptionLost { queue: String, cause: Error },
    /// A consumer has its subscription back.
    #[non_exhaustive]
    Resubscribed { queue: String },
    /// Retention removed these offsets of a stream before its reader came to them.
    #[non_exhaustive]
    OffsetsMissed { stream: String, reader: String, offsets: Range<u64> },
}

#[derive(Clone, Debug)]
pub(crate) struct Announcer(broadcast::Sender<Event>);

impl Announcer {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(256))
    }

    pub(crate) fn announce(&self, event: Event) {
        match &event {
            Event::Disconnected { role, cause } => {
                tracing::warn!(%role, %cause, "connection lost; reconnecting")
            }
            Event::Reconnected { role } => tracing::info!(%role, "reconnected"),
            Event::Refused { role, cause } => {
                tracing::error!(%role, %cause, "the broker refused to reconnect")
            }
            Event::Blocked { reason } => {
                tracing::warn!(reason, "the broker has blocked publishing")
            }
            Event::Unblocked => tracing::info!("the broker has unblocked publishing"),
            Event::SubscriptionLost { queue, cause } => {
                tracing::warn!(queue, %cause, "subscription lost")
            }
            Event::Resubscribed { queue } => tracing::info!(queue, "subscribed again"),
            Event::OffsetsMissed { stream, reader, offsets } => {
                tracing::error!(
                    queue = stream,
                    reader,
                    ?offsets,
                    "retention removed unread offsets"
                )
            }
        }
        let _ = self.0.send(event);
    }

    pub(crate) fn listen(&self) -> Events {
        let events = futures_util::stream::unfold(self.0.subscribe(), |mut events| async {
            loop {
                match events.recv().await {
                    Ok(event) => return Some((event, events)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        Events(events.fuse().boxed())
    }
}

/// A stream of [`Event`]s. A reader that falls 256 behind misses the oldest.
#[must_use]
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event, or `None` once the broker has been dropped. Dropping it loses no event.
    pub async fn recv(&mut self) -> Option<Event> {
        self.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
