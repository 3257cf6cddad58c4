//! The request: a delivery, as layers and handlers see it.

mod adoption;
mod builder;
mod envelope;
mod header_value;
mod headers;
mod notices;
mod progress;
mod properties;
mod redaction;
mod source;

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8},
    },
    time::SystemTime,
};

use bytes::Bytes;
use http::Extensions;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

pub(crate) use self::progress::Progress;
use self::{adoption::Adopted, notices::Notices, redaction::Redactions};
pub use self::{
    builder::MessageBuilder,
    envelope::Envelope,
    header_value::HeaderValue,
    headers::Headers,
    properties::Properties,
    source::{Degradation, Source},
};
use crate::{format::names, settle::Settlement};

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
    /// Set where the header does not tell the truth.
    pub(crate) delivery_count: Option<u32>,
    is_stand_in: bool,
    is_provisional: bool,
}

/// The delivery as it arrived, which is what the consumer forwards.
struct Delivery {
    exchange: String,
    routing_key: String,
    redelivered: bool,
    properties: Properties,
    body: Bytes,
    source: Source,
    /// Boxed, since most deliveries have none.
    adopted: OnceLock<Box<Adopted>>,
    fallback_id: OnceLock<String>,
    fallback_first_seen: OnceLock<SystemTime>,
    /// A [`Progress`].
    progress: AtomicU8,
    expects_retries: AtomicBool,
    redactions: Mutex<Redactions>,
    notices: Mutex<Notices>,
    settlement: SetOnce<Settlement>,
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
        self.mark_unstarted();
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

    /// The AMQP properties: as they arrived, unless a layer further out has changed them.
    pub fn properties(&self) -> &Properties {
        self.envelope.properties()
    }

    /// Changes the headers and properties for the services further in, whose
    /// [envelope](Self::envelope) follows them in all but the attempt. A retried, dead-lettered or
    /// parked copy still has those that arrived.
    pub fn properties_mut(&mut self) -> &mut Properties {
        let Envelope { delivery, replaced_properties, .. } = &mut self.envelope;
        Arc::make_mut(replaced_properties.get_or_insert_with(|| delivery.properties.clone().into()))
    }

    /// Whether the broker has delivered it before, since it was published or last retried.
    pub fn redelivered(&self) -> bool {
        self.delivery().redelivered
    }

    /// How often it has come back to its queue unsettled, as after a crash or a lost connection.
    pub fn delivery_count(&self) -> u32 {
        match self.delivery_count {
            Some(count) => count,
            // On a first delivery the header is the publisher's, not the broker's.
            None if self.redelivered() => self.envelope.count(names::DELIVERY_COUNT, 0),
            None => 0,
        }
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

    pub(crate) fn as_arrived(&self) -> Self {
        let mut arrived = self.clone();
        arrived.replaced_body = None;
        arrived.envelope.replaced_properties = None;
        arrived
    }

    pub(crate) fn route(&self) -> (&str, &str) {
        (&self.delivery().exchange, &self.delivery().routing_key)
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
