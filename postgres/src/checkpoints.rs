//! Checkpoints and leases for the readers of streams. Most statements take the stream, the reader, the
//! holder and the lease's seconds as their first four values.
//!
//! A reader's rows are under its stream's name, unless another virtual host had that first. They are then
//! under a [qualified name](names_of). A holder is unique, so with one it does no harm to look under both.

use std::fmt;

use sqlx::{FromRow, PgPool};
use tower_rabbitmq::{
    BoxError, Message,
    dedup::Unpublished,
    stream::{Checkpoint, CheckpointStore, Claim, Commit, Lease, Saved},
};

use crate::{
    Transaction,
    pruning::{PRUNE_INBOX, Pruning},
    sql::{Statement, run_alone, seconds},
    transaction::Owned,
};

/// Takes both names, the reader and the virtual host, and answers whether the plain name is this host's.
/// It writes only once, since a write would conflict with the transaction of the replica that reads.
const OWNS_THE_NAME: &str = "
    WITH qualified AS (
        SELECT FROM tower_rabbitmq_checkpoints WHERE stream = $2 AND reader = $3
    ), owner AS (
        SELECT virtual_host FROM tower_rabbitmq_checkpoints
        WHERE stream = $1 AND reader = $3 AND virtual_host IS NOT NULL
    ), taken AS (
        INSERT INTO tower_rabbitmq_checkpoints AS plain (stream, reader, virtual_host)
        SELECT $1, $3, $4 WHERE NOT EXISTS (SELECT FROM qualified) AND NOT EXISTS (SELECT FROM owner)
        ON CONFLICT (stream, reader) DO UPDATE SET virtual_host = coalesce(plain.virtual_host, $4)
        RETURNING virtual_host
    )
    SELECT FROM (SELECT * FROM owner UNION SELECT * FROM taken) AS plain
    WHERE virtual_host = $4 AND NOT EXISTS (SELECT FROM qualified)";

/// Takes the scope, the message's fingerprint and its offset, and gives no row if that message has been
/// committed at an earlier offset. The same offset is no duplicate, but a reader that was moved back.
const IS_THE_FIRST: &str = "
    INSERT INTO tower_rabbitmq_dedup AS seen (queue, key_hash, expires_at, stream_offset)
    VALUES ($1, $2, clock_timestamp() + interval '1 day', $3)
    ON CONFLICT (queue, key_hash) DO UPDATE SET expires_at = excluded.expires_at, stream_offset = $3
    WHERE seen.stream_offset >= $3 OR seen.expires_at <= clock_timestamp()
    RETURNING true";

/// It waits for a commit that has the checkpoint's row, and so reads what that wrote.
const CLAIM: &str = "
    WITH granted AS (
        INSERT INTO tower_rabbitmq_leases AS lease (stream, reader, holder, expires_at)
        VALUES ($1, $2, $3, clock_timestamp() + make_interval(secs => $4))
        ON CONFLICT (stream, reader) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at
        WHERE lease.holder = excluded.holder OR lease.expires_at <= clock_timestamp()
        RETURNING stream, reader, holder
    )
    INSERT INTO tower_rabbitmq_checkpoints (stream, reader, holder, virtual_host)
    SELECT stream, reader, holder, $5 FROM granted
    ON CONFLICT (stream, reader) DO UPDATE SET holder = excluded.holder, informed_holder = excluded.holder
    RETURNING next_offset, fingerprint";

const SAVE: &str = "
    WITH renewed AS (
        UPDATE tower_rabbitmq_leases SET expires_at = clock_timestamp() + make_interval(secs => $4)
        WHERE stream = ANY($1) AND reader = $2 AND holder = $3
        RETURNING holder
    ), advanced AS (
        UPDATE tower_rabbitmq_checkpoints
        SET next_offset = $5, fingerprint = $6, unpublished = CASE WHEN unpublished_offset >= $5 THEN unpublished END
        WHERE stream = ANY($1) AND reader = $2 AND holder = (SELECT holder FROM renewed)
            AND coalesce(next_offset, -1) < $5
    )
    SELECT true FROM tower_rabbitmq_checkpoints
    WHERE stream = ANY($1) AND reader = $2 AND holder = (SELECT holder FROM renewed)";

