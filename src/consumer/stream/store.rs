//! Where readers keep their places.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tower_rabbitmq_layers::{BoxError, Message, dedup::Unpublished};

/// A place in a stream, before which everything is finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The offset at which reading goes on.
    pub next_offset: u64,
    /// A hash of the message just before that, if the reader has seen one there. By this it notices
    /// a stream that was deleted and made again.
    pub fingerprint: Option<u64>,
}

impl Checkpoint {
    /// A checkpoint of the values that a store has kept.
    pub fn new(next_offset: u64, fingerprint: Option<u64>) -> Self {
        Self { next_offset, fingerprint }
    }

    /// Whether it should replace `other`.
    pub fn is_past(self, other: Option<Self>) -> bool {
        other.is_none_or(|other| self.next_offset > other.next_offset)
    }
}

/// One replica's right to be the reader of a name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lease {
    /// The stream's virtual host. Streams of one name in two of them have nothing to do with each other.
    pub virtual_host: String,
    /// The stream's name.
    pub stream: String,
    /// The reader's name.
    pub reader: String,
    /// Random text, which is new each time that a replica sets out to read.
    pub holder: String,
    /// How long a claim or a save keeps the others out.
    pub duration: Duration,
}

/// A store's answer to a [claim](CheckpointStore::claim).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// The lease is this holder's, and this is the checkpoint if there is one.
    Granted(Option<Checkpoint>),
    /// Another holder's lease has not lapsed.
    Held,
}

/// A store's answer to a [save](CheckpointStore::save) or a [`Commit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Saved {
    /// It is written.
    Done,
    /// Only the checkpoint is written, because this message was committed at an earlier offset.
    Duplicate,
    /// Nothing was written, because the lease has passed to another holder.
    Fenced,
}

/// Commits a transaction with its checkpoint, when it is polled. Dropping it rolls that back.
pub type Commit = Pin<Box<dyn Future<Output = Result<Saved, BoxError>> + Send>>;

/// Keeps a checkpoint and a lease for each pair of a stream and a reader's name.
///
/// A reader drops a call that takes over 5 s, and repeats one that fails. So each must be safe to
/// drop and to repeat.
pub trait CheckpointStore: Send + Sync + 'static {
    /// Grants the lease if nobody has it, if it has lapsed, or if it is this holder's already.
    fn claim(&self, lease: &Lease) -> impl Future<Output = Result<Claim, BoxError>> + Send;

    /// Renews the lease, even a lapsed one, unless it has passed to another. Then writes
    /// `checkpoint`, if it [is past](Checkpoint::is_past) the one that is stored.
    fn save(
        &self,
        lease: &Lease,
        checkpoint: Option<Checkpoint>,
    ) -> impl Future<Output = Result<Saved, BoxError>> + Send;

    /// Ends the lease, if it is still this holder's.
    fn release(&self, lease: &Lease) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Attaches a transaction to `message`, for a [`TransactionLayer`](super::TransactionLayer). Its
    /// commit writes `checkpoint` too, and commits nothing if the lease has passed to another.
    ///
    /// By default a store has no transactions, and gives `None`.
    fn begin(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
        message: &mut Message,
    ) -> Option<Commit> {
        let _ = (lease, checkpoint, message);
        None
    }

    /// Whether the commit of `message`'s transaction will write `unpublished` in place of the checkpoint.
    /// It is then [kept](Self::kept) until a save reaches that checkpoint.
    ///
    /// By default it does not, and the commit has to wait until those publishes are confirmed.
    fn keep(&self, message: &Message, unpublished: &Unpublished) -> bool {
        let _ = (message, unpublished);
        false
    }

    /// What a commit has [kept](Self::keep) in place of `checkpoint`. It waits for a commit that is under
    /// way, and fails if the lease has passed to another.
    fn kept(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
    ) -> impl Future<Output = Result<Option<Unpublished>, BoxError>> + Send {
        let _ = (lease, checkpoint);
        std::future::ready(Ok(None))
    }
}

pub(super) type Call<T> = BoxFuture<'static, Result<T, BoxError>>;

/// A [`CheckpointStore`] as a trait object, whose calls can be spawned.
pub(super) trait AnyStore: Send + Sync {
    fn claim(self: Arc<Self>, lease: Lease) -> Call<Claim>;
    fn save(self: Arc<Self>, lease: Lease, checkpoint: Option<Checkpoint>) -> Call<Saved>;
    fn release(self: Arc<Self>, lease: Lease) -> Call<()>;
    fn begin(&self, lease: &Lease, checkpoint: Checkpoint, message: &mut Message)
    -> Option<Commit>;
    fn keep(&self, message: &Message, unpublished: &Unpublished) -> bool;
    fn kept(self: Arc<Self>, lease: Lease, checkpoint: Checkpoint) -> Call<Option<Unpublished>>;
}

impl<S: CheckpointStore> AnyStore for S {
    fn claim(self: Arc<Self>, lease: Lease) -> Call<Claim> {
        async move { CheckpointStore::claim(&*self, &lease).await }.boxed()
    }

    fn save(self: Arc<Self>, lease: Lease, checkpoint: Option<Checkpoint>) -> Call<Saved> {
        async move { CheckpointStore::save(&*self, &lease, checkpoint).await }.boxed()
    }

    fn release(self: Arc<Self>, lease: Lease) -> Call<()> {
        async move { CheckpointStore::release(&*self, &lease).await }.boxed()
    }

    fn begin(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
        message: &mut Message,
    ) -> Option<Commit> {
        CheckpointStore::begin(self, lease, checkpoint, message)
    }

    fn keep(&self, message: &Message, unpublished: &Unpublished) -> bool {
        CheckpointStore::keep(self, message, unpublished)
    }

    fn kept(self: Arc<Self>, lease: Lease, checkpoint: Checkpoint) -> Call<Option<Unpublished>> {
        async move { CheckpointStore::kept(&*self, &lease, checkpoint).await }.boxed()
    }
}
