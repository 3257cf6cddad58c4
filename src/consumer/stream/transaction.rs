//! A checkpoint in the handler's own transaction.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{Layer, Service};
use tower_rabbitmq_layers::{
    BoxError, Message, Outcome, Stack, Verdict,
    dedup::Unpublished,
    handler::box_error,
    hooks,
    placement::{self, Kind},
};

use super::{
    store::{Checkpoint, Commit},
    term::Term,
};

/// The extension by which a reader tells this layer what finishing a message comes to.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) term: Arc<Term>,
    pub(super) checkpoint: Checkpoint,
}

/// Gives each run of a handler a transaction of the reader's store, and commits the reader's
/// checkpoint in it. What the handler writes there happens once for each offset.
///
/// Put it inside the retry layer and outside the timeout. The reader needs a
/// [store](super::Reader::checkpoint) that has transactions and a [window](super::Reader::window) of
/// 1, and otherwise stops with an error.
///
/// What an ack publishes is [kept](super::CheckpointStore::keep) in the transaction, and sent after the
/// commit. Anything but an ack is rolled back. A failure while the store is away costs no attempt.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TransactionLayer;

impl TransactionLayer {
    /// The layer, which has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for TransactionLayer {
    type Service = Transactional<S>;

    fn layer(&self, inner: S) -> Transactional<S> {
        Transactional { inner }
    }
}

/// The service of [`TransactionLayer`].
#[derive(Clone, Debug)]
pub struct Transactional<S> {
    inner: S,
}

impl<S: Stack + Clone> Service<Message> for Transactional<S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let unready = self.inner.clone();
        run(std::mem::replace(&mut self.inner, unready), message).map(Ok).boxed()
    }
}

async fn run(mut ready: impl Stack, mut message: Message) -> Outcome {
    if let Err(refusal) = placement::enter(&mut message, Kind::Transaction) {
        return refusal;
    }
    let Some(place) = message.extension::<Position>().cloned() else {
        let why = "a `TransactionLayer` works only in the stack of a `stream::Reader`";
        return placement::refuse(&message, why);
    };
    let Position { term, checkpoint } = &place;
    if message.source().prefetch() > 1 {
        return placement::refuse(&message, "a `TransactionLayer` needs a window of 1");
    }
    // An earlier run was committed, and then failed in a layer further out.
    if term.has_saved(*checkpoint) {
        return Outcome::ack();
    }

    // At a strict isolation level, a save during the transaction would make its commit fail.
    if term.has_unsaved() {
        match message.wait(term.save()).await {
            Some(Ok(())) => {}
            Some(Err(error)) => return Outcome::defer().with_error(error),
            None => return Outcome::requeue(),
        }
    }
    match message.wait(term.kept(*checkpoint)).await {
        Some(Ok(None)) => {}
        Some(Ok(Some(kept))) => return kept.into(),
        Some(Err(error)) => return Outcome::defer().with_error(error),
        None => return Outcome::requeue(),
    }
    let Some(commit) = term.transaction(*checkpoint, &mut message) else {
        let why = "a `TransactionLayer` needs a checkpoint store that has transactions";
        return placement::refuse(&message, why);
    };

    let result = ready.call(message.clone()).await.map_err(box_error);
    let outcome = Outcome::from_result(result, &message);
    if outcome.verdict() == Verdict::Ack {
        let handled = message.clone();
        return hooks::on_ack(outcome, &message, |ack| place.commit(commit, ack, handled)).await;
    }
    drop(commit);
    // The handler writes to the store, so an outage there looks like a failure of its own.
    if outcome.verdict() == Verdict::Retry
        && let Err(error) = term.save().await
    {
        return Outcome::defer().with_error(error);
    }
    outcome
}

impl Position {
    async fn commit(
        self,
        commit: Commit,
        ack: Outcome,
        message: Message,
    ) -> Result<Outcome, BoxError> {
        let owed = Unpublished::owed_by(&ack, &message);
        if owed.is_some_and(|owed| self.term.keep_with(&message, &owed)) {
            let committed = self.term.commit_keeping(commit, self.checkpoint).await;
            let is_to_be_sent = self.once_given_up(committed, &message).await?;
            return Ok(if is_to_be_sent { ack } else { Outcome::ack() });
        }
        Ok(ack.before_ack(async move {
            let committed = self.term.commit(commit, self.checkpoint).await;
            self.once_given_up(committed, &message).await
        }))
    }

    /// If the term has ended, the message is not at fault. So the failure waits until the reader has given
    /// that up, and cannot set it aside.
    async fn once_given_up<T>(
        &self,
        committed: Result<T, BoxError>,
        message: &Message,
    ) -> Result<T, BoxError> {
        if committed.is_err() && self.term.has_ended() {
            message.settlement().await;
        }
        committed
    }
}
