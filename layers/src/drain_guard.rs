//! Starts nothing once the drain has begun.
//!
//! Put it innermost, behind every layer that can make a message wait. [`handler`](crate::handler())
//! makes the same check, so the guard matters for other services, and for interrupting.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let guard = DrainGuardLayer::new().interrupt(true);
//! ```

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tokio_util::sync::WaitForCancellationFutureOwned;
use tower::{BoxError, Layer, Service};

use crate::{
    Message, Outcome,
    accessors::{accessors, opaque_debug},
    driver::{Stage, reached},
    release_readiness,
};

/// Answers with a requeue, and does not run the inner service, for a message that
/// [may not start](Message::may_start).
///
/// In the drain the consumer then hands that message back, and in a pause it keeps it in line. One that
/// is past its time to live is dead-lettered.
#[derive(Clone, Copy, Debug, Default)]
pub struct DrainGuardLayer {
    interrupt: bool,
}

impl DrainGuardLayer {
    /// A guard that leaves running handlers alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether running handlers are dropped, and their messages handed back, when the drain
    /// begins. For long work that is safe to start over.
    #[must_use]
    pub fn interrupt(mut self, interrupt: bool) -> Self {
        self.interrupt = interrupt;
        self
    }
}

/// The service of [`DrainGuardLayer`].
#[derive(Clone, Debug)]
pub struct DrainGuard<S> {
    inner: S,
    layer: DrainGuardLayer,
}

impl<S> Layer<S> for DrainGuardLayer {
    type Service = DrainGuard<S>;

    fn layer(&self, inner: S) -> DrainGuard<S> {
        DrainGuard { inner, layer: *self }
    }
}

accessors!(DrainGuard);

impl<S> Service<Message> for DrainGuard<S>
where
    S: Service<Message>,
    S::Response: Into<Outcome>,
    S::Error: Into<BoxError>,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let is_held_back = !message.may_start();
        // The inner service is ready, so it may hold a permit, which only a call or a drop frees. In the
        // drain it is about to be dropped. Otherwise it gets a call with a stand-in, which is never polled.
        if is_held_back && !message.source().shutdown().is_draining() {
            release_readiness(&mut self.inner, &message);
        }
        ResponseFuture {
            interrupt: self
                .layer
                .interrupt
                .then(|| reached(message.source().shutdown(), Stage::Draining)),
            inner: (!is_held_back).then(|| self.inner.call(message.clone())),
            unstarted: Some(message),
        }
    }
}

/// The future of [`DrainGuard`].
#[pin_project]
pub struct ResponseFuture<F> {
    #[pin]
    inner: Option<F>,
    /// Resolves when the drain begins.
    #[pin]
    interrupt: Option<WaitForCancellationFutureOwned>,
    /// Until the first poll.
    unstarted: Option<Message>,
}

opaque_debug!(ResponseFuture<F>);

impl<F, T, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<T, E>>,
    T: Into<Outcome>,
    E: Into<BoxError>,
{
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        // The drain may have begun between the call and this first poll.
        let is_held_back = this.unstarted.take().is_some_and(|message| !message.may_start());
        let Some(inner) = this.inner.as_pin_mut().filter(|_| !is_held_back) else {
            return Poll::Ready(Ok(Outcome::requeue()));
        };
        if let Poll::Ready(result) = inner.poll(cx) {
            return Poll::Ready(result.map(Into::into).map_err(Into::into));
        }
        match this.interrupt.as_pin_mut() {
            Some(draining) => draining.poll(cx).map(|()| Ok(Outcome::requeue())),
            None => Poll::Pending,
        }
    }
}
