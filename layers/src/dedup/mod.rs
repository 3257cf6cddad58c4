//! Runs a message once, however often it is delivered.
//!
//! Put it inside the concurrency limit, so that a claim is short, and inside the retry and dead-letter
//! layers, where they also decide for a duplicate that only publishes what its first run still owed.
//!
//! ```
//! # use tower_rabbitmq_layers::{dedup::MemoryStore, *};
//! let dedup = DedupLayer::new(MemoryStore::new());
//! ```

mod key;
mod memory;
mod open_claim;
mod store;
mod unpublished;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

pub use self::{
    key::unqualified,
    memory::{MemoryClaim, MemoryStore},
    store::{Claim, DedupStore},
    unpublished::Unpublished,
};
use self::{
    open_claim::{OpenClaim, ask, warn_of},
    unpublished::{is_a_reply, owes_a_message},
};
pub use crate::Duplicate;
use crate::{
    Message, Observation, Outcome, Outgoing, Stack, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    caller::Caller,
    handler::box_error,
    hooks,
    placement::{self, Kind},
};

const NO_ID: &str = "it has no id, so its duplicates could not be recognised; have its producer set `message_id`, \
    read the id with an EnvelopeLayer further out, or set `DedupLayer::key` or `allow_missing_id`";

/// Claims each message's id before the handler, and records it once the whole stack has answered with an ack.
///
/// A recorded id is acked unrun, and if it is a request, it gets its first answer again. One claimed elsewhere is deferred, as is every message while the
/// store is away. If the record cannot be written, the message is retried. An ack that has a
/// destination or publishes gets them published at least once, through a crash too.
pub struct DedupLayer<D> {
    store: Arc<D>,
    key_of: Option<Arc<KeyOf>>,
    lease: Duration,
    pause: Duration,
    allows_missing_id: bool,
}

type KeyOf = dyn Fn(&Message) -> String + Send + Sync;

impl<D: DedupStore> DedupLayer<D> {
    /// Deduplicates by [id](crate::Envelope::id) and type, in `store`. Each queue and virtual host is apart.
    pub fn new(store: D) -> Self {
        Self {
            store: Arc::new(store),
            key_of: None,
            lease: Duration::from_secs(300),
            pause: Duration::from_secs(5),
            allows_missing_id: false,
        }
    }

    /// Deduplicates by this key instead.
    #[must_use]
    pub fn key(mut self, key_of: impl Fn(&Message) -> String + Send + Sync + 'static) -> Self {
        self.key_of = Some(Arc::new(key_of));
        self
    }

    /// Whether a message that [has no id](crate::Envelope::has_id) runs, on every delivery. By default it is parked.
    #[must_use]
    pub fn allow_missing_id(mut self, is_allowed: bool) -> Self {
        self.allows_missing_id = is_allowed;
        self
    }

    /// How long a claim lasts; 5 minutes by default. It should outlast the handler. A duplicate waits
    /// at most this long for a process that has frozen.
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

    fn key_for(&self, message: &Message) -> Option<String> {
        match &self.key_of {
            Some(key_of) => Some(key::of_choice(message, &key_of(message))),
            None => {
                (message.envelope().has_id() || self.allows_missing_id).then(|| key::of_id(message))
            }
        }
    }

    async fn run(self, mut ready: impl Stack, mut message: Message) -> Outcome {
        if let Err(refusal) = placement::enter(&mut message, Kind::Dedup) {
            return refusal;
        }
        let Some(key) = self.key_for(&message) else {
            return Outcome::park(NO_ID).with_reason(NO_ID);
        };
        let deferred = || Outcome::defer().with_delay(self.pause);
        let claiming =
            OpenClaim::take(self.store.clone(), key.clone(), self.lease, message.clone());
        let Some(claim) = message.wait(claiming).await else { return Outcome::requeue() };
        if matches!(claim, Ok(Claim::Done | Claim::Answered(_) | Claim::Unpublished(_))) {
            message.source().report(Observation::Duplicate);
        }
        let claim = match claim {
            Ok(Claim::Granted(claim)) => claim,
            Ok(Claim::Done) => return as_duplicate(Outcome::ack(), &message),
            Ok(Claim::Answered(answer)) => return as_duplicate(answer.into(), &message),
            Ok(Claim::Unpublished(kept)) => {
                return self.then_forget(as_duplicate(kept.into(), &message), key, message);
            }
            Ok(Claim::Held) => return deferred(),
            Err(error) => {
                warn_of(&error, &message, "the deduplication store is away");
                return deferred().with_error(error);
            }
        };

        let result = ready.call(claim.message().clone()).await.map_err(box_error);
        let outcome = Outcome::from_result(result, &message);
        if outcome.verdict() != Verdict::Ack {
            claim.release().await;
            return outcome;
        }
        hooks::on_ack(outcome, &message, |last_word| self.record(claim, last_word, key)).await
    }

    async fn record(
        self,
        mut claim: OpenClaim<D>,
        outcome: Outcome,
        key: String,
    ) -> Result<Outcome, BoxError> {
        if let Some(answer) = Unpublished::answer_in(&outcome, claim.message()) {
            claim.remember(&answer);
        }
        if !owes_a_message(&outcome) && !outcome.has_work_before_ack() {
            return claim.commit().await.map(|()| outcome);
        }

        let message = claim.message().clone();
        if Unpublished::owed_by(&outcome, &message).is_some_and(|owed| claim.keep(&owed)) {
            claim.commit().await?;
            return Ok(self.then_forget(outcome, key, message));
        }
        Ok(outcome.before_ack(claim.commit()))
    }

    fn then_forget(&self, outcome: Outcome, key: String, message: Message) -> Outcome {
        let store = self.store.clone();
        outcome.before_ack(async move {
            // The message is done, so this is no reason to fail it.
            if let Err(error) = ask(message.source(), store.forget(&key, &message)).await {
                let what = "a publish was not marked as confirmed, so a duplicate would repeat it";
                warn_of(&error, &message, what);
            }
            Ok(())
        })
    }
}

/// A request that is sent again has another correlation id, and may come from another caller.
fn as_duplicate(mut outcome: Outcome, request: &Message) -> Outcome {
    if let Ok(Some(caller)) = Caller::of(request) {
        let readdress = |it| if is_a_reply(&it) { caller.reply_with(it) } else { it };
        let publishes = std::mem::take(outcome.publishes_mut());
        *outcome.publishes_mut() = publishes.into_iter().map(readdress).collect();
    }
    if outcome.publishes().iter().all(Outgoing::is_addressed) {
        outcome.extensions_mut().insert(Duplicate);
    }
    outcome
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
