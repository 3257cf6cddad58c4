//! Runs a message once, however often it is delivered.
//!
//! Put it inside the concurrency limit and outside the timeout, so that a claim is short and is
//! released when the handler times out.
//!
//! ```
//! # use tower_rabbitmq_layers::{dedup::MemoryStore, *};
//! let dedup = DedupLayer::new(MemoryStore::new());
//! ```

mod memory;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

pub use self::memory::{MemoryClaim, MemoryStore};
use crate::{
    Message, Outcome, Stack, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
};

/// What a [`DedupStore`] knows of a key.
#[derive(Debug)]
#[non_exhaustive]
pub enum Claim<T> {
    /// It is ours, until the lease ends.
    Granted(T),
    /// Another has a lease on it.
    Held,
    /// It has been handled.
    Done,
}

/// Where claims and handled keys are kept.
pub trait DedupStore: Send + Sync + 'static {
    /// Proof of a granted claim. If it is dropped unused, the claim must lapse with its lease.
    type Token: Send;

    /// Claims `key` on the message's queue, for `lease`. The store may attach an extension to the
    /// message, such as a transaction for the handler.
    fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> impl Future<Output = Result<Claim<Self::Token>, BoxError>> + Send;

    /// Records the key as handled. A store that commits the handler's effects with the record must
    /// fail, and commit nothing, if the claim has passed to another.
    fn commit(&self, token: Self::Token) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Gives the claim up, so that the next delivery can have it.
    fn release(&self, token: Self::Token) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// Claims each message's id before the handler, and records it on an ack.
///
/// A recorded id is acked unrun. One claimed elsewhere is deferred, as is every message while the
/// store is away. If the record cannot be written, the message is retried.
pub struct DedupLayer<D> {
    store: Arc<D>,
    key_of: Option<Arc<KeyOf>>,
    lease: Duration,
    pause: Duration,
}

type KeyOf = dyn Fn(&Message) -> String + Send + Sync;

impl<D: DedupStore> DedupLayer<D> {
    /// Deduplicates by [id](crate::Envelope::id), in `store`.
    pub fn new(store: D) -> Self {
        Self {
            store: Arc::new(store),
            key_of: None,
            lease: Duration::from_secs(300),
            pause: Duration::from_secs(5),
        }
    }

    /// Deduplicates by this key instead.
    #[must_use]
    pub fn key(mut self, key_of: impl Fn(&Message) -> String + Send + Sync + 'static) -> Self {
        self.key_of = Some(Arc::new(key_of));
        self
    }

    /// How long a claim lasts; 5 minutes by default. It should outlast the handler, and is how long
    /// a message waits after the process that claimed it has died.
    #[must_use]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long a deferred message waits; 5 s by default.
    #[must_use]
    pub fn defer_for(mut self, pause: Duration) -> Self {
        self.pause = pause;
        self
    }

    async fn run(self, mut ready: impl Stack, mut message: Message) -> Outcome {
        let key = self
            .key_of
            .as_ref()
            .map_or_else(|| message.envelope().id().to_owned(), |key_of| key_of(&message));
        let deferred = || Outcome::defer().with_delay(self.pause);
        let token = match self.store.claim(&key, self.lease, &mut message).await {
            Ok(Claim::Granted(token)) => token,
            Ok(Claim::Done) => return Outcome::ack(),
            Ok(Claim::Held) => return deferred(),
            Err(error) => {
                tracing::warn!(error = error.to_string(), "the deduplication store is away");
                return deferred().with_error(error);
            }
        };

        let outcome = Outcome::from_result(ready.call(message.clone()).await, &message);
        if outcome.verdict() == Verdict::Ack {
            return Outcome::from_result(
                self.store.commit(token).await.map(|()| outcome),
                &message,
            );
        }
        if let Err(error) = self.store.release(token).await {
            tracing::warn!(error = error.to_string(), "a claim was not released, and will lapse");
        }
        outcome
    }
}

impl<D> Clone for DedupLayer<D> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), key_of: self.key_of.clone(), ..*self }
    }
}

/// The service of [`DedupLayer`].
pub struct Dedup<S, D> {
    inner: S,
    layer: DedupLayer<D>,
}

impl<S: Clone, D> Clone for Dedup<S, D> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<S: Stack + Clone, D: DedupStore> Service<Message> for Dedup<S, D> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let unready = self.inner.clone();
        self.layer.clone().run(std::mem::replace(&mut self.inner, unready), message).map(Ok).boxed()
    }
}

layer_and_accessors!(DedupLayer<D>, Dedup);
opaque_debug!(DedupLayer<D>);
opaque_debug!(Dedup<S, D>);
