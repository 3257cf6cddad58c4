use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tower::BoxError;

use super::Unpublished;
use crate::Message;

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
    /// It has been handled, and was a request, whose answer is [remembered](DedupStore::remember).
    Answered(Unpublished),
    /// It has been handled, and what its outcome was to publish is [kept](DedupStore::keep).
    Unpublished(Unpublished),
}

/// Where claims and handled keys are kept. A call that takes over 30 s is dropped, and counts as failed.
pub trait DedupStore: Send + Sync + 'static {
    /// Proof of a granted claim. If it is dropped unused, the claim must lapse with its lease.
    type Token: Send;

    /// For a store that has room for only so many claims. Each holds one of these permits, and a message
    /// waits for its own without a bound. By default there is no limit.
    fn permits(&self) -> Option<Arc<Semaphore>> {
        None
    }

    /// Claims `key` in the message's [scope](crate::Source::scope), for `lease`. The key is already
    /// apart from those of other virtual hosts and types. The store may attach an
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

    /// Has the commit write a request's `answer` with the record, for [`Claim::Answered`]. By default it is
    /// not, and a request that is sent again gets no reply.
    fn remember(&self, token: &mut Self::Token, answer: &Unpublished) {
        let _ = (token, answer);
    }

    /// Whether the store keeps `unpublished` with the record, which by default it does not.
    ///
    /// A message that is recorded is acked unrun, so its record must not be written while a copy or
    /// a publish is still owed. By default the commit therefore comes after their confirms. A store
    /// that commits the handler's effects has to commit first, or others could hear of effects that
    /// are then rolled back. It writes `unpublished` in that commit, and answers
    /// [`Claim::Unpublished`] until it is told to [`forget`](Self::forget) it.
    ///
    /// It is not asked about an ack with [work before it](crate::Outcome::before_ack), which cannot be kept.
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
