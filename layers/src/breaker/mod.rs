//! Stops consuming while a dependency is down.
//!
//! Put it inside the retry layer, and outside the timeout if a timeout is a sign of an outage. Where
//! no always-ready layer stands outside it, an open breaker pauses the consumer, which hands its
//! prefetch back.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let breaker = CircuitBreakerLayer::new(|outcome| outcome.find_error::<std::io::Error>().is_some());
//! ```

mod circuit;

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Layer, Service};

use self::circuit::{Circuit, Pass};
use crate::{
    Message, Outcome, Stack, Verdict, accessors::opaque_debug, format::names, handler::box_error,
    hooks,
};

/// Opens after some outage failures in a row, and then lets one message through now and again until
/// one succeeds. Every service made from one layer, or its clones, shares the circuit.
///
/// A failure that counts as an outage is deferred and costs no attempt, open or not. So an outage
/// dead-letters nothing, and the test must not pass errors that are the message's own fault: such a
/// message would come back for ever.
#[derive(Clone)]
pub struct CircuitBreakerLayer {
    is_outage: Arc<dyn Fn(&Outcome) -> bool + Send + Sync>,
    circuit: Arc<Circuit>,
    threshold: u32,
    open_for: Duration,
}

impl CircuitBreakerLayer {
    /// A breaker for the failures that pass `is_outage`.
    pub fn new(is_outage: impl Fn(&Outcome) -> bool + Send + Sync + 'static) -> Self {
        Self {
            is_outage: Arc::new(is_outage),
            circuit: Arc::default(),
            threshold: 5,
            open_for: Duration::from_secs(15),
        }
    }

    /// How many outage failures in a row open it; 5 by default.
    #[must_use]
    pub fn threshold(mut self, failures: u32) -> Self {
        self.threshold = failures;
        self
    }

    /// How long it stays open before each probe; 15 s by default.
    #[must_use]
    pub fn open_for(mut self, duration: Duration) -> Self {
        self.open_for = duration;
        self
    }

    fn judge(&self, pass: Pass, outcome: Outcome, message: &Message) -> Outcome {
        if self.shows_outage(&outcome) {
            let cause = || message.redacted(outcome.error_text());
            pass.failed(message.source(), self.threshold, cause);
            return deferred(outcome, message);
        }
        // Any other end may have come before the dependency was reached.
        if outcome.verdict() == Verdict::Ack {
            pass.succeeded(message.source());
        }
        outcome
    }

    fn shows_outage(&self, outcome: &Outcome) -> bool {
        (outcome.verdict() == Verdict::Retry || may_have_hung(outcome)) && (self.is_outage)(outcome)
    }
}

/// Whether it was deferred for a timeout in a service that does not say when its work starts.
fn may_have_hung(outcome: &Outcome) -> bool {
    outcome.verdict() == Verdict::Defer
        && outcome.header_edits().any(|(name, _)| name == names::TIMEOUTS)
}

fn deferred(mut failure: Outcome, message: &Message) -> Outcome {
    if may_have_hung(&failure) {
        // An outage must not use up the message's free timeouts.
        failure = failure.with_header(names::TIMEOUTS, message.deferred_timeouts());
    }
    failure.with_verdict(Verdict::Defer)
}

impl<S> Layer<S> for CircuitBreakerLayer {
    type Service = CircuitBreaker<S>;

    fn layer(&self, inner: S) -> CircuitBreaker<S> {
        CircuitBreaker { inner, layer: self.clone(), waiting: None, pass: None }
    }
}

/// The service of [`CircuitBreakerLayer`].
pub struct CircuitBreaker<S> {
    inner: S,
    layer: CircuitBreakerLayer,
    waiting: Option<BoxFuture<'static, Pass>>,
    pass: Option<Pass>,
}

impl<S: Stack> Service<Message> for CircuitBreaker<S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let CircuitBreakerLayer { circuit, open_for, .. } = &self.layer;
        // A pass is kept even if the circuit opens meanwhile. To wait for another while holding the
        // inner service's permit would starve the probe.
        if self.pass.is_none() {
            self.pass = circuit.try_pass(*open_for).ok();
        }
        if self.pass.is_none() {
            let waiting =
                self.waiting.get_or_insert_with(|| circuit.clone().pass(*open_for).boxed());
            self.pass = Some(ready!(waiting.poll_unpin(cx)));
        }
        self.waiting = None;
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut message: Message) -> Self::Future {
        let layer = self.layer.clone();
        let pass = self.pass.take().expect("`poll_ready` must be called first");
        // The outage may show only in a commit, when the stack has answered.
        let late = layer.clone();
        hooks::on_failure(&mut message, move |failure, message| {
            if late.shows_outage(&failure) { deferred(failure, message) } else { failure }
        });
        let judged = self.inner.call(message.clone()).map(move |result| {
            let outcome = Outcome::from_result(result.map_err(box_error), &message);
            Ok(layer.judge(pass, outcome, &message))
        });
        judged.boxed()
    }
}

/// A clone is not ready, whatever the original was.
impl<S: Clone> Clone for CircuitBreaker<S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

crate::accessors::accessors!(CircuitBreaker);
opaque_debug!(CircuitBreakerLayer);
opaque_debug!(CircuitBreaker<S>);