/// A process that freezes between this and its commit would keep the row from the next holder, so the
/// server ends its session once the lease is over.
const ADVANCE: &str = "
    UPDATE tower_rabbitmq_checkpoints SET next_offset = $5, fingerprint = $6, unpublished = NULL
    WHERE stream = ANY($1) AND reader = $2 AND holder = $3 AND coalesce(next_offset, -1) < $5
    RETURNING set_config('idle_in_transaction_session_timeout', ($4 * 1000)::bigint::text, true)";

/// As `ADVANCE`, but the reader stays before this message, so that it is read again after a crash.
const KEEP: &str = "
    UPDATE tower_rabbitmq_checkpoints
    SET unpublished = $6, unpublished_offset = $5, informed_holder = holder,
        next_offset = $5, fingerprint = CASE WHEN next_offset = $5 THEN fingerprint END
    WHERE stream = ANY($1) AND reader = $2 AND holder = $3 AND coalesce(next_offset, -1) <= $5
    RETURNING set_config('idle_in_transaction_session_timeout', ($4 * 1000)::bigint::text, true)";

const KEPT: &str = "
    SELECT CASE WHEN unpublished_offset = $4 THEN unpublished END FROM tower_rabbitmq_checkpoints
    WHERE stream = ANY($1) AND reader = $2 AND holder = $3
    FOR SHARE";

const RELEASE: &str =
    "DELETE FROM tower_rabbitmq_leases WHERE stream = ANY($1) AND reader = $2 AND holder = $3";

/// A [`CheckpointStore`] that all replicas share. Leases run on the database's clock.
///
/// Under a [`TransactionLayer`](tower_rabbitmq::stream::TransactionLayer) it gives each run a
/// [`Transaction`], and commits the checkpoint in that. It is the transaction of a [`PgStore`](crate::PgStore)
/// further out, if that has the same pool. The lease is renewed on another connection
/// meanwhile, so the pool needs two for each reader. If a message is in the stream twice, with the same
/// [fingerprint](Message::fingerprint), and is read again within a day, its second run is rolled back.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_rabbitmq::{BoxError, Json, Report, prelude::*, stream::*};
/// use tower_rabbitmq_postgres::{PgCheckpoints, Transaction, migrate};
///
/// async fn add_up(transaction: Transaction, Json(cents): Json<i64>) -> Result<(), BoxError> {
///     let update = sqlx::query("UPDATE totals SET cents = cents + $1").bind(cents);
///     update.execute(&mut *transaction.connection().await?).await?;
///     Ok(())
/// }
///
/// async fn run(broker: Broker, pool: sqlx::PgPool) -> Result<Report, BoxError> {
///     migrate(&pool).await?;
///     let reader = Reader::new(&broker, "payments", Start::First)
///         .checkpoint("totals", PgCheckpoints::new(pool));
///     let stack = ServiceBuilder::new().layer(TransactionLayer::new()).service(handler(add_up));
///     Ok(Supervisor::new(&broker).reader(reader, stack).run().await?)
/// }
/// ```
#[derive(Clone)]
pub struct PgCheckpoints {
    pool: PgPool,
    pruning: Pruning,
}

impl PgCheckpoints {
    /// A store in the tables that [`migrate`](crate::migrate) makes.
    pub fn new(pool: PgPool) -> Self {
        Self { pool, pruning: Pruning::default() }
    }
}

/// RabbitMQ reserves the names that begin with `amq.`, so no stream has the second.
fn names_of(Lease { virtual_host, stream, .. }: &Lease) -> [String; 2] {
    [stream.clone(), format!("amq.\"{}\"/{stream}", virtual_host.replace('"', "\"\""))]
}

