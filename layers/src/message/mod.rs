//! The request: a delivery, as layers and handlers see it.

mod builder;
mod envelope;
mod headers;
mod properties;
pub(crate) mod source;

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use bytes::Bytes;
use http::Extensions;
use tokio::sync::SetOnce;

pub use self::{
    builder::MessageBuilder,
    envelope::Envelope,
    headers::{HeaderValue, Headers},
    properties::Properties,
    source::{Degradation, Source},
};
use crate::format::names;

/// One delivery: the request of a stack. A clone shares the body and the properties.
///
/// ```
/// # use tower_rabbitmq_layers::Message;
/// let message = Message::builder().body(r#"{"id":7}"#).attempt(2).build();
/// assert_eq!(message.envelope().attempt(), 2);
/// ```
#[derive(Clone)]
pub struct Message {
    envelope: Envelope,
    replaced_body: Option<Arc<Bytes>>,
    extensions: Option<Arc<Extensions>>,
    is_husk: bool,
    pub(crate) inside_retry_layer: bool,
}

/// The delivery as it arrived, which is what the consumer forwards.
struct Delivery {
    exchange: String,
    routing_key: String,
    redelivered: bool,
    properties: Properties,
    body: Bytes,
    source: Source,
    fallback_id: OnceLock<String>,
    fallback_first_seen: OnceLock<SystemTime>,
    started: AtomicBool,
    settled: SetOnce<()>,
}

impl Message {
    /// Starts a message for a test.
    pub fn builder() -> MessageBuilder {
        MessageBuilder::default()
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        self.replaced_body.as_deref().unwrap_or(&self.delivery().body)
    }

    /// Replaces the body for the services further in, say after decrypting it. A retried,
    /// dead-lettered or parked copy still has the body that arrived.
    pub fn set_body(&mut self, body: impl Into<Bytes>) {
        self.replaced_body = Some(Arc::new(body.into()));
    }

    /// The id, type, attempt and first route.
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Readies the message for another run in place: the services further in see this attempt, and
    /// it counts as not yet [started](Self::try_start).
    pub fn rerun_as(&mut self, attempt: u32) {
        self.delivery().started.store(false, Ordering::Release);
        self.envelope.attempt = attempt.max(1);
    }

    /// The application's header under `name`. Reserved ones are in the [`envelope`](Self::envelope).
    pub fn header(&self, name: &str) -> Option<&HeaderValue> {
        self.envelope.header(name).filter(|_| !names::is_reserved(name))
    }

    /// The application's headers: all but those under `x-acemq-` and `tower-rabbitmq-`.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &HeaderValue)> {
        self.properties().headers.iter().filter(|(name, _)| !names::is_reserved(name))
    }

    /// The AMQP properties as they arrived.
    pub fn properties(&self) -> &Properties {
        &self.delivery().properties
    }

    /// Whether the broker has delivered this copy before.
    pub fn redelivered(&self) -> bool {
        self.delivery().redelivered
    }

    /// How often a quorum queue has had this copy back. Other queues do not count, and give 0.
    pub fn delivery_count(&self) -> u32 {
        // On a first delivery the header is the publisher's, not the broker's.
        if self.redelivered() { self.envelope.count(names::DELIVERY_COUNT, 0) } else { 0 }
    }

    /// The value of type `T` that a layer further out attached.
    pub fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.extensions.as_ref()?.get()
    }

    /// Attaches a value for the services further in, replacing any of the same type.
    pub fn insert_extension<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        Arc::make_mut(self.extensions.get_or_insert_default()).insert(value);
    }

    /// The consumer: its queue, prefetch and shutdown.
    pub fn source(&self) -> &Source {
        &self.delivery().source
    }

    /// Claims the start of the work on this message. If this is false, the drain has begun or the
    /// delivery's channel is gone, and the answer should be [`Outcome::requeue`](crate::Outcome::requeue).
    ///
    /// [`handler`](crate::handler()) calls this. Call it in a service of your own that ends a stack:
    /// once one message of a consumer has been started this way, a timeout on a message that has
    /// not counts as queueing, and costs no attempt.
    #[must_use]
    pub fn try_start(&self) -> bool {
        self.source().marks_starts().set();
        let may_start = !self.is_withdrawn();
        if may_start {
            self.delivery().started.store(true, Ordering::Release);
        }
        may_start
    }

    /// Whether work on this message should no longer begin: the drain has, or it is [settled](Self::settled).
    pub fn is_withdrawn(&self) -> bool {
        self.is_husk
            || self.delivery().settled.initialized()
            || self.source().shutdown().is_draining()
    }

    /// Resolves when [`is_withdrawn`](Self::is_withdrawn) turns true. A layer that waits before it
    /// calls the inner service should also wait on this. Dropping it has no effect.
    pub async fn withdrawn(&self) {
        tokio::select! {
            biased;
            () = self.source().shutdown().draining() => {}
            () = self.settled() => {}
        }
    }

    /// Resolves when the consumer is done with this delivery: it was acked or handed back, or its
    /// channel died and the broker has it again. Dropping it has no effect.
    pub async fn settled(&self) {
        self.delivery().settled.wait().await;
    }

    /// The message with no body, and withdrawn.
    pub(crate) fn into_husk(mut self) -> Self {
        self.set_body(Bytes::new());
        self.is_husk = true;
        self
    }

    pub(crate) fn mark_settled(&self) {
        let _ = self.delivery().settled.set(());
    }

    pub(crate) fn has_started(&self) -> bool {
        self.delivery().started.load(Ordering::Acquire)
    }

    fn delivery(&self) -> &Delivery {
        &self.envelope.delivery
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("queue", &self.source().queue())
            .field("envelope", &self.envelope)
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}
