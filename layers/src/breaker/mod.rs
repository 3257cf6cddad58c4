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
        let outcome = if self.shows_outage(&outcome) {
            let cause = || message.redacted(outcome.error_text());
            pass.failed(message.source(), self.threshold, cause);
            deferred(outcome, message)
        } else {
            // Any other end may have come before the dependency was reached.
            if outcome.verdict() == Verdict::Ack {
                pass.succeeded(message.source());
            }
            self.guard_fallback(outcome, message)
        };
        outcome.apply_postponed(message)
    }

    /// The outage may show only in the work before the ack, when the stack has returned.
    fn guard_fallback(&self, outcome: Outcome, message: &Message) -> Outcome {
        if !outcome.may_fall_back() {
            return outcome;
        }
        let layer = self.clone();
        let message = message.clone();
        outcome.on_fallback(move |failure| {
            let failure =
                if layer.shows_outage(&failure) { deferred(failure, &message) } else { failure };
            failure.apply_postponed(&message)
        })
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

/// A layer further in may have chosen where and when the failure goes, and that no longer holds.
/// Only a wait that the handler itself asked for stays.
fn deferred(mut failure: Outcome, message: &Message) -> Outcome {
    if may_have_hung(&failure) {
        // An outage must not use up the message's free timeouts.
        failure = failure.with_header(names::TIMEOUTS, message.deferred_timeouts());
    }
    let asked_for = match failure.destination() {
        Some(_) => failure.least_wait(),
        None => failure.delay(),
    };
    let deferred = failure.with_verdict(Verdict::Defer).without_destination().without_delay();
    match asked_for {
        Some(wait) => deferred.with_delay(wait),
        None => deferred,
    }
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

    fn call(&mut self, message: Message) -> Self::Future {
        let layer = self.layer.clone();
        let pass = self.pass.take().expect("`poll_ready` must be called first");
        let mut inward = message.clone();
        inward.mark_provisional();
        let judged = self.inner.call(inward).map(move |result| {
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
