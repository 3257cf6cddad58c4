//! A layer from an async function.

use std::task::{Context, Poll};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

use crate::{
    Message, Outcome,
    accessors::{layer_and_accessors, opaque_debug},
    catch_panic,
    handler::HandlerOutput,
    hooks,
    placement::{self, Kind},
};

/// Makes a layer of an async function, which may look at the message, call the rest of the stack
/// or not, and amend the outcome.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// async fn require_tenant(message: Message, next: Next) -> Outcome {
///     if message.header("tenant").is_none() {
///         return Outcome::reject("no tenant header");
///     }
///     next.run(message).await
/// }
///
/// let layer = from_fn(require_tenant);
/// ```
///
/// While the function has the message, the work counts as [started](Message::try_start), so a
/// timeout further out costs an attempt.
///
/// The inner service must be `Clone`, since the readied one moves into the future. tower's
/// `RateLimit` is not: put it further out, or behind a `buffer`.
pub fn from_fn<F, Fut>(function: F) -> FromFnLayer<F>
where
    F: FnMut(Message, Next) -> Fut + Clone,
    Fut: Future<Output: HandlerOutput> + Send + 'static,
{
    FromFnLayer(function)
}

/// The layer of [`from_fn`](from_fn()).
#[derive(Clone)]
pub struct FromFnLayer<F>(F);

/// The service of [`from_fn`](from_fn()).
#[derive(Clone)]
pub struct FromFn<S, F> {
    inner: S,
    layer: FromFnLayer<F>,
}

layer_and_accessors!(FromFnLayer<F>, FromFn);
opaque_debug!(FromFnLayer<F>);
opaque_debug!(FromFn<S, F>);

impl<S, F, Fut> Service<Message> for FromFn<S, F>
where
    S: Service<Message, Response: Into<Outcome>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    F: FnMut(Message, Next) -> Fut,
    Fut: Future<Output: HandlerOutput> + Send + 'static,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut message: Message) -> Self::Future {
        // Each message's function runs in a task of its own, so they reach `next` in any order.
        if let Err(refusal) = placement::enter(&mut message, Kind::FromFn) {
            return std::future::ready(Ok(refusal)).boxed();
        }
        let unready = self.inner.clone();
        let mut ready = std::mem::replace(&mut self.inner, unready);
        let next = Next(Box::new(move |message| {
            // The services further in may queue it, and only they can tell when that is over.
            message.mark_unstarted();
            let called = catch_panic(|| Box::pin(ready.call(message.clone())));
            Box::pin(async move {
                let outcome = match called {
                    Ok(response) => hooks::outcome_of(response, &message).await,
                    Err(panic) => {
                        Outcome::from_result(Ok::<_, BoxError>(Outcome::retry(panic)), &message)
                    }
                };
                let _ = message.try_start();
                outcome
            })
        }));
        let response = (self.layer.0)(message.clone(), next);
        async move {
            // The function runs in the drain too, where a handler further in is what refuses.
            let _ = message.try_start();
            response.await.into_result()
        }
        .boxed()
    }
}

/// The rest of the stack, ready for one message.
pub struct Next(Box<dyn FnOnce(Message) -> BoxFuture<'static, Outcome> + Send>);

opaque_debug!(Next);

impl Next {
    /// Runs the rest of the stack. Its errors come back as [outcomes](Outcome::from_result).
    /// Dropping the future drops the handler.
    pub async fn run(self, message: Message) -> Outcome {
        (self.0)(message).await
    }
}
