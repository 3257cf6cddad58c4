use std::{
    hash::Hash,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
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
/// in place, so nothing overtakes it; such a wait holds a prefetch slot, and should add up to less
/// than the broker's consumer timeout (30 minutes). Only a dead-lettered or parked message is
/// passed. Attempts made in place are not stored, so a restart begins them again.
///
/// A message keeps its key's turn until it is settled, and so until what it
/// [publishes](Outcome::and_publish) is confirmed.
///
/// Across replicas, declare the queue with a single active consumer. On a quorum queue two things
/// still reorder: lowering the prefetch while messages that were handed back are waiting, and a
/// message's fifth hand-back, which moves it to the back so that the delivery limit cannot drop it.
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
        let place_in_line = self.layer.queues.join((self.layer.key_of)(&message), 1);
        run_in_order(place_in_line, self.inner.clone(), message).map(Ok).boxed()
    }
}

async fn run_in_order(
    place_in_line: impl Future<Output: Send + 'static>,
    inner: impl Stack + Clone,
    mut message: Message,
) -> Outcome {
    if let Err(refusal) = placement::enter(&mut message, Kind::OrderByKey) {
        return refusal;
    }
    // When the consumer runs a delivery again, as after a failed commit, that still has its turn.
    let turn = hooks::hold(&mut message, Arc::new(Mutex::new(None)));
    if turn.lock().is_some() {
        drop(place_in_line);
    } else {
        // A message leaves its line early only when it is withdrawn, and then so are those behind it.
        let Some(granted) = message.wait(at_rest(place_in_line, &message)).await else {
            return Outcome::requeue();
        };
        *turn.lock() = Some(granted);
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
