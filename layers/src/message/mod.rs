//! The request: a delivery, as layers and handlers see it.

mod adoption;
mod attempt;
mod builder;
mod envelope;
pub(crate) mod interrupted;
mod redaction;
mod source;

use std::{
    any::Any,
    fmt,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use bytes::Bytes;
use http::Extensions;
use parking_lot::Mutex;
use tokio::{sync::SetOnce, time::Instant};

use self::{adoption::Adopted, attempt::Attempt, redaction::Secrecy};
pub(crate) use self::{
    attempt::{AttemptState, Rerun},
    redaction::Redactions,
};
pub use self::{
    builder::MessageBuilder,
    envelope::Envelope,
    source::{Degradation, Observation, Observer, Source},
};
use crate::{
    HeaderValue, Properties,
    format::{hash_of, is_derived_id, names},
    verdict::Settlement,
};

tokio::task_local! {
    /// The message whose stack this task runs.
    pub(crate) static CURRENT: Message;
}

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
    /// When its time to live ends, if it has one and has not run yet.
    pub(crate) expires_at: Option<Instant>,
    pub(crate) trail: Trail,
    is_stand_in: bool,
}

/// What this clone of a message has passed on its way in.
#[derive(Clone, Copy, Default)]
pub(crate) struct Trail {
    /// A bit for each [kind](crate::placement::Kind) of layer.
    pub(crate) layers: u16,
    /// How many of the delivery's [hooks](crate::hooks) were added further out.
    pub(crate) hooks: usize,
}

/// What all clones of a message share: the delivery as it arrived, and what layers have recorded of it.
struct Delivery {
    exchange: String,
    routing_key: String,
    redelivered: bool,
    properties: Properties,
    body: Bytes,
    source: Source,
    fallback_id: OnceLock<String>,
    fallback_first_seen: OnceLock<SystemTime>,
    attempt: Attempt,
    /// Boxed, since most deliveries have none.
    adopted: OnceLock<Box<Adopted>>,
    secrecy: Mutex<Secrecy>,
    /// Of a type that is not named here, since hooks take outcomes, which are made from messages.
    hooks: OnceLock<Box<dyn Any + Send + Sync>>,
    settlement: SetOnce<Settlement>,
}

impl Message {
    /// Starts a message for a test.
    pub fn builder() -> MessageBuilder {
        MessageBuilder::default()
    }

    /// The message that this task handles, as the consumer passed it in. It is also set while the
    /// consumer asks for readiness on behalf of a delivery that has had to wait.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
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

    /// A hash that is the same for each delivery of this message to this consumer, and for no other message.
    ///
    /// An id does not tell that alone, since producers give several events the id of one order. So it also
    /// covers the virtual host, the [scope](Source::scope), the type and the [content](Self::adopt_content_hash).
    /// An id that this library derived is unique by itself, and there the content is left out, since a
    /// second run of its handler may have written another.
    pub fn fingerprint(&self) -> u128 {
        let (arrived, source) = (self.as_arrived(), self.source());
        let (envelope, kind) = (&arrived.envelope, arrived.properties().kind.as_deref());
        let content = match envelope.causation_id() {
            Some(cause) if is_derived_id(envelope.id(), cause) => 0,
            _ => self.adopted_content_hash().unwrap_or_else(|| hash_of(0, &[arrived.body()])),
        };
        let names = [
            source.virtual_host(),
            source.scope(),
            envelope.id(),
            envelope.message_type(),
            kind.unwrap_or_default(),
        ];
        hash_of(content, &names.map(str::as_bytes))
    }

    /// Not from the envelope's id, which is random if none came, and which a layer may adopt.
    pub(crate) fn likeness(&self) -> u64 {
        let arrived = self.as_arrived();
        hash_of(0, &[arrived.sent_id().unwrap_or_default().as_bytes(), arrived.body()]) as u64
    }

    fn sent_id(&self) -> Option<&str> {
        let header = self.properties().headers.text(names::ID);
        header.or(self.properties().message_id.as_deref())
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

    /// Resolves when the consumer is done with this delivery, and says how it ended. Dropping it has
    /// no effect.
    ///
    /// That is only after the stack has answered, so await it in a task of its own.
    pub async fn settlement(&self) -> Settlement {
        *self.delivery().settlement.wait().await
    }

    /// Only the first call counts.
    pub(crate) fn set_settlement(&self, settlement: Settlement) {
        let _ = self.delivery().settlement.set(settlement);
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.delivery().settlement.initialized()
    }

    pub(crate) fn hooks(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.delivery().hooks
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
