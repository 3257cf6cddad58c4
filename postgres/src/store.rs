use std::{fmt, time::Duration};

use sqlx::{FromRow, PgPool};
use tower_rabbitmq::{
    BoxError, Message,
    dedup::{Claim, DedupStore, Unpublished, unqualified},
};
use tower_rabbitmq_layers::placement::{self, Kind};

use crate::{
    Transaction,
    pruning::Pruning,
    sql::{UNIQUE_VIOLATION, has_code, run_alone, seconds},
};

/// `$2` is the key, and `$3` the same without its virtual host and type. A row takes the slot of the
/// second, where earlier releases look, unless that belongs to another message. The unique index on
/// `identity` keeps one message from getting both.
///
/// A handled key does not expire while it has publishes that were never confirmed.
const CLAIM: &str = "
    WITH slot AS (
        SELECT coalesce(
            (SELECT key_hash FROM tower_rabbitmq_dedup WHERE queue = $1 AND identity = sha256($2)),
            (SELECT sha256($2) FROM tower_rabbitmq_dedup WHERE queue = $1 AND key_hash = sha256($3) AND identity IS NOT NULL),
            sha256($3)
        ) AS key_hash
    ), granted AS (
        INSERT INTO tower_rabbitmq_dedup AS record (queue, key_hash, identity, claim, expires_at)
        SELECT $1, key_hash, sha256($2), gen_random_uuid(), clock_timestamp() + make_interval(secs => $4) FROM slot
        ON CONFLICT (queue, key_hash) DO UPDATE
        SET identity = excluded.identity, claim = excluded.claim, expires_at = excluded.expires_at
        WHERE record.expires_at <= clock_timestamp()
            AND (record.claim IS NOT NULL OR record.unpublished IS NULL)
        RETURNING claim
    )
    SELECT (SELECT claim::text FROM granted), handled.queue IS NOT NULL, handled.unpublished, handled.answer
    FROM slot
    LEFT JOIN tower_rabbitmq_dedup AS handled
        ON handled.queue = $1 AND handled.key_hash = slot.key_hash AND handled.claim IS NULL
            AND (handled.expires_at > clock_timestamp() OR handled.unpublished IS NOT NULL)";

/// If the link goes silent before the commit, the server ends the session, so that the retry finds no lock.
const RECORD: &str = "
    UPDATE tower_rabbitmq_dedup
    SET claim = NULL, expires_at = clock_timestamp() + make_interval(secs => $4), unpublished = $5, answer = $6
    WHERE queue = $1 AND identity = sha256($2) AND claim = $3::uuid
    RETURNING set_config('idle_in_transaction_session_timeout', '30s', true)";

const FORGET: &str = "
    UPDATE tower_rabbitmq_dedup SET unpublished = NULL
    WHERE queue = $1 AND (identity = sha256($2) OR (identity IS NULL AND key_hash = sha256($3)))";

const RELEASE: &str = "DELETE FROM tower_rabbitmq_dedup WHERE queue = $1 AND identity = sha256($2) AND claim = $3::uuid";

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
    pruning: Pruning,
}

/// A claim in a [`PgStore`]. Dropped unused, it lapses with its lease.
#[derive(Debug)]
pub struct PgClaim {
    queue: String,
    key: Vec<u8>,
    claim: String,
    transaction: Transaction,
    unpublished: Option<Unpublished>,
    answer: Option<Unpublished>,
}

impl PgStore {
    /// A store that keeps a handled key for 24 hours, and prunes once a minute while it is in use.
    pub fn new(pool: PgPool) -> Self {
        Self { pool, retention: Duration::from_secs(24 * 3600), pruning: Pruning::default() }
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
        PgClaim { queue, key, claim, transaction, unpublished, answer }: &PgClaim,
    ) -> Result<(), BoxError> {
        let unpublished = unpublished.as_ref().map(serde_json::to_string).transpose()?;
        let answer = answer.as_ref().map(serde_json::to_string).transpose()?;
        let record = || {
            sqlx::query(RECORD)
                .bind(queue)
                .bind(key)
                .bind(claim)
                .bind(seconds(self.retention))
                .bind(&unpublished)
                .bind(&answer)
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
}

impl DedupStore for PgStore {
    type Token = PgClaim;

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<PgClaim>, BoxError> {
        self.pruning.start_if_due(&self.pool);
        let bare = unqualified(key).as_bytes();
        let (queue, key) = (message.source().scope().to_owned(), key.as_bytes().to_vec());
        let query = || sqlx::query(CLAIM).bind(&queue).bind(&key).bind(bare).bind(seconds(lease));
        let row = match run_alone(&self.pool, query).await {
            Err(error) if has_code(&error, UNIQUE_VIOLATION) => return Ok(Claim::Held),
            row => row?.ok_or(sqlx::Error::RowNotFound)?,
        };
        let found = <(Option<String>, bool, Option<String>, Option<String>)>::from_row(&row)?;
        Ok(match found {
            (Some(claim), ..) => {
                // No order is refused for entering a transaction, only for what then stands inside it.
                drop(placement::enter(message, Kind::Transaction));
                let transaction = Transaction::new(self.pool.clone());
                message.insert_extension(transaction.clone());
                Claim::Granted(PgClaim {
                    queue,
                    key,
                    claim,
                    transaction,
                    unpublished: None,
                    answer: None,
                })
            }
            (None, true, Some(kept), _) => Claim::Unpublished(serde_json::from_str(&kept)?),
            (None, true, None, Some(answer)) => Claim::Answered(serde_json::from_str(&answer)?),
            (None, true, None, None) => Claim::Done,
            (None, false, ..) => Claim::Held,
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

    fn remember(&self, claim: &mut PgClaim, answer: &Unpublished) {
        claim.answer = Some(answer.clone());
    }

    fn keep(&self, claim: &mut PgClaim, unpublished: &Unpublished) -> bool {
        claim.unpublished = Some(unpublished.clone());
        true
    }

    async fn forget(&self, key: &str, message: &Message) -> Result<(), BoxError> {
        let queue = message.source().scope();
        run_alone(&self.pool, || {
            sqlx::query(FORGET).bind(queue).bind(key.as_bytes()).bind(unqualified(key).as_bytes())
        })
        .await?;
        Ok(())
    }
}

impl fmt::Debug for PgStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").field("retention", &self.retention).finish_non_exhaustive()
    }
}
