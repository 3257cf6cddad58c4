//! Runs a message once, however often it is delivered.
//!
//! Put it inside the concurrency limit and outside the timeout, so that a claim is short and is
//! released when the handler times out. The retry and dead-letter layers go outside it, where they
//! also decide for a duplicate that only publishes what its first run still owed.
//!
//! ```
//! # use tower_rabbitmq_layers::{dedup::MemoryStore, *};
//! let dedup = DedupLayer::new(MemoryStore::new());
//! ```

mod memory;
mod unpublished;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

pub use self::{
    memory::{MemoryClaim, MemoryStore},
    unpublished::Unpublished,
};
use crate::{
    Message, Outcome, Outgoing, Stack, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    body::encode_publishes,
    driver::Observation,
    format::describe,
    handler::box_error,
    settle::{Plan, Then},
};

/// An [extension](Outcome::extensions) of the ack for a message that was not run, since it had
/// been handled already. An ack that brings back the first run's value does not have it, since that
/// value has yet to be addressed and sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Duplicate;

impl Duplicate {
    fn mark(mut outcome: Outcome) -> Outcome {
        if outcome.publishes().iter().all(Outgoing::is_addressed) {
            outcome.extensions_mut().insert(Self);
        }
        outcome
    }
}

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
    /// It has been handled, and what its outcome was to publish is [kept](DedupStore::keep).
    Unpublished(Unpublished),
}

/// Where claims and handled keys are kept.
pub trait DedupStore: Send + Sync + 'static {
    /// Proof of a granted claim. If it is dropped unused, the claim must lapse with its lease.
    type Token: Send;

    /// Claims `key` in the message's [scope](crate::Source::scope), for `lease`. The store may attach an
    /// extension to the message, such as a transaction for the handler.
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

    /// Whether the store keeps `unpublished` with the record, which by default it does not.
    ///
    /// A message that is recorded is acked unrun, so its record must not be written while a copy or
    /// a publish is still owed. By default the commit therefore comes after their confirms. A store
    /// that commits the handler's effects has to commit first, or others could hear of effects that
    /// are then rolled back. It writes `unpublished` in that commit, and answers
    /// [`Claim::Unpublished`] until it is told to [`forget`](Self::forget) it.
    ///
    /// It is not asked about an ack with [work before it](Outcome::before_ack), which cannot be kept.
    fn keep(&self, token: &mut Self::Token, unpublished: &Unpublished) -> bool {
        let _ = (token, unpublished);
        false
    }

    /// Drops what was [kept](Self::keep) for `key` in the message's scope, now that it is confirmed.
    fn forget(
        &self,
        key: &str,
        message: &Message,
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (key, message);
        std::future::ready(Ok(()))
    }
}

/// Claims each message's id before the handler, and records it on an ack.
///
/// A recorded id is acked unrun. One claimed elsewhere is deferred, as is every message while the
/// store is away. If the record cannot be written, the message is retried. An ack that has a
/// destination or publishes gets them published at least once, through a crash too.
pub struct DedupLayer<D> {
    store: Arc<D>,
    key_of: Option<Arc<KeyOf>>,
    lease: Duration,
    pause: Duration,
    has_warned_of_no_id: Arc<AtomicBool>,
}

type KeyOf = dyn Fn(&Message) -> String + Send + Sync;

