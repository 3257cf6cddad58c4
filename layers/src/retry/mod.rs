//! Retries, with short waits in the consumer and long ones on rung queues.
//!
//! It only chooses the wait and the destination of a failed message. The consumer then makes the copy,
//! which carries the next attempt. A *rung* is a queue that sends each message back after a fixed time.
//! Waits take one from the policy's [threshold](RetryPolicy::rung_threshold) on, which is 30 s by default.
//!
//! ```
//! # use std::time::Duration;
//! # use tower_rabbitmq_layers::*;
//! let retry = RetryRungLayer::new(RetryPolicy::exponential(6, Duration::from_secs(10)))
//!     .fatal_if(|outcome| outcome.find_error::<std::num::ParseIntError>().is_some());
//! ```

mod policy;

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use pin_project::pin_project;
use tower::{BoxError, Layer, Service};

pub use self::policy::RetryPolicy;
use crate::{
    Destination, Message, Outcome, Verdict,
    accessors::{accessors, opaque_debug},
    decide::{Decide, Deciding},
    hooks,
};

/// Gives a failed message its next attempt, or lets it fall to the dead-letter queue with the reason.
///
/// A wait that the handler asked for ([`retry_after`](crate::retry_after), or a long
/// [`Outcome::defer`]) is kept as it is under the policy's threshold. From there on it is rounded
/// up to one of the policy's rungs, so that computed waits make no new queues. If it is longer than
/// the longest rung, the message takes that rung as often as it needs to, at the cost of one
/// attempt. If the policy has no rungs, the consumer gives a wait of 30 s or more a standard one.
///
/// When retry layers are nested, as with a route that has a policy of its own, the innermost decides.
#[derive(Clone)]
pub struct RetryRungLayer(Arc<Config>);

type Predicate = dyn Fn(&Outcome) -> bool + Send + Sync;

#[derive(Clone)]
struct Config {
    policy: RetryPolicy,
    is_fatal: Option<Arc<Predicate>>,
}

impl RetryRungLayer {
    /// Retries as `policy` says.
    pub fn new(policy: RetryPolicy) -> Self {
        Self(Arc::new(Config { policy, is_fatal: None }))
    }

    /// Treats the failures that pass `test` as if they were marked [`fatal`](crate::fatal).
    #[must_use]
    pub fn fatal_if(mut self, test: impl Fn(&Outcome) -> bool + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).is_fatal = Some(Arc::new(test));
        self
    }

    /// It acts on a failure that no layer has yet retried or given up on, and on a deferral that asks for a
    /// wait. Any other outcome passes unchanged.
    fn decide(&self, outcome: Outcome, message: &Message) -> Outcome {
        match (outcome.verdict(), outcome.destination(), outcome.delay()) {
            _ if outcome.is_undecided() => self.retry(outcome, message),
            (Verdict::Defer, None, Some(asked)) => self.wait_as_asked(outcome, asked),
            _ => outcome,
        }
    }

    fn retry(&self, outcome: Outcome, message: &Message) -> Outcome {
        let Config { policy, is_fatal } = &*self.0;
        let envelope = message.envelope();
        if is_fatal.as_ref().is_some_and(|is_fatal| is_fatal(&outcome)) {
            return outcome.into_fatal();
        }
        let Some(delay) = policy.delay_after(envelope.attempt()) else {
            let plural = if policy.max_attempts == 1 { "" } else { "s" };
            return give_up(
                outcome,
                format_args!("exhausted {} attempt{plural}", policy.max_attempts),
            );
        };
        if let Some(limit) = policy.max_age.filter(|&limit| envelope.age() >= limit) {
            return give_up(outcome, format_args!("exceeded the maximum message age of {limit:?}"));
        }
        match (outcome.delay(), policy.rung_for(delay)) {
            (Some(asked), _) => self.wait_as_asked(outcome, asked),
            (None, Some(rung)) => outcome.with_destination(Destination::Rung(rung)),
            (None, None) => outcome
                .with_delay(policy.jittered(delay, fastrand::f64()))
                .with_destination(Destination::Source),
        }
    }

    /// A rung may be shorter than the wait. So the copy also carries the wait, and goes round again if it
    /// comes back early.
    fn wait_as_asked(&self, outcome: Outcome, delay: Duration) -> Outcome {
        let outcome = match self.0.policy.rung_for(delay) {
            // The rung does the waiting, so the consumer does none.
            Some(rung) => outcome.without_delay().with_destination(Destination::Rung(rung)),
            None => outcome.with_destination(Destination::Source),
        };
        outcome.with_least_wait(delay)
    }
}

/// A final failure is dead-lettered, and no retry layer further out gives it another attempt.
fn give_up(outcome: Outcome, why: fmt::Arguments<'_>) -> Outcome {
    outcome.with_preface(why.to_string()).into_final()
}

impl Decide for RetryRungLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        // A failure can also arise where `after` does not see it: in a timeout further out, or when a
        // store commits the work. The consumer then calls this hook.
        let layer = self.clone();
        hooks::on_failure(message, move |failure, message| layer.decide(failure, message));
        None // The inner service is always called.
    }

    /// An error or a panic of the inner service arrives here as a failed outcome.
    fn after(&self, outcome: Outcome, message: &Message) -> Outcome {
        self.decide(outcome, message)
    }
}

impl fmt::Debug for RetryRungLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryRungLayer").field("policy", &self.0.policy).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RetryRungLayer {
    type Service = RetryRung<S>;

    fn layer(&self, inner: S) -> RetryRung<S> {
        RetryRung { inner, layer: self.clone() }
    }
}

/// The service of [`RetryRungLayer`].
#[derive(Clone, Debug)]
pub struct RetryRung<S> {
    inner: S,
    layer: RetryRungLayer,
}

accessors!(RetryRung);

impl<S> Service<Message> for RetryRung<S>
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

/// The future of [`RetryRung`].
#[pin_project]
pub struct ResponseFuture<F>(#[pin] Deciding<F, RetryRungLayer>);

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
