//! Everything that is bound for the dead-letter queue.
//!
//! It usually stands outermost.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let dead_letter = DeadLetterLayer::new()
//!     .redact(|reason| reason.replace(|c: char| c.is_ascii_digit(), "#"))
//!     .inspect(|message, outcome| eprintln!("{:?}: {:?}", message.envelope().id(), outcome.reason()));
//! ```

use std::{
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
    driver,
    set_aside::SetAside,
};

/// Sends rejected messages, and those out of attempts, to `{queue}.dlq` or a place of your choice.
#[derive(Clone, Debug)]
pub struct DeadLetterLayer(Arc<SetAside>);

impl DeadLetterLayer {
    /// Dead-letters to `{queue}.dlq`.
    pub fn new() -> Self {
        Self(Arc::new(SetAside::to(Destination::DeadLetter)))
    }

    /// Dead-letters to `destination` instead.
    #[must_use]
    pub fn destination(mut self, destination: Destination) -> Self {
        Arc::make_mut(&mut self.0).destination = destination;
        self
    }

    /// Rewrites the reason before it is stored and logged. It also rewrites the error in what is
    /// logged of a retry, an open breaker or a failed service, on either side of this layer. Parked
    /// messages have [their own](crate::ParkLayer::redact).
    #[must_use]
    pub fn redact(mut self, redact: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).redact = Some(Arc::new(redact));
        self
    }

    /// Calls `inspect` for each dead letter, before it is forwarded. If the forward fails and the
    /// message runs again, so does this.
    #[must_use]
    pub fn inspect(mut self, inspect: impl Fn(&Message, &Outcome) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).inspect = Some(Arc::new(inspect));
        self
    }

    fn share_redaction(&self, message: &Message) {
        if let Some(redact) = &self.0.redact {
            message.add_redaction(redact.clone());
        }
    }

    fn dead_letter(&self, outcome: Outcome, message: &Message) -> Outcome {
        if outcome.is_dead_letter() { self.0.apply(outcome, message) } else { outcome }
    }
}

impl Default for DeadLetterLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl Decide for DeadLetterLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        self.share_redaction(message);
        None
    }

    fn after(&self, outcome: Outcome, message: &Message) -> Outcome {
        if outcome.verdict() == Verdict::Retry && message.is_provisional() {
            let layer = self.clone();
            let message = message.clone();
            return outcome.postpone(move |decided| layer.dead_letter(decided, &message));
        }
        self.dead_letter(outcome, message)
    }
}

impl<S> Layer<S> for DeadLetterLayer {
    type Service = DeadLetter<S>;

    fn layer(&self, inner: S) -> DeadLetter<S> {
        DeadLetter { inner, layer: self.clone() }
    }
}

/// The service of [`DeadLetterLayer`].
#[derive(Clone, Debug)]
pub struct DeadLetter<S> {
    inner: S,
    layer: DeadLetterLayer,
}

accessors!(DeadLetter);

impl<S> Service<Message> for DeadLetter<S>
where
    S: Service<Message, Response: Into<Outcome>, Error: Into<BoxError>>,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(|error| {
            // A layer that readies this one in a message's task logs the error, and makes no call.
            if let Some(message) = driver::current_message() {
                self.layer.share_redaction(&message);
            }
            error.into()
        })
    }

    fn call(&mut self, message: Message) -> Self::Future {
        ResponseFuture(Deciding::call(&mut self.inner, &self.layer, message))
    }
}

/// The future of [`DeadLetter`].
#[pin_project]
pub struct ResponseFuture<F>(#[pin] Deciding<F, DeadLetterLayer>);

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
