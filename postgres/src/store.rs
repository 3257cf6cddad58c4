use std::{fmt, sync::Arc, time::Duration};

use sqlx::PgPool;
use tokio::sync::Semaphore;
use tower_rabbitmq::{
    BoxError, Message,
    dedup::{Claim, DedupStore, Unpublished},
};
use tower_rabbitmq_layers::placement::{self, Kind};

use crate::{
    Transaction,
    inbox::Entry,
    pools::SharedPool,
    pruning::{PRUNE_INBOX, Pruning},
    sql::{begin_read_committed, run_alone},
    transaction::{Owned, begin},
};

/// A [`DedupStore`] that all replicas share. It records a message's id in the [`Transaction`] that it
/// gives the handler, so a crash leaves nothing to wait for.
///
/// A duplicate of a message that is running is deferred. If that run has made no statement for a whole
/// [lease](tower_rabbitmq::DedupLayer::lease), the duplicate rolls it back and takes its place.
///
/// Each running message holds a connection. They leave a fifth of the pool free, also where several stores
/// share it, and further messages wait for their turn.
///
/// If the ack has a destination or [publishes](tower_rabbitmq::Outcome::and_publish), those are kept
/// in the same transaction. Until the broker has confirmed them, any delivery of the message
/// publishes them again, without running the handler.
#[derive(Clone)]
pub struct PgStore {
    shared: Arc<SharedPool>,
    retention: Duration,
    pruning: Pruning,
}

/// A claim in a [`PgStore`]. Dropping it rolls its transaction back.
pub struct PgClaim {
    entry: Entry,
    transaction: Owned,
    unpublished: Option<Unpublished>,
    answer: Option<Unpublished>,
}

impl PgStore {
    /// A store that keeps a handled key for 24 hours, and prunes once a minute while it is in use.
    pub fn new(pool: PgPool) -> Self {
        let retention = Duration::from_secs(24 * 3600);
        Self { shared: SharedPool::of(pool), retention, pruning: Pruning::default() }
    }

    /// How long a handled key is kept, from when its run began. A duplicate that comes later runs again. A
    /// key is kept longer if the broker has not yet confirmed its publishes.
    #[must_use]
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    fn pool(&self) -> &PgPool {
        self.shared.pool()
    }

    /// For a run that has no effects left to commit.
    async fn record_alone(&self, claim: &PgClaim) -> Result<(), BoxError> {
        let mut transaction = begin_read_committed(self.pool()).await?;
        if let Claim::Held = claim.entry.insert(&mut transaction, self.retention).await? {
            return Err("another replica has begun to handle this message".into());
        }
        claim.attach(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }
}

impl PgClaim {
    async fn attach(&self, transaction: &mut sqlx::PgConnection) -> Result<(), BoxError> {
        match (&self.unpublished, &self.answer) {
            (None, None) => Ok(()),
            (kept, answer) => self.entry.attach(transaction, kept.as_ref(), answer.as_ref()).await,
        }
    }
}

impl DedupStore for PgStore {
    type Token = PgClaim;

    fn permits(&self) -> Option<Arc<Semaphore>> {
        Some(self.shared.transactions())
    }

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<PgClaim>, BoxError> {
        self.pruning.start_if_due(self.pool(), PRUNE_INBOX);
        let (entry, mut open) = (Entry::new(key, message), begin(self.pool()).await?);
        let refusal = match entry.insert(&mut open, self.retention).await? {
            Claim::Granted(()) => {
                // No order is refused for entering a transaction, only for what then stands inside it.
                drop(placement::enter(message, Kind::Transaction));
                let transaction = Transaction::with_entry(self.pool().clone(), open, entry.clone());
                message.insert_extension(transaction.clone());
                let transaction = Owned(transaction);
                let claim = PgClaim { entry, transaction, unpublished: None, answer: None };
                return Ok(Claim::Granted(claim));
            }
            Claim::Done => Claim::Done,
            Claim::Answered(answer) => Claim::Answered(answer),
            Claim::Unpublished(kept) => Claim::Unpublished(kept),
            _ => Claim::Held,
        };
        open.rollback().await?;
        if let Claim::Held = refusal {
            run_alone(self.pool(), entry.end_an_idle_holder(lease)).await?;
        }
        Ok(refusal)
    }

    async fn commit(&self, claim: PgClaim) -> Result<(), BoxError> {
        let Owned(transaction) = &claim.transaction;
        if let Some(mut open) = transaction.end().await {
            let committing = async {
                claim.attach(&mut open).await?;
                Ok(transaction.commit(open).await?)
            };
            match committing.await {
                // The server may end a transaction for being idle, which is no reason to repeat a handler
                // that never used it.
                Err(_) if !transaction.was_used() => {}
                committed => return committed,
            }
        }
        // A stream's checkpoint has committed the entry, and its publishes too.
        if transaction.is_committed() && claim.answer.is_none() {
            return Ok(());
        }
        self.record_alone(&claim).await
    }

    async fn release(&self, claim: PgClaim) -> Result<(), BoxError> {
        // It is awaited, or a retry that comes at once would meet the lock.
        match claim.transaction.0.end().await {
            Some(open) => Ok(open.rollback().await?),
            None => Ok(()),
        }
    }

    fn remember(&self, claim: &mut PgClaim, answer: &Unpublished) {
        claim.answer = Some(answer.clone());
    }

    fn keep(&self, claim: &mut PgClaim, unpublished: &Unpublished) -> bool {
        claim.unpublished = Some(unpublished.clone());
        true
    }

    async fn forget(&self, key: &str, message: &Message) -> Result<(), BoxError> {
        run_alone(self.pool(), Entry::new(key, message).forget_unpublished()).await?;
        Ok(())
    }
}

impl fmt::Debug for PgClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgClaim").finish_non_exhaustive()
    }
}

impl fmt::Debug for PgStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").field("retention", &self.retention).finish_non_exhaustive()
    }
}
