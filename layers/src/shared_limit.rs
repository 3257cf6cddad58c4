//! One concurrency limit for several consumers.
//!
//! tower's `GlobalConcurrencyLimitLayer` takes its permit in `poll_ready`. Behind a `buffer` or `load_shed`
//! it can get one for a message that has gone, and keep it from all other consumers. This layer takes a
//! permit only for a message that it has, so it may stand anywhere inside `OrderByKeyLayer`.
//!
//! ```
//! # use tower::Layer;
//! # use tower_rabbitmq_layers::*;
//! fn sharing_ten(orders: impl Stack + Clone, refunds: impl Stack + Clone) -> (impl Stack, impl Stack) {
//!     let database = SharedLimitLayer::new(10);
//!     (database.layer(orders), database.layer(refunds))
//! }
//! ```

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::Semaphore;
use tower::{BoxError, Service, limit::ConcurrencyLimit};

use crate::{
    Message, Outcome, Stack,
    accessors::layer_and_accessors,
    dispatch::dispatch,
    placement::{self, Kind},
};

/// Runs at most so many messages at once, in all the stacks that have this layer or a clone of it.
///
/// The others wait for their turn, at no cost in attempts.
#[derive(Clone, Debug)]
pub struct SharedLimitLayer(Arc<Semaphore>);

impl SharedLimitLayer {
    /// At most `max`, and at least one.
    pub fn new(max: usize) -> Self {
        Self::with_semaphore(Arc::new(Semaphore::new(max.clamp(1, Semaphore::MAX_PERMITS))))
    }

    /// As many as `permits` has, which you can change meanwhile.
    pub fn with_semaphore(permits: Arc<Semaphore>) -> Self {
        Self(permits)
    }
}

/// The service of [`SharedLimitLayer`]. It is ready when the inner service is.
#[derive(Clone, Debug)]
pub struct SharedLimit<S> {
    inner: S,
    layer: SharedLimitLayer,
}

impl<S: Stack + Clone> Service<Message> for SharedLimit<S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, mut message: Message) -> Self::Future {
        let unready = self.inner.clone();
        let ready = std::mem::replace(&mut self.inner, unready);
        // This limit lives only as long as the message's future, and so does its place in line.
        let limited = ConcurrencyLimit::with_semaphore(ready, self.layer.0.clone());
        async move {
            Ok(match placement::enter(&mut message, Kind::SharedLimit) {
                Ok(()) => dispatch(limited, &message).await,
                Err(refusal) => refusal,
            })
        }
        .boxed()
    }
}

layer_and_accessors!(SharedLimitLayer, SharedLimit);
