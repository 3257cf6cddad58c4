//! Reads the envelope from where another producer keeps it.
//!
//! Put it outermost, so that routes, keys and deduplication all go by what it finds.
//!
//! ```
//! # use tower_rabbitmq_layers::EnvelopeLayer;
//! let standard = EnvelopeLayer::new();
//! let celery = EnvelopeLayer::new().id_header("id").type_header("task");
//! ```

use std::{
    ops::Range,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tower::Service;

use crate::{
    Message,
    accessors::{layer_and_accessors, opaque_debug},
    catch_panic,
    format::{epoch_millis, names},
};

/// From 2001 to 2286. The range spans a factor of ten, so a number falls into it in one unit at most.
const PLAUSIBLE_TIMES: Range<Duration> =
    Duration::from_secs(1_000_000_000)..Duration::from_secs(10_000_000_000);

/// Fills in the [`Envelope`](crate::Envelope) from the standard AMQP properties, or from where you say.
///
/// | Value | Property |
/// |---|---|
/// | id | `message_id`, which the envelope reads by itself |
/// | type | `type` |
/// | correlation id | `correlation_id` |
/// | first seen | `timestamp`, in seconds, milliseconds, microseconds or nanoseconds; one before 2001 is ignored |
///
/// The places that you add are tried first, in order, and the property last. What is found
/// [is adopted](Message::adopt_id), and overrules the `x-acemq-` header, which on a replayed message
/// may hold only a default. Where nothing is found, the envelope stays as it was. A function of yours
/// that panics has found nothing. A [hop](crate::slip) keeps the id that it was given.
#[derive(Clone, Default)]
#[must_use]
pub struct EnvelopeLayer(Arc<Places>);

#[derive(Clone, Default)]
struct Places {
    id: Vec<Read<String>>,
    message_type: Vec<Read<String>>,
    correlation_id: Vec<Read<String>>,
    first_seen: Vec<Read<SystemTime>>,
}

type Read<T> = Arc<dyn Fn(&Message) -> Option<T> + Send + Sync>;

impl EnvelopeLayer {
    /// Reads the standard properties.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the id from this header, which may hold text or an integer.
    pub fn id_header(self, name: impl Into<String>) -> Self {
        self.id_from(header(name.into()))
    }

    /// Reads the type from this header, which may hold text or an integer.
    pub fn type_header(self, name: impl Into<String>) -> Self {
        self.type_from(header(name.into()))
    }

    /// Reads the correlation id from this header, which may hold text or an integer.
    pub fn correlation_id_header(self, name: impl Into<String>) -> Self {
        self.correlation_id_from(header(name.into()))
    }

    /// Reads the id with a function. It must give the same id on every delivery of a message.
    pub fn id_from(
        mut self,
        read: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).id.push(Arc::new(read));
        self
    }

    /// Reads the type with a function.
    pub fn type_from(
        mut self,
        read: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).message_type.push(Arc::new(read));
        self
    }

    /// Reads the correlation id with a function.
    pub fn correlation_id_from(
        mut self,
        read: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).correlation_id.push(Arc::new(read));
        self
    }

    /// Reads the time of publishing, from which the message's age counts, with a function.
    pub fn first_seen_from(
        mut self,
        read: impl Fn(&Message) -> Option<SystemTime> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).first_seen.push(Arc::new(read));
        self
    }
}

impl Places {
    fn fill_in(&self, message: &Message) {
        let properties = message.properties();
        let find = |places: &[Read<String>]| found(places, message).find(|text| !text.is_empty());
        // A hop carries the headers of its run's first message, and perhaps its body. An id from there
        // would be the same for all forks of the run, and the one that the hop was given is not.
        let is_a_hop = properties.headers.contains_key(names::IS_HOP);
        if let Some(id) = find(&self.id).filter(|_| !is_a_hop) {
            message.adopt_id(&id);
        }
        if let Some(kind) = find(&self.message_type).as_ref().or(properties.kind.as_ref()) {
            message.adopt_type(kind);
        }
        if let Some(id) = find(&self.correlation_id).as_ref().or(properties.correlation_id.as_ref())
        {
            message.adopt_correlation_id(id);
        }
        let sent = found(&self.first_seen, message).next();
        // A publisher that writes the envelope only repeats it in the timestamp, and a delay moves just
        // the header on.
        let has_own_envelope = properties.headers.contains_key(names::VERSION);
        let stamped = || time_of(properties.timestamp.filter(|_| !has_own_envelope)?);
        if let Some(sent) = sent.or_else(stamped)
            && !has_better_record(message, sent)
        {
            message.adopt_first_seen(sent);
        }
    }
}

/// No layer is further out to catch a panic, and the ready service must still get its call.
fn found<T>(places: &[Read<T>], message: &Message) -> impl Iterator<Item = T> {
    places.iter().filter_map(|read| catch_panic(|| read(message)).ok().flatten())
}

fn header(name: String) -> impl Fn(&Message) -> Option<String> {
    move |message| {
        let value = message.properties().headers.get(&name)?;
        value.as_str().map(str::to_owned).or_else(|| Some(value.as_i64()?.to_string()))
    }
}

/// AMQP asks for seconds, but many producers send what their clock gives.
fn time_of(timestamp: u64) -> Option<SystemTime> {
    [Duration::from_secs, Duration::from_millis, Duration::from_micros, Duration::from_nanos]
        .into_iter()
        .map(|unit| unit(timestamp))
        .find(|since| PLAUSIBLE_TIMES.contains(since))
        .and_then(|since| UNIX_EPOCH.checked_add(since))
}

/// The header is finer than a timestamp in seconds, and a broker may stamp each copy anew. So only
/// a time that is a whole second earlier improves on it.
fn has_better_record(message: &Message, sent: SystemTime) -> bool {
    let recorded = message.properties().headers.integer(names::FIRST_SEEN);
    recorded.is_some_and(|millis| millis > 0 && millis - epoch_millis(sent) < 1000)
}

/// The service of [`EnvelopeLayer`].
#[derive(Clone)]
pub struct ReadEnvelope<S> {
    inner: S,
    layer: EnvelopeLayer,
}

impl<S: Service<Message>> Service<Message> for ReadEnvelope<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, message: Message) -> S::Future {
        self.layer.0.fill_in(&message);
        self.inner.call(message)
    }
}

layer_and_accessors!(EnvelopeLayer, ReadEnvelope);
opaque_debug!(EnvelopeLayer);
opaque_debug!(ReadEnvelope<S>);
