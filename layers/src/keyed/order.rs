use std::{
    future::{poll_fn, ready},
    hash::Hash,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, maybe_done},
};
use parking_lot::Mutex;
use tower::{BoxError, Service};

use super::KeyOf;
use crate::{
    Message, Outcome, Stack,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::dispatch,
    hooks,
    placement::{self, Kind},
    settle::run_in_place,
    turns::Queues,
};

/// Runs the messages of one key one at a time, in the order they arrived, and those of different
/// keys side by side.
///
/// Put it outermost. What the layers inside would retry, defer or requeue waits here and runs again
/// in place, so nothing overtakes it; such a wait holds a prefetch slot. Only a dead-lettered or parked
/// message is passed. Attempts made in place are not stored, so another process begins them again.
///
/// A message keeps its key's turn until it is settled, and so until what it
/// [publishes](Outcome::and_publish) is confirmed.
///
/// One replica works at a time, and the others stand by. `Worker::order_by` sets all this up.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// let order = OrderByKeyLayer::new(|message| message.envelope().correlation_id().to_owned());
/// ```
#[derive(Clone)]
pub struct OrderByKeyLayer<K> {
    key_of: KeyOf<K>,
    queues: Arc<Queues<K>>,
}

impl<K: Hash + Eq + Clone + Send + 'static> OrderByKeyLayer<K> {
    /// Orders by the key that `key_of` gives.
    pub fn new(key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> Self {
        Self { key_of: Arc::new(key_of), queues: Queues::new() }
    }
}

/// The service of [`OrderByKeyLayer`].
#[derive(Clone)]
pub struct OrderByKey<S, K> {
    inner: S,
    layer: OrderByKeyLayer<K>,
}

impl<S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static> Service<Message>
    for OrderByKey<S, K>
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    /// It is always ready, since the next message may have another key.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        // The consumer may have to hand deliveries back before it has made its first call.
        if let Some(message) = Message::current() {
            message.source().keep_order();
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Message) -> Self::Future {
        message.source().keep_order();
        if message.is_withdrawn() {
            return ready(Ok(Outcome::requeue())).boxed();
        }
        let place_in_line = self.layer.queues.join((self.layer.key_of)(&message), 1);
        run_in_order(place_in_line, self.inner.clone(), message).map(Ok).boxed()
    }
}

async fn run_in_order(
    place_in_line: impl Future<Output: Send> + Send + 'static,
    inner: impl Stack + Clone,
    mut message: Message,
) -> Outcome {
    if let Err(refusal) = placement::enter(&mut message, Kind::OrderByKey) {
        return refusal;
    }
    // The consumer runs a delivery again after a failed commit, or a timeout further out. It then still
    // has its place, and later its turn, which it gives up only when it is settled.
    let place = hooks::hold(&mut message, Arc::new(Mutex::new(maybe_done(place_in_line.boxed()))));
    let turn = poll_fn(|cx| place.lock().poll_unpin(cx));
    if message.wait(at_rest(turn, &message)).await.is_none() {
        return Outcome::requeue();
    }

    let run = move |message| {
        let inner = inner.clone();
        async move { dispatch(inner, &message).await }
    };
    run_in_place(message, run).await
}

async fn at_rest<T>(wait: impl Future<Output = T>, message: &Message) -> T {
    let mut wait = pin!(wait);
    if let Some(done) = wait.as_mut().now_or_never() {
        return done;
    }
    let _resting = message.rest();
    wait.await
}

layer_and_accessors!(OrderByKeyLayer<K>, OrderByKey);
opaque_debug!(OrderByKeyLayer<K>);
opaque_debug!(OrderByKey<S, K>);
