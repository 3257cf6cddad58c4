//! A message to publish, through a publisher or as part of an outcome.

mod delay;
pub(crate) mod seal;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tokio::sync::OnceCell;
use uuid::Uuid;

use self::seal::Sealing;
use crate::{
    Contract, Encode, HeaderValue, Message, Properties, PublishError, PublishErrorKind,
    format::{
        PERSISTENT, derived_id, epoch_millis, hash_of, limits, names, new_id, now, partition, trace,
    },
};

/// A message to publish. It has its id from the start, so sending a clone again makes a duplicate
/// that consumers can recognise.
///
/// Its envelope is in headers. The standard properties `message_id`, `type`, `correlation_id` and
/// `timestamp` repeat it for other consumers, where the value fits a property's 255 bytes.
///
/// One that is made inside a handler carries on the handled message's correlation, causation and
/// trace. A mistake in building it shows when it is sent, as [`PublishErrorKind::Invalid`].
///
/// ```
/// # use tower_rabbitmq_layers::{Json, Outgoing};
/// let placed = Outgoing::to_exchange("shop", "order.placed", Json(&[7, 8])).header("tenant", "north");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Outgoing {
    exchange: String,
    routing_key: String,
    /// Boxed, since each builder method and each future of a publish moves the message.
    properties: Box<Properties>,
    body: Bytes,
    is_mandatory: bool,
    order_key: Option<Arc<str>>,
    is_raw: bool,
    is_addressed: bool,
    due: Option<SystemTime>,
    /// The random id that it was made with. `None` for a raw message.
    default_id: Option<Uuid>,
    /// For one that is [shared](Self::shared): set once a clone has been confirmed.
    confirmed: Option<Arc<OnceCell<()>>>,
    sealing: Sealing,
    mistake: Option<PublishError>,
}

impl Outgoing {
    /// A message straight to `queue`.
    pub fn to_queue(queue: impl Into<String>, body: impl Encode) -> Self {
        Self::to_exchange("", queue, body)
    }

    /// A message to `exchange`. Its type is the routing key, unless the body is a [`Contract`] or you
    /// [set](Self::message_type) one.
    pub fn to_exchange(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        body: impl Encode,
    ) -> Self {
        let mut this = Self::raw(exchange, routing_key, Properties::default(), Bytes::new());
        this.properties.content_type = Some(body.content_type().to_owned());
        let contract = body.contract();
        match body.encode() {
            Ok(body) => this.body = body,
            Err(error) => this.mistake = Some(PublishError::unencodable(&*error)),
        }

        let first_seen = epoch_millis(now());
        let default_type = if this.routing_key.is_empty() { "message" } else { &this.routing_key };
        let default_id = new_id();
        this.default_id = Some(default_id);
        this.is_raw = false;
        add_envelope(&mut this.properties, default_id, default_type, first_seen);
        if let Some((message_type, version)) = contract {
            this = this.message_type(message_type).version(version);
        }
        if let Some(cause) = Message::current() {
            this = this.caused_by(&cause);
        }
        trace::inject_current(&mut this.properties.headers);
        this
    }

    /// A typed message to `exchange`, with its type as the routing key.
    pub fn event<T: Contract>(exchange: impl Into<String>, event: T) -> Self {
        Self::to_exchange(exchange, T::TYPE, event)
    }

    /// A handler's value: a message that a layer further out [addresses](Self::set_address), as the
    /// reply or as the next hop of a routing slip. A handler that returns `Json(value)` makes one.
    /// Return one yourself to give the value headers or a type, or to use another codec.
    ///
    /// It is among the outcome's [publishes](crate::Outcome::publishes) from the start, so a layer
    /// that encodes bodies covers it wherever that layer stands.
    pub fn unaddressed(body: impl Encode) -> Self {
        Self { is_addressed: false, ..Self::to_exchange("", "", body) }
    }

