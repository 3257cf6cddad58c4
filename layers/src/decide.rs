//! The shape that the retry, dead-letter and park layers share: call the inner service, read its
//! result as an outcome, and amend that.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project::pin_project;
use tower::{BoxError, Service};

use crate::{Message, Outcome, outcome::classify::catch_panic};

pub(crate) trait Decide: Clone {
    /// An outcome here skips the inner service.
    fn before(&self, _message: &mut Message) -> Option<Outcome> {
        None
    }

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
                // A ready service may hold a permit of a shared limit, and only a call frees it.
                // So it gets a husk that no handler starts, and its future is never polled.
                drop(catch_panic(|| service.call(message.into_husk())));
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
        let outcome = match this.inner.as_pin_mut() {
            Some(inner) => match catch_panic(|| inner.poll(cx)) {
                Ok(poll) => Outcome::from_result(ready!(poll), this.message),
                Err(panic) => Outcome::retry(panic),
            },
            None => this.early.take().expect("polled after completion"),
        };
        Poll::Ready(Ok(this.decide.after(outcome, this.message)))
    }
}

/// Defines the service and the future of a layer that implements [`Decide`].
macro_rules! deciding_service {
    ($layer:ident, $service:ident) => {
        #[doc = concat!("The service of [`", stringify!($layer), "`].")]
        #[derive(Clone, Debug)]
        pub struct $service<S> {
            inner: S,
            layer: $layer,
        }

        crate::accessors::layer_and_accessors!($layer, $service);

        impl<S> tower::Service<crate::Message> for $service<S>
        where
            S: tower::Service<crate::Message>,
            S::Response: Into<crate::Outcome>,
            S::Error: Into<tower::BoxError>,
        {
            type Response = crate::Outcome;
            type Error = tower::BoxError;
            type Future = ResponseFuture<S::Future>;

            fn poll_ready(
                &mut self,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Result<(), Self::Error>> {
                self.inner.poll_ready(cx).map_err(Into::into)
            }

            fn call(&mut self, message: crate::Message) -> Self::Future {
                ResponseFuture(crate::decide::Deciding::call(&mut self.inner, &self.layer, message))
            }
        }

        #[doc = concat!("The future of [`", stringify!($service), "`].")]
        #[pin_project::pin_project]
        pub struct ResponseFuture<F>(#[pin] crate::decide::Deciding<F, $layer>);

        impl<F, T, E> Future for ResponseFuture<F>
        where
            F: Future<Output = Result<T, E>>,
            T: Into<crate::Outcome>,
            E: Into<tower::BoxError>,
        {
            type Output = Result<crate::Outcome, tower::BoxError>;

            fn poll(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<Self::Output> {
                self.project().0.poll(cx)
            }
        }

        crate::accessors::opaque_debug!(ResponseFuture<F>);
    };
}

pub(crate) use deciding_service;
