use std::{fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sqlx::{FromRow, PgPool};
use tokio::time::Instant;
use tower_rabbitmq::{
    BoxError, Message,
    dedup::{Claim, DedupStore, Unpublished},
};
use tower_rabbitmq_layers::placement::{self, Kind};

use crate::{
    Transaction,
    sql::{PRUNE_EVERY, run_alone, seconds},
};

/// A handled key does not expire while it has publishes that were never confirmed.
const CLAIM: &str = "
    WITH granted AS (
        INSERT INTO tower_rabbitmq_dedup AS record (queue, key_hash, claim, expires_at)
        VALUES ($1, sha256($2), gen_random_uuid(), clock_timestamp() + make_interval(secs => $3))
        ON CONFLICT (queue, key_hash) DO UPDATE SET claim = excluded.claim, expires_at = excluded.expires_at
        WHERE record.expires_at <= clock_timestamp()
            AND (record.claim IS NOT NULL OR record.unpublished IS NULL)
        RETURNING claim
    )
    SELECT (SELECT claim::text FROM granted), handled.queue IS NOT NULL, handled.unpublished
    FROM (SELECT) AS one_row
    LEFT JOIN tower_rabbitmq_dedup AS handled
        ON handled.queue = $1 AND handled.key_hash = sha256($2) AND handled.claim IS NULL";

const RECORD: &str = "
    UPDATE tower_rabbitmq_dedup
    SET claim = NULL, expires_at = clock_timestamp() + make_interval(secs => $4), unpublished = $5
    WHERE queue = $1 AND key_hash = sha256($2) AND claim = $3::uuid";

const FORGET: &str =
    "UPDATE tower_rabbitmq_dedup SET unpublished = NULL WHERE queue = $1 AND key_hash = sha256($2)";

const RELEASE: &str = "DELETE FROM tower_rabbitmq_dedup WHERE queue = $1 AND key_hash = sha256($2) AND claim = $3::uuid";

/// A lapsed claim stays a day, since its handler may yet finish.
const PRUNE: &str = "
    DELETE FROM tower_rabbitmq_dedup
    WHERE expires_at < now() AND unpublished IS NULL
        AND (claim IS NULL OR expires_at < now() - interval '1 day')";

/// A [`DedupStore`] that all replicas share. Leases run on the database's clock.
///
/// It gives each handler a [`Transaction`]. If the lease has passed to another replica by the time
/// the handler acks, that transaction is rolled back, so its effects still happen once.
///
/// If the ack has a destination or [publishes](tower_rabbitmq::Outcome::and_publish), those are kept
/// in the same transaction. Until the broker has confirmed them, any delivery of the message
/// publishes them again, without running the handler.
#[derive(Clone)]
pub struct PgStore {
    pool: PgPool,
    retention: Duration,
    pruned_at: Arc<Mutex<Option<Instant>>>,
}

/// A claim in a [`PgStore`]. Dropped unused, it lapses with its lease.
#[derive(Debug)]
pub struct PgClaim {
    queue: String,
    key: Vec<u8>,
    claim: String,
    transaction: Transaction,
    unpublished: Option<Unpublished>,
}

impl PgStore {
    /// A store that keeps a handled key for 24 hours, and prunes once a minute while it is in use.
    pub fn new(pool: PgPool) -> Self {
        Self { pool, retention: Duration::from_secs(24 * 3600), pruned_at: Arc::default() }
    }

    /// How long a handled key is kept. A duplicate that comes later runs again. A key is kept
    /// longer if the broker has not yet confirmed its publishes.
    #[must_use]
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    async fn record(
        &self,
        PgClaim { queue, key, claim, transaction, unpublished }: &PgClaim,
    ) -> Result<(), BoxError> {
        let unpublished = unpublished.as_ref().map(serde_json::to_string).transpose()?;
        let record = || {
            sqlx::query(RECORD)
                .bind(queue)
                .bind(key)
                .bind(claim)
                .bind(seconds(self.retention))
                .bind(&unpublished)
        };
        let Some(mut transaction) = transaction.end().await else {
            return Ok(run_alone(&self.pool, record).await.map(drop)?);
        };
        if record().execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(
                "the claim lapsed and passed to another, so the transaction was rolled back".into(),
            );
        }
        Ok(transaction.commit().await?)
    }

    fn prune_if_due(&self) {
        let mut pruned_at = self.pruned_at.lock();
        if pruned_at.is_none_or(|at| at.elapsed() >= PRUNE_EVERY) {
            *pruned_at = Some(Instant::now());
            let pool = self.pool.clone();
            tokio::spawn(async move {
                if let Err(error) = run_alone(&pool, || sqlx::query(PRUNE)).await {
                    tracing::warn!(
                        error = error.to_string(),
                        "old deduplication keys were not pruned"
                    );
                }
            });
        }
    }
}

impl DedupStore for PgStore {
    type Token = PgClaim;

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<PgClaim>, BoxError> {
        self.prune_if_due();
        let (queue, key) = (message.source().scope().to_owned(), key.as_bytes().to_vec());
        let query = || sqlx::query(CLAIM).bind(&queue).bind(&key).bind(seconds(lease));
        let row = run_alone(&self.pool, query).await?.ok_or(sqlx::Error::RowNotFound)?;
        let found = <(Option<String>, bool, Option<String>)>::from_row(&row)?;
        Ok(match found {
            (Some(claim), ..) => {
                // No order is refused for entering a transaction, only for what then stands inside it.
                drop(placement::enter(message, Kind::Transaction));
                let transaction = Transaction::new(self.pool.clone());
                message.insert_extension(transaction.clone());
                Claim::Granted(PgClaim { queue, key, claim, transaction, unpublished: None })
            }
            (None, true, Some(kept)) => Claim::Unpublished(serde_json::from_str(&kept)?),
            (None, true, None) => Claim::Done,
            (None, false, _) => Claim::Held,
        })
    }

    async fn commit(&self, claim: PgClaim) -> Result<(), BoxError> {
        let committed = self.record(&claim).await;
        if committed.is_err() {
            // Or the retry would wait for the lease. If the commit went through after all, this does nothing.
            let _ = self.release(claim).await;
        }
        committed
    }

    async fn release(
        &self,
        PgClaim { queue, key, claim, transaction, .. }: PgClaim,
    ) -> Result<(), BoxError> {
        // Dropping it rolls it back, and frees its connection for the next statement.
        drop(transaction.end().await);
        run_alone(&self.pool, || sqlx::query(RELEASE).bind(&queue).bind(&key).bind(&claim)).await?;
        Ok(())
    }

    fn keep(&self, claim: &mut PgClaim, unpublished: &Unpublished) -> bool {
        claim.unpublished = Some(unpublished.clone());
        true
    }

    async fn forget(&self, key: &str, message: &Message) -> Result<(), BoxError> {
        let queue = message.source().scope();
        run_alone(&self.pool, || sqlx::query(FORGET).bind(queue).bind(key.as_bytes())).await?;
        Ok(())
    }
}

impl fmt::Debug for PgStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").field("retention", &self.retention).finish_non_exhaustive()
    }
}