    /// A message with exactly these properties: no envelope is added, and it is persistent only if
    /// they say so.
    pub fn raw(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        properties: Properties,
        body: impl Into<Bytes>,
    ) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            properties: Box::new(properties),
            body: body.into(),
            is_mandatory: true,
            order_key: None,
            is_raw: true,
            is_addressed: true,
            due: None,
            default_id: None,
            confirmed: None,
            sealing: Sealing::ambient(),
            mistake: None,
        }
    }

    /// Sets the id, which is what deduplication goes by. The default is a new UUID.
    pub fn id(mut self, id: impl ToString) -> Self {
        let id = id.to_string();
        let headers = &self.properties.headers;
        if headers.get(names::CORRELATION) == headers.get(names::ID) {
            self = self.set(names::CORRELATION, id.as_str());
        }
        self.properties.headers.insert(names::ID, id.as_str());
        self.properties.message_id = Some(id);
        self.unless_empty(names::ID)
    }

    /// Sets the type that routers go by.
    pub fn message_type(self, message_type: impl Into<String>) -> Self {
        self.set(names::TYPE, message_type.into()).unless_empty(names::TYPE)
    }

    /// Sets the version of the body's schema. The default is 1.
    pub fn version(self, version: u16) -> Self {
        self.set(names::VERSION, i32::from(version.max(1)))
    }

    /// Sets the id of the conversation. The default is the cause's, or else the message's own id.
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        self.set(names::CORRELATION, id.into()).unless_empty(names::CORRELATION)
    }

    /// Sets the id of the message that led to this one. [`caused_by`](Self::caused_by) sets it too.
    pub fn causation_id(self, id: impl Into<String>) -> Self {
        self.set(names::CAUSATION, id.into()).unless_empty(names::CAUSATION)
    }

    /// Carries on the correlation, causation, trace and [encryption](Self::plaintext) of `cause`. Needed only outside its
    /// handler's own task: in a task that the handler spawned, or in a batch.
    pub fn caused_by(mut self, cause: &Message) -> Self {
        self.seal_like(cause);
        trace::copy(&cause.properties().headers, &mut self.properties.headers);
        self.set(names::CAUSATION, cause.envelope().id())
            .correlation_id(cause.envelope().correlation_id())
    }

    /// Sets an application header. Names under `x-acemq-` and `tower-rabbitmq-` are reserved.
    pub fn header(self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        let name = name.as_ref();
        if names::is_reserved(name) {
            return self.invalid(format_args!("the header name {name:?} is reserved"));
        }
        let this = self.set(name, value);
        match this.order_key.clone().filter(|_| name == partition::MORE_ROUTING_KEYS) {
            Some(key) => this.ordered_by(key),
            None => this,
        }
    }

    /// Sets the priority, for a queue that has priorities.
    pub fn priority(mut self, priority: u8) -> Self {
        self.properties.priority = Some(priority);
        self
    }

    /// Lets the message expire if it waits this long for its first delivery.
    pub fn time_to_live(mut self, time_to_live: Duration) -> Self {
        self.properties.expiration = Some(time_to_live.as_millis().to_string());
        self
    }

    /// Whether it is an error if no queue takes the message, as it is by default. Turn that off for
    /// an event that may have no subscriber, or a reply whose caller may have gone. A missing exchange
    /// is an error either way.
    pub fn mandatory(mut self, is_mandatory: bool) -> Self {
        self.is_mandatory = is_mandatory;
        self
    }

    /// Keeps it in order with the other messages that have this `key`, such as the id of an order. A
    /// partitioned queue gives them all to one partition, and an outbox publishes it only after the earlier
    /// ones. The key is not sent, but its CRC-32 is, in a header.
    pub fn ordered_by(mut self, key: impl ToString) -> Self {
        let key = key.to_string();
        partition::mark(&mut self.properties.headers, &key);
        self.order_key = Some(key.into());
        self
    }

    /// The key that it is [ordered by](Self::ordered_by).
    pub fn order_key(&self) -> Option<&str> {
        self.order_key.as_deref()
    }

    /// Makes it one publish, however many outcomes [carry](crate::Outcome::and_publish) a clone of it.
    /// Each of their deliveries is acked only once it is confirmed. It keeps the id that it has.
    pub fn shared(mut self) -> Self {
        self.confirmed.get_or_insert_default();
        self
    }

    pub(crate) fn confirmed(&self) -> Option<&OnceCell<()>> {
        self.confirmed.as_deref()
    }

    pub(crate) fn is_raw(&self) -> bool {
        self.is_raw
    }

    /// Whether it is sent as [mandatory](Self::mandatory). A [delayed](Self::delay) one always is,
    /// since the delay queues must take it, and carries your choice with it to its target.
    pub fn is_mandatory(&self) -> bool {
        self.is_mandatory || self.due.is_some()
    }

    /// The exchange. It is empty for a message straight to a queue.
    pub fn exchange(&self) -> &str {
        &self.exchange
    }

    /// The routing key, which for a message straight to a queue is that queue's name.
    pub fn routing_key(&self) -> &str {
        &self.routing_key
    }

    /// Whether it has somewhere to go, as all have but an [unaddressed](Self::unaddressed) one.
    pub fn is_addressed(&self) -> bool {
        self.is_addressed
    }

    /// Replaces the exchange and the routing key. The type and the other properties stay as they are.
    pub fn set_address(&mut self, exchange: impl Into<String>, routing_key: impl Into<String>) {
        self.exchange = exchange.into();
        self.routing_key = routing_key.into();
        self.is_addressed = true;
    }

    /// The properties, with every header.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// The properties, to change. Reserved headers can be set here.
    pub fn properties_mut(&mut self) -> &mut Properties {
        &mut self.properties
    }

    /// The encoded body.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Replaces the body, say after compressing it. The properties stay as they are.
    pub fn set_body(&mut self, body: impl Into<Bytes>) {
        self.body = body.into();
    }

    /// The first mistake that was made in building it, which sending it would give.
    pub fn mistake(&self) -> Option<&PublishError> {
        static NO_ADDRESS: LazyLock<PublishError> = LazyLock::new(|| {
            let why = "the handler's value has nowhere to go: the stack needs a ReplyLayer or a SlipLayer";
            PublishError::new(PublishErrorKind::Invalid, why)
        });
        self.mistake.as_ref().or_else(|| (!self.is_addressed).then(|| &*NO_ADDRESS))
    }

    /// The exchange, routing key, properties and body, to store and give to [`raw`](Self::raw) later.
    /// Store [`is_mandatory`](Self::is_mandatory) with them. Those of a [delayed](Self::delay) message
    /// lead to the delay queues, and have its target and its due time in headers.
    ///
    /// # Errors
    /// If a mistake was made in building it, or AMQP cannot carry one of its names or headers.
    pub fn into_parts(self) -> Result<(String, String, Properties, Bytes), PublishError> {
        let sent = self.into_sent();
        sent.mistake().cloned().map_or(Ok(()), Err)?;
        limits::check(&sent.exchange, &sent.routing_key, &sent.properties, usize::MAX)?;
        Ok((sent.exchange, sent.routing_key, *sent.properties, sent.body))
    }

    pub(crate) fn into_sent(mut self) -> Self {
        self.seal();
        self.addressed_to_the_relay()
    }

    /// Makes it the same message in every run of `cause`, which has that `fingerprint`. `place` tells it from
    /// the others of that run.
    pub(crate) fn derived_from(mut self, cause: &Message, fingerprint: u128, place: &str) -> Self {
        // A raw message has no envelope to fill in.
        let Some(default_id) = self.default_id.take() else { return self };
        let headers = &self.properties.headers;
        let has_default_id = headers.text(names::ID) == Some(&default_id.to_string());
        let chosen_correlation = headers
            .get(names::CORRELATION)
            .filter(|&correlation| Some(correlation) != headers.get(names::ID))
            .cloned();

        // A batch function runs outside any one message's task, so it could not know the cause.
        if !headers.contains_key(names::CAUSATION) {
            self = self.caused_by(cause);
            if let Some(correlation) = chosen_correlation {
                self = self.set(names::CORRELATION, correlation);
            }
        }
        // An id from one of its causes would be the same for another set of them.
        if !has_default_id || self.confirmed.is_some() {
            return self;
        }
        let hash =
            hash_of(fingerprint, &[place, &self.exchange, &self.routing_key].map(str::as_bytes));
        let causation = self.properties.headers.text(names::CAUSATION);
        let id = derived_id(hash, causation.unwrap_or_default());
        self.id(id)
    }

    /// Sets a header, and the standard property that repeats it, unless the user has changed that.
    fn set(mut self, name: &str, value: impl Into<HeaderValue>) -> Self {
        let Properties { headers, kind, correlation_id, .. } = &mut *self.properties;
        let before = headers.insert(name, value);
        let property = match name {
            names::TYPE => kind,
            names::CORRELATION => correlation_id,
            _ => return self,
        };
        if !self.is_raw && property.as_deref() == as_property(before.as_ref()) {
            *property = as_property(headers.get(name)).map(str::to_owned);
        }
        self
    }

    fn unless_empty(self, name: &str) -> Self {
        let is_empty = self.properties.headers.text(name) == Some("");
        if is_empty { self.invalid(format_args!("{name} is empty")) } else { self }
    }

    fn invalid(mut self, why: impl std::fmt::Display) -> Self {
        self.mistake.get_or_insert_with(|| PublishError::new(PublishErrorKind::Invalid, why));
        self
    }
}

