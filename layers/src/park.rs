//! Messages that cannot be read, or must not be run.
//!
//! Put it outside any layer that reads the body.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let park = ParkLayer::new().max_body_size(1 << 20).max_version(2);
//! ```

use std::{
    error::Error,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tower::{BoxError, Layer, Service};

use crate::{
    Destination, Message, Outcome, Verdict,
    accessors::{accessors, opaque_debug},
    decide::{Decide, Deciding},
    format::limits::DEFAULT_MAX_BODY_SIZE,
    hooks,
    placement::{Kind, has_passed},
    quotes_no_body,
};

type Redact = dyn Fn(&str) -> String + Send + Sync;
type Inspect = dyn Fn(&Message, &Outcome) + Send + Sync;

/// Sends unreadable messages to `{queue}.parked`, and parks some before the handler sees them.
#[derive(Clone)]
pub struct ParkLayer(Arc<Config>);

#[derive(Clone)]
struct Config {
    destination: Destination,
    redact: Option<Arc<Redact>>,
    inspect: Option<Arc<Inspect>>,
    max_body_size: Option<usize>,
    max_version: u32,
    max_deliveries: u32,
}

impl ParkLayer {
    /// Parks to `{queue}.parked`, with the default limits.
    pub fn new() -> Self {
        Self(Arc::new(Config {
            destination: Destination::Parked,
            redact: None,
            inspect: None,
            max_body_size: None,
            max_version: u32::MAX,
            max_deliveries: 10,
        }))
    }

    /// Parks to `destination` instead.
    #[must_use]
    pub fn destination(mut self, destination: Destination) -> Self {
        Arc::make_mut(&mut self.0).destination = destination;
        self
    }

    /// Rewrites the reason before it is stored and logged.
    #[must_use]
    pub fn redact(mut self, redact: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).redact = Some(Arc::new(redact));
        self
    }

    /// Calls `inspect` for each message that the stack parks, before it is forwarded. If the forward
    /// fails and the message runs again, so does this.
    #[must_use]
    pub fn inspect(mut self, inspect: impl Fn(&Message, &Outcome) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).inspect = Some(Arc::new(inspect));
        self
    }

    /// Parks a body of more bytes than this, unread, with a [`TooLarge`] error. The default is
    /// the broker's [limit](crate::Source::max_message_size), and at least 16 MiB. Inside a
    /// [body layer](crate::body), which has limits of its own, there is no default.
    #[must_use]
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        Arc::make_mut(&mut self.0).max_body_size = Some(bytes);
        self
    }

    /// Parks a message of a later [version](crate::Envelope::version). By default all are read.
    #[must_use]
    pub fn max_version(mut self, version: u32) -> Self {
        Arc::make_mut(&mut self.0).max_version = version;
        self
    }

    /// Parks a message that has [come back](Message::delivery_count) this often, which is the mark of
    /// one that kills the process. The default is 10. Keep it over 5: up to there, the message's
    /// neighbours share its count. At 15 the consumer parks the message by itself.
    #[must_use]
    pub fn max_deliveries(mut self, deliveries: u32) -> Self {
        Arc::make_mut(&mut self.0).max_deliveries = deliveries;
        self
    }
}

impl Config {
    fn objection(&self, message: &Message) -> Option<BoxError> {
        let size = message.body().len();
        let deliveries = message.delivery_count();
        // A body from before the broker's limit fell can still be handled, but no longer copied.
        let default_limit = || {
            let of_broker = message.source().max_message_size().max(DEFAULT_MAX_BODY_SIZE);
            if has_passed(message, Kind::Body) { usize::MAX } else { of_broker }
        };
        let limit = self.max_body_size.unwrap_or_else(default_limit);
        if size > limit {
            Some(quotes_no_body(TooLarge { size, limit }))
        } else if deliveries >= self.max_deliveries.max(1) {
            let why = format!(
                "delivered {deliveries} times and never settled; it may be crashing the process"
            );
            Some(why.into())
        } else if self.max_version < u32::MAX && message.envelope().version() > self.max_version {
            let version = message.envelope().version();
            Some(format!("version {version} is newer than {}", self.max_version).into())
        } else {
            None
        }
    }
}

/// A body is over [`ParkLayer::max_body_size`]. [`Outcome::find_error`] finds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TooLarge {
    /// The body's size, in bytes.
    pub size: usize,
    /// The most that is allowed.
    pub limit: usize,
}

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the body has {} bytes, over the limit of {}", self.size, self.limit)
    }
}

impl Error for TooLarge {}

impl Default for ParkLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl Decide for ParkLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        if let Some(inspect) = self.0.inspect.clone() {
            hooks::on_set_aside(message, move |outcome, message| {
                if outcome.verdict() == Verdict::Park {
                    inspect(message, &outcome);
                }
                outcome
            });
        }
        let objection = self.0.objection(message)?;
        let reason = objection.to_string();
        Some(Outcome::park(objection).with_reason(reason))
    }

    fn after(&self, mut outcome: Outcome, _: &Message) -> Outcome {
        if outcome.verdict() != Verdict::Park {
            return outcome;
        }
        if outcome.destination().is_none() {
            outcome = outcome.with_destination(self.0.destination.clone());
        }
        self.0.redact.clone().into_iter().fold(outcome, Outcome::with_redaction)
    }
}

impl fmt::Debug for ParkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParkLayer")
            .field("destination", &self.0.destination)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for ParkLayer {
    type Service = Park<S>;

    fn layer(&self, inner: S) -> Park<S> {
        Park { inner, layer: self.clone() }
    }
}

/// The service of [`ParkLayer`].
#[derive(Clone, Debug)]
pub struct Park<S> {
    inner: S,
    layer: ParkLayer,
}

accessors!(Park);

impl<S> Service<Message> for Park<S>
where
    S: Service<Message, Response: Into<Outcome>, Error: Into<BoxError>>,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        ResponseFuture(Deciding::call(&mut self.inner, &self.layer, message))
    }
}

/// The future of [`Park`].
#[pin_project]
pub struct ResponseFuture<F>(#[pin] Deciding<F, ParkLayer>);

opaque_debug!(ResponseFuture<F>);

impl<F, T: Into<Outcome>, E: Into<BoxError>> Future for ResponseFuture<F>
where
    F: Future<Output = Result<T, E>>,
{
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().0.poll(cx)
    }
}