fn about_holder(sql: &'static str, lease: &Lease) -> Statement<'static> {
    sqlx::query(sql).bind(names_of(lease)).bind(&lease.reader).bind(&lease.holder)
}

fn about_lease(sql: &'static str, lease: &Lease) -> Statement<'static> {
    about_holder(sql, lease).bind(seconds(lease.duration))
}

fn about_checkpoint(
    sql: &'static str,
    lease: &Lease,
    checkpoint: Option<Checkpoint>,
) -> Statement<'static> {
    let next_offset = checkpoint.map(|it| it.next_offset.cast_signed());
    let fingerprint = checkpoint.and_then(|it| it.fingerprint).map(u64::cast_signed);
    about_lease(sql, lease).bind(next_offset).bind(fingerprint)
}

impl CheckpointStore for PgCheckpoints {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        let ([plain, qualified], Lease { virtual_host, reader, holder, .. }) =
            (names_of(lease), lease);
        let asking = sqlx::query(OWNS_THE_NAME).bind(&plain).bind(&qualified);
        let asking = asking.bind(reader).bind(virtual_host);
        let name = if run_alone(&self.pool, asking).await?.is_some() { &plain } else { &qualified };
        let claiming = sqlx::query(CLAIM).bind(name).bind(reader).bind(holder);
        let claiming = claiming.bind(seconds(lease.duration)).bind(virtual_host);
        let Some(row) = run_alone(&self.pool, claiming).await? else {
            return Ok(Claim::Held);
        };
        let (next_offset, fingerprint) = <(Option<i64>, Option<i64>)>::from_row(&row)?;
        let fingerprint = fingerprint.map(i64::cast_unsigned);
        Ok(Claim::Granted(next_offset.map(|it| Checkpoint::new(it.cast_unsigned(), fingerprint))))
    }

    async fn save(&self, lease: &Lease, checkpoint: Option<Checkpoint>) -> Result<Saved, BoxError> {
        let row = run_alone(&self.pool, about_checkpoint(SAVE, lease, checkpoint)).await?;
        Ok(row.map_or(Saved::Fenced, |_| Saved::Done))
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        run_alone(&self.pool, about_holder(RELEASE, lease)).await?;
        Ok(())
    }

    fn begin(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
        message: &mut Message,
    ) -> Option<Commit> {
        let transaction = Transaction::join_or_attach(&self.pool, message);
        self.pruning.start_if_due(&self.pool, PRUNE_INBOX);
        Some(Box::pin(commit(
            Owned(transaction),
            message.clone(),
            self.pool.clone(),
            lease.clone(),
            checkpoint,
        )))
    }

    fn keep(&self, message: &Message, unpublished: &Unpublished) -> bool {
        // With no effects, there is nothing that a publish could tell of too early.
        let with_effects = message.extension::<Transaction>().filter(|it| it.was_used());
        with_effects.is_some_and(|it| it.unpublished().set(unpublished.clone()).is_ok())
    }

    async fn kept(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
    ) -> Result<Option<Unpublished>, BoxError> {
        let row = run_alone(&self.pool, about_holder(KEPT, lease).bind(offset_before(checkpoint)));
        let row = row.await?.ok_or("the lease has passed to another replica")?;
        let (kept,) = <(Option<String>,)>::from_row(&row)?;
        Ok(kept.as_deref().map(serde_json::from_str).transpose()?)
    }
}

fn offset_before(checkpoint: Checkpoint) -> i64 {
    checkpoint.next_offset.cast_signed() - 1
}

async fn commit(
    owned: Owned,
    message: Message,
    pool: PgPool,
    lease: Lease,
    checkpoint: Checkpoint,
) -> Result<Saved, BoxError> {
    let (Owned(transaction), offset) = (&owned, offset_before(checkpoint));
    let advance = || about_checkpoint(ADVANCE, &lease, Some(checkpoint));
    let Some(mut open) = transaction.end().await else {
        if transaction.was_used() {
            return Err("the transaction was rolled back by a layer further out".into());
        }
        return Ok(run_alone(&pool, advance()).await?.map_or(Saved::Fenced, |_| Saved::Done));
    };

    let unpublished = transaction.unpublished().get();
    let fencing = match unpublished {
        Some(kept) => about_lease(KEEP, &lease).bind(offset).bind(serde_json::to_string(kept)?),
        None => advance(),
    };
    // This comes first, since it limits how long the transaction can keep its locks.
    if fencing.fetch_optional(&mut *open).await?.is_none() {
        return Ok(Saved::Fenced);
    }
    let is_the_first = sqlx::query(IS_THE_FIRST).bind(message.source().scope());
    let is_the_first = is_the_first.bind(message.fingerprint().to_be_bytes()).bind(offset);
    if is_the_first.fetch_optional(&mut *open).await?.is_none() {
        open.rollback().await?;
        return Ok(run_alone(&pool, advance()).await?.map_or(Saved::Fenced, |_| Saved::Duplicate));
    }
    // After a crash, the inbox is the first to be asked about this message.
    if let Some((entry, kept)) = transaction.entry().zip(unpublished) {
        entry.attach(&mut open, Some(kept), None).await?;
    }
    transaction.commit(open).await?;
    Ok(Saved::Done)
}

impl fmt::Debug for PgCheckpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgCheckpoints").finish_non_exhaustive()
    }
}
