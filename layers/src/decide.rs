//! The shape that the retry, dead-letter and park layers share: call the inner service, read its
//! result as an outcome, and amend that.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project::pin_project;
use tower::{BoxError, Service};

use crate::{Message, Outcome, catch_panic, release_readiness};

pub(crate) trait Decide: Clone + Send + Sync + 'static {
    /// On the message's way in. An outcome here skips the inner service.
    fn before(&self, message: &mut Message) -> Option<Outcome>;

    /// On the outcome's way out. An error or a panic of the inner service has become an outcome by then.
    fn after(&self, outcome: Outcome, message: &Message) -> Outcome;
}

#[pin_project]
pub(crate) struct Deciding<F, D> {
    #[pin]
    inner: Option<F>,
    early: Option<Outcome>,
    message: Message,
    decide: D,
}

impl<F, D: Decide> Deciding<F, D> {
    pub(crate) fn call<S: Service<Message, Future = F>>(
        service: &mut S,
        decide: &D,
        mut message: Message,
    ) -> Self {
        let kept = message.clone();
        let called = match decide.before(&mut message) {
            Some(outcome) => {
                release_readiness(service, &message);
                Err(outcome)
            }
            None => catch_panic(|| service.call(message)).map_err(Outcome::retry),
        };
        let (inner, early) = match called {
            Ok(future) => (Some(future), None),
            Err(outcome) => (None, Some(outcome)),
        };
        Self { inner, early, message: kept, decide: decide.clone() }
    }
}

impl<F, D, T, E> Future for Deciding<F, D>
where
    F: Future<Output = Result<T, E>>,
    T: Into<Outcome>,
    E: Into<BoxError>,
    D: Decide,
{
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = match this.inner.as_pin_mut() {
            Some(inner) => match catch_panic(|| inner.poll(cx)) {
                Ok(poll) => ready!(poll).map(Into::into),
                Err(panic) => Ok(Outcome::retry(panic)),
            },
            None => Ok(this.early.take().expect("polled after completion")),
        };
        // A panic's text too may have to be withheld, before `after` makes a reason of it.
        let outcome = Outcome::from_result(result, this.message);
        Poll::Ready(Ok(this.decide.after(outcome, this.message)))
    }
}