impl<D: DedupStore> DedupLayer<D> {
    /// Deduplicates by [id](crate::Envelope::id), in `store`. A message that [has none](crate::Envelope::has_id)
    /// runs on every delivery, and the first of those is warned of.
    pub fn new(store: D) -> Self {
        Self {
            store: Arc::new(store),
            key_of: None,
            lease: Duration::from_secs(300),
            pause: Duration::from_secs(5),
            has_warned_of_no_id: Arc::default(),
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

    fn key_for(&self, message: &Message) -> String {
        if let Some(key_of) = &self.key_of {
            return key_of(message);
        }
        if !message.envelope().has_id() && !self.has_warned_of_no_id.swap(true, Relaxed) {
            tracing::warn!(
                queue = message.source().queue(),
                "a message has no id, so its duplicates will run too; have its producer set \
                 `message_id`, read the id with an EnvelopeLayer further out, or set `DedupLayer::key`"
            );
        }
        message.envelope().id().to_owned()
    }

    async fn run(self, mut ready: impl Stack, mut message: Message) -> Outcome {
        let key = self.key_for(&message);
        let deferred = || Outcome::defer().with_delay(self.pause);
        message.mark_waiting();
        let claim = self.store.claim(&key, self.lease, &mut message).await;
        if matches!(claim, Ok(Claim::Done | Claim::Unpublished(_))) {
            message.source().observe(Observation::Duplicate);
        }
        let token = match claim {
            Ok(Claim::Granted(token)) => token,
            Ok(Claim::Done) => return Duplicate::mark(Outcome::ack()),
            Ok(Claim::Unpublished(kept)) => {
                return self.then_forget(Duplicate::mark(kept.into()), key, message);
            }
            Ok(Claim::Held) => return deferred(),
            Err(error) => {
                warn_of(&error, &message, "the deduplication store is away");
                return deferred().with_error(error);
            }
        };

        message.mark_unstarted();
        let result = ready.call(message.clone()).await.map_err(box_error);
        // Now, since the store may keep the publishes, and must not see what a body layer would hide.
        let outcome = encode_publishes(Outcome::from_result(result, &message), &message).await;
        if outcome.verdict() != Verdict::Ack {
            release(&*self.store, token, &message).await;
            return outcome;
        }
        let recorded = self.record(token, outcome, key, &message).await;
        Outcome::from_result(recorded, &message)
    }

    async fn record(
        &self,
        mut token: D::Token,
        outcome: Outcome,
        key: String,
        message: &Message,
    ) -> Result<Outcome, BoxError> {
        let plan = Plan::of(outcome, message);
        // A copy that comes straight back to this queue would only be acked as a duplicate.
        let owes_a_copy = *plan.then() != Then::Ack && plan.wait_in_place().is_none();
        let outcome = plan.into_outcome();
        if !owes_a_copy && !outcome.may_fall_back() {
            return self.store.commit(token).await.map(|()| outcome);
        }

        let owed = Unpublished::of(&outcome, message.source().max_message_size());
        if owed.is_some_and(|owed| self.store.keep(&mut token, &owed)) {
            self.store.commit(token).await?;
            return Ok(self.then_forget(outcome, key, message.clone()));
        }
        let claim =
            OpenClaim { store: self.store.clone(), token: Some(token), message: message.clone() };
        Ok(outcome.before_ack(claim.commit()))
    }

    fn then_forget(&self, outcome: Outcome, key: String, message: Message) -> Outcome {
        let store = self.store.clone();
        outcome.before_ack(async move {
            // The message is done, so this is no reason to fail it.
            if let Err(error) = store.forget(&key, &message).await {
                let what = "a publish was not marked as confirmed, so a duplicate would repeat it";
                warn_of(&error, &message, what);
            }
            Ok(())
        })
    }
}

/// A claim that waits for confirms. If they never come it is released, so that the next delivery
/// need not wait for the lease.
struct OpenClaim<D: DedupStore> {
    store: Arc<D>,
    token: Option<D::Token>,
    message: Message,
}

impl<D: DedupStore> OpenClaim<D> {
    async fn commit(mut self) -> Result<(), BoxError> {
        match self.token.take() {
            Some(token) => self.store.commit(token).await,
            None => Ok(()),
        }
    }
}

impl<D: DedupStore> Drop for OpenClaim<D> {
    fn drop(&mut self) {
        if let Some(token) = self.token.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let store = self.store.clone();
            let message = self.message.clone();
            runtime.spawn(async move { release(&*store, token, &message).await });
        }
    }
}

async fn release<D: DedupStore>(store: &D, token: D::Token, message: &Message) {
    if let Err(error) = store.release(token).await {
        warn_of(&error, message, "a claim was not released, and will lapse");
    }
}

/// A store's error may quote the key, which may come from the body.
fn warn_of(error: &BoxError, message: &Message, what: &str) {
    let error = message.redacted(describe(&**error));
    tracing::warn!(queue = message.source().queue(), error, "{what}");
}

impl<D> Clone for DedupLayer<D> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            key_of: self.key_of.clone(),
            has_warned_of_no_id: self.has_warned_of_no_id.clone(),
            ..*self
        }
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