/// A body or a header's value may be a secret.
impl fmt::Debug for Outgoing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .field("id", &self.properties.message_id)
            .field("body_len", &self.body.len())
            .field("mistake", &self.mistake.as_ref().map(PublishError::kind))
            .finish_non_exhaustive()
    }
}

fn add_envelope(properties: &mut Properties, id: Uuid, message_type: &str, first_seen: i64) {
    let id = String::from(id);
    let id_header = HeaderValue::from(id.as_str());
    properties.headers.extend([
        (names::ATTEMPT, HeaderValue::from(1)),
        (names::CORRELATION, id_header.clone()),
        (names::FIRST_SEEN, first_seen.into()),
        (names::ID, id_header),
        (names::TYPE, message_type.into()),
        (names::VERSION, 1.into()),
    ]);
    properties.delivery_mode = Some(PERSISTENT);
    properties.timestamp = Some(first_seen.unsigned_abs() / 1000);
    properties.kind = as_property(properties.headers.get(names::TYPE)).map(str::to_owned);
    properties.correlation_id = Some(id.clone());
    properties.message_id = Some(id);
}

/// A property holds less than a header does.
fn as_property(header: Option<&HeaderValue>) -> Option<&str> {
    header?.as_str().filter(|text| limits::check_name(text).is_ok())
}
