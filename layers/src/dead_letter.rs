//! Everything that is bound for the dead-letter queue.
//!
//! A consumer dead-letters without it. The layer chooses another place, redacts the reason, and calls
//! your hook. It does so for every dead letter of a message that has passed it, whichever layer gave
//! that message up, so it may stand anywhere. Outermost, every message passes it.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let dead_letter = DeadLetterLayer::new()
//!     .redact(|reason| reason.replace(|c: char| c.is_ascii_digit(), "#"))
//!     .inspect(|message, outcome| eprintln!("{:?}: {:?}", message.envelope().id(), outcome.reason()));
//! ```

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tower::{BoxError, Layer, Service, util::MapRequestLayer};

use crate::{
    Contract, Destination, FromMessage, Message, Outcome, Outgoing,
    accessors::{accessors, opaque_debug},
    catch_panic,
    decide::{Decide, Deciding},
    hooks,
};

type Redact = dyn Fn(&str) -> String + Send + Sync;
type Inspect = dyn Fn(&Message, &Outcome) + Send + Sync;

/// Sends rejected messages, and those out of attempts, to `{queue}.dlq` or a place of your choice.
#[derive(Clone)]
pub struct DeadLetterLayer(Arc<Config>);

#[derive(Clone)]
struct Config {
    destination: Destination,
    redact: Option<Arc<Redact>>,
    inspect: Option<Arc<Inspect>>,
}

impl DeadLetterLayer {
    /// Dead-letters to `{queue}.dlq`.
    pub fn new() -> Self {
        Self(Arc::new(Config { destination: Destination::DeadLetter, redact: None, inspect: None }))
    }

    /// Dead-letters to `destination` instead. The consumer ignores one that leads back to the message's own queue.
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
    /// message runs again, so does this. It runs on the consumer's own task, so it must not block.
    #[must_use]
    pub fn inspect(mut self, inspect: impl Fn(&Message, &Outcome) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).inspect = Some(Arc::new(inspect));
        self
    }

    /// The message keeps the function, and whatever words a reason or logs an error applies it.
    fn share_redaction(&self, message: &Message) {
        if let Some(redact) = &self.0.redact {
            message.add_redaction(redact.clone());
        }
    }

    /// A failure that is not yet final gets no destination, since a layer further out may still retry it.
    /// A destination that the handler or a layer further in has chosen stays.
    fn address(&self, outcome: Outcome) -> Outcome {
        if outcome.is_final() && outcome.is_dead_letter() && outcome.destination().is_none() {
            return outcome.with_destination(self.0.destination.clone());
        }
        outcome
    }

    fn address_and_inspect(&self, outcome: Outcome, message: &Message) -> Outcome {
        let outcome = self.address(outcome);
        if let Some(inspect) = self.0.inspect.as_ref().filter(|_| outcome.is_dead_letter()) {
            // A panic must not cost the dead letter its destination.
            drop(catch_panic(|| inspect(message, &outcome)));
        }
        outcome
    }
}

/// A layer that publishes what `event_of` gives, for each `M` that is dead-lettered or parked. So a step that
/// has failed for good can tell its saga.
///
/// The event is sent before the dead letter, and may be sent twice. If no queue takes it, it is left out. The layer
/// reads the body, so it stands inside any `BodyLayer`, as a worker's `layer` does.
pub fn announce<M: Contract>(
    event_of: impl Fn(M) -> Outgoing + Clone + Send + Sync + 'static,
) -> MapRequestLayer<impl FnMut(Message) -> Message + Clone> {
    MapRequestLayer::new(move |mut message| {
        let event_of = event_of.clone();
        hooks::on_set_aside(&mut message, move |failure, message| {
            match M::from_message(message, &()) {
                Ok(failed) => failure.and_publish(event_of(failed).caused_by(message)),
                Err(_) => failure,
            }
        });
        message
    })
}

impl fmt::Debug for DeadLetterLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let destination = &self.0.destination;
        f.debug_struct("DeadLetterLayer").field("destination", destination).finish_non_exhaustive()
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
        // Only the consumer knows whether the message ends as a dead letter, since layers further out may
        // still retry it or give it up. It calls this hook for a dead letter and for a parked message.
        let layer = self.clone();
        hooks::on_set_aside(message, move |failure, message| {
            layer.address_and_inspect(failure, message)
        });
        None // The inner service is always called.
    }

    /// So that the layers further out see where a dead letter goes.
    fn after(&self, outcome: Outcome, _: &Message) -> Outcome {
        self.address(outcome)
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
            // Whoever asked will log this error and make no call, so this is the only chance to redact it.
            // It is asked on behalf of the current message, if there is one.
            if let Some(message) = Message::current() {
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
