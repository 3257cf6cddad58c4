//! Checkpoints and leases for the readers of streams. Most statements take the stream, the reader, the
//! holder and the lease's seconds as their first four values.
//!
//! A reader's rows are under its stream's name, unless another virtual host had that first. They are then
//! under a [qualified name](names_of). A holder is unique, so with one it does no harm to look under both.

use std::fmt;

use sqlx::{FromRow, PgPool, Postgres, postgres::PgArguments, query::Query};
use tower_rabbitmq::{
    BoxError, Message,
    stream::{Checkpoint, CheckpointStore, Claim, Commit, Lease, Saved},
};

use crate::{
    Transaction,
    pruning::Pruning,
    sql::{run_alone, seconds},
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
    ON CONFLICT (stream, reader) DO UPDATE SET holder = excluded.holder
    RETURNING next_offset, fingerprint";

const SAVE: &str = "
    WITH renewed AS (
        UPDATE tower_rabbitmq_leases SET expires_at = clock_timestamp() + make_interval(secs => $4)
        WHERE stream = ANY($1) AND reader = $2 AND holder = $3
        RETURNING holder
    ), advanced AS (
        UPDATE tower_rabbitmq_checkpoints SET next_offset = $5, fingerprint = $6
        WHERE stream = ANY($1) AND reader = $2 AND holder = (SELECT holder FROM renewed)
            AND coalesce(next_offset, -1) < $5
    )
    SELECT true FROM tower_rabbitmq_checkpoints
    WHERE stream = ANY($1) AND reader = $2 AND holder = (SELECT holder FROM renewed)";

/// A process that freezes between this and its commit would keep the row from the next holder, so the
/// server ends its session once the lease is over.
const ADVANCE: &str = "
    UPDATE tower_rabbitmq_checkpoints SET next_offset = $5, fingerprint = $6
    WHERE stream = ANY($1) AND reader = $2 AND holder = $3 AND coalesce(next_offset, -1) < $5
    RETURNING set_config('idle_in_transaction_session_timeout', ($4 * 1000)::bigint::text, true)";

const RELEASE: &str =
    "DELETE FROM tower_rabbitmq_leases WHERE stream = ANY($1) AND reader = $2 AND holder = $3";

/// A [`CheckpointStore`] that all replicas share. Leases run on the database's clock.
///
/// Under a [`TransactionLayer`](tower_rabbitmq::stream::TransactionLayer) it gives each run a
/// [`Transaction`], and commits the checkpoint in that. The lease is renewed on another connection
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

type Statement = Query<'static, Postgres, PgArguments>;

/// RabbitMQ reserves the names that begin with `amq.`, so no stream has the second.
fn names_of(Lease { virtual_host, stream, .. }: &Lease) -> [String; 2] {
    [stream.clone(), format!("amq.\"{}\"/{stream}", virtual_host.replace('"', "\"\""))]
}

fn about_holder(sql: &'static str, lease: &Lease) -> Statement {
    sqlx::query(sql).bind(names_of(lease)).bind(&lease.reader).bind(&lease.holder)
}

fn about_lease(sql: &'static str, lease: &Lease) -> Statement {
    about_holder(sql, lease).bind(seconds(lease.duration))
}

fn about_checkpoint(sql: &'static str, lease: &Lease, checkpoint: Option<Checkpoint>) -> Statement {
    let next_offset = checkpoint.map(|it| it.next_offset.cast_signed());
    let fingerprint = checkpoint.and_then(|it| it.fingerprint).map(u64::cast_signed);
    about_lease(sql, lease).bind(next_offset).bind(fingerprint)
}

impl CheckpointStore for PgCheckpoints {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        let ([plain, qualified], Lease { virtual_host, reader, holder, .. }) =
            (names_of(lease), lease);
        let asking = || {
            sqlx::query(OWNS_THE_NAME).bind(&plain).bind(&qualified).bind(reader).bind(virtual_host)
        };
        let name = if run_alone(&self.pool, asking).await?.is_some() { &plain } else { &qualified };
        let claiming = || {
            sqlx::query(CLAIM)
                .bind(name)
                .bind(reader)
                .bind(holder)
                .bind(seconds(lease.duration))
                .bind(virtual_host)
        };
        let Some(row) = run_alone(&self.pool, claiming).await? else {
            return Ok(Claim::Held);
        };
        let (next_offset, fingerprint) = <(Option<i64>, Option<i64>)>::from_row(&row)?;
        let fingerprint = fingerprint.map(i64::cast_unsigned);
        Ok(Claim::Granted(next_offset.map(|it| Checkpoint::new(it.cast_unsigned(), fingerprint))))
    }

    async fn save(&self, lease: &Lease, checkpoint: Option<Checkpoint>) -> Result<Saved, BoxError> {
        let row = run_alone(&self.pool, || about_checkpoint(SAVE, lease, checkpoint)).await?;
        Ok(row.map_or(Saved::Fenced, |_| Saved::Done))
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        run_alone(&self.pool, || about_holder(RELEASE, lease)).await?;
        Ok(())
    }

    fn begin(
        &self,
        lease: &Lease,
        checkpoint: Checkpoint,
        message: &mut Message,
    ) -> Option<Commit> {
        let transaction = Transaction::new(self.pool.clone());
        message.insert_extension(transaction.clone());
        self.pruning.start_if_due(&self.pool);
        Some(Box::pin(commit(
            Owned(transaction),
            message.clone(),
            self.pool.clone(),
            lease.clone(),
            checkpoint,
        )))
    }
}

async fn commit(
    owned: Owned,
    message: Message,
    pool: PgPool,
    lease: Lease,
    checkpoint: Checkpoint,
) -> Result<Saved, BoxError> {
    let advance = || about_checkpoint(ADVANCE, &lease, Some(checkpoint));
    if let Some(mut transaction) = owned.0.end().await {
        // This comes first, since it limits how long the transaction can keep its locks.
        if advance().fetch_optional(&mut *transaction).await?.is_none() {
            return Ok(Saved::Fenced);
        }
        let is_the_first = sqlx::query(IS_THE_FIRST)
            .bind(message.source().scope())
            .bind(message.fingerprint().to_be_bytes())
            .bind(checkpoint.next_offset.cast_signed() - 1);
        if is_the_first.fetch_optional(&mut *transaction).await?.is_some() {
            transaction.commit().await?;
            return Ok(Saved::Done);
        }
        // It is in the stream twice, so only the checkpoint moves.
        transaction.rollback().await?;
    }
    Ok(run_alone(&pool, advance).await?.map_or(Saved::Fenced, |_| Saved::Done))
}

impl fmt::Debug for PgCheckpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgCheckpoints").finish_non_exhaustive()
    }
}
