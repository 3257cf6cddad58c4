//! The statements by which a relay takes rows and writes down what became of them.
//!
//! A row is taken by moving its `due_at` a lease ahead, so no lock or connection is held while the broker
//! answers. Only the oldest waiting row of a key is taken. The others are set behind it, out of the way,
//! and each is let go in the transaction that marks the one before it.

use std::time::Duration;

use sqlx::{FromRow, PgConnection, Row, postgres::PgRow};

use super::wake;
use crate::sql::seconds;

pub(super) const BATCH_ROWS: usize = 100;
/// A batch ends with the row that takes it past this.
pub(super) const BATCH_BYTES: usize = 8 << 20;
/// How long the rows of a relay that has died wait for another.
pub(super) const LEASE: Duration = Duration::from_secs(6);

/// The rows that name no virtual host are ours while no other has a relay. Each kind is a range of the index,
/// so another host's backlog is never read.
///
/// `BETWEEN` keeps the key in the sort order, which only the index on the key can give. With `=`, the
/// planner may search the whole backlog by id instead.
const DUE: &str = "
    SELECT id, size, (
        SELECT id FROM tower_rabbitmq_outbox AS earlier
        WHERE published_at IS NULL AND key_hash BETWEEN due.key_hash AND due.key_hash AND id < due.id
            AND coalesce(virtual_host = $1, true)
        ORDER BY key_hash DESC, id DESC LIMIT 1
    ) AS behind
    FROM (
        SELECT $1::text UNION ALL
        SELECT '' WHERE NOT EXISTS (SELECT FROM tower_rabbitmq_relays WHERE virtual_host <> $1)
    ) AS ours (host), LATERAL (
        SELECT id, due_at, key_hash, octet_length(body) + octet_length(properties) AS size FROM tower_rabbitmq_outbox
        WHERE published_at IS NULL AND coalesce(virtual_host, '') = host
            AND due_at BETWEEN CASE WHEN $3 THEN 'epoch' ELSE '-infinity' END::timestamptz AND now()
        ORDER BY due_at, id LIMIT $2
        FOR UPDATE SKIP LOCKED
    ) AS due
    ORDER BY due_at, id LIMIT $2";

/// The lock on the earlier row makes whoever marks that wait, and so see this one. Without the lock, the
/// row stays as it is until the next look.
const SET_BEHIND: &str = "
    UPDATE tower_rabbitmq_outbox SET due_at = 'infinity'
    WHERE id = ANY(ARRAY(
        SELECT later FROM unnest($1::bigint[], $2::bigint[]) AS pair (later, earlier)
        WHERE earlier = ANY(ARRAY(
            SELECT id FROM tower_rabbitmq_outbox WHERE id = ANY($2) AND published_at IS NULL FOR SHARE SKIP LOCKED))))";

const LET_GO: &str = "
    UPDATE tower_rabbitmq_outbox SET due_at = '-infinity'
    WHERE due_at = 'infinity' AND id = ANY(ARRAY(
        SELECT (
            SELECT id FROM tower_rabbitmq_outbox
            WHERE published_at IS NULL AND key_hash BETWEEN key AND key AND coalesce(virtual_host = $1, true)
            ORDER BY key_hash, id LIMIT 1
        ) FROM unnest($2::bytea[]) AS key))";

macro_rules! lease {
    ($returning:literal) => {
        concat!(
            "UPDATE tower_rabbitmq_outbox SET due_at = clock_timestamp() + make_interval(secs => $2),
                next_attempt_at = CASE WHEN key_hash IS NULL THEN clock_timestamp() + make_interval(secs => $2) ELSE 'infinity' END
            WHERE id = ANY($1) ",
            $returning
        )
    };
}

const TAKE: &str = lease!(
    "RETURNING id, exchange, routing_key, properties, body, mandatory, attempts, last_error IS NOT NULL,
        extract(epoch FROM now() - created_at)::float8"
);
const RENEW: &str = lease!("");

const PUBLISHED: &str = "
    UPDATE tower_rabbitmq_outbox SET published_at = clock_timestamp() WHERE id = ANY($1) RETURNING key_hash";

/// The jitter parts a row that closes the channel from the neighbours that went unconfirmed with it.
const FAILED: &str = "
    UPDATE tower_rabbitmq_outbox
    SET attempts = attempts + was_refused::integer, last_error = left(error, 1000), due_at = again_at,
        next_attempt_at = CASE WHEN key_hash IS NULL THEN again_at ELSE 'infinity' END
    FROM (
        SELECT *, CASE WHEN wait = 0 THEN '-infinity' ELSE clock_timestamp() + make_interval(secs => wait * (1 + random())) END
        FROM unnest($1::bigint[], $2::text[], $3::boolean[], $4::float8[]) AS failure (id, error, was_refused, wait)
    ) AS failure (failed, error, was_refused, wait, again_at)
    WHERE id = ANY($1) AND id = failed";

/// An exchange and a routing key.
pub(super) type Route = (String, String);

pub(super) struct Taken {
    pub(super) id: i64,
    pub(super) route: Route,
    pub(super) properties: String,
    pub(super) body: Vec<u8>,
    pub(super) is_mandatory: bool,
    pub(super) age: Duration,
    /// About how long it has been failing.
    pub(super) failing_for: Duration,
}

impl FromRow<'_, PgRow> for Taken {
    fn from_row(row: &PgRow) -> Result<Self, sqlx::Error> {
        let (id, exchange, routing_key, properties, body, is_mandatory, attempts, has_failed, age) =
            FromRow::from_row(row)?;
        let age = Duration::try_from_secs_f64(age).unwrap_or_default();
        // A row may be old only because it waited behind others.
        let failing_for = match (attempts, has_failed) {
            (1_i32.., _) => Duration::from_secs(2_u64.saturating_pow(attempts.unsigned_abs())),
            (_, true) => age,
            (_, false) => Duration::ZERO,
        };
        let route = (exchange, routing_key);
        Ok(Self { id, route, properties, body, is_mandatory, age, failing_for })
    }
}

#[derive(Default)]
pub(super) struct Batch {
    /// Oldest first.
    pub(super) rows: Vec<Taken>,
    /// Whether more rows may be due.
    pub(super) is_full: bool,
}

pub(super) struct Failure {
    pub(super) id: i64,
    pub(super) error: String,
    /// Only a refusal counts among its `attempts`.
    pub(super) was_refused: bool,
    /// With none, it keeps its place.
    pub(super) wait: Duration,
}

/// What the table has yet to be told.
#[derive(Default)]
pub(super) struct Results {
    pub(super) published: Vec<i64>,
    pub(super) failed: Vec<Failure>,
}

impl Results {
    pub(super) fn is_empty(&self) -> bool {
        self.published.is_empty() && self.failed.is_empty()
    }

    pub(super) async fn write(
        &self,
        transaction: &mut PgConnection,
        virtual_host: &str,
    ) -> Result<(), sqlx::Error> {
        if !self.published.is_empty() {
            let marking = sqlx::query(PUBLISHED).bind(&self.published);
            let marked = marking.fetch_all(&mut *transaction).await?;
            let keys: Vec<&[u8]> = marked.iter().filter_map(|row| row.try_get(0).ok()).collect();
            if !keys.is_empty() {
                sqlx::query(LET_GO)
                    .bind(virtual_host)
                    .bind(keys)
                    .execute(&mut *transaction)
                    .await?;
            }
        }
        if !self.failed.is_empty() {
            let columns = |it: &Failure| {
                (it.id, it.error.replace('\0', " "), it.was_refused, seconds(it.wait))
            };
            let (ids, errors, refusals, waits): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                self.failed.iter().map(columns).collect();
            let failing = sqlx::query(FAILED).bind(ids).bind(errors).bind(refusals).bind(waits);
            failing.execute(transaction).await?;
        }
        Ok(())
    }
}

pub(super) async fn renew(transaction: &mut PgConnection, ids: &[i64]) -> Result<(), sqlx::Error> {
    if !ids.is_empty() {
        sqlx::query(RENEW).bind(ids).bind(seconds(LEASE)).execute(transaction).await?;
    }
    Ok(())
}

/// New rows come before those that are tried again, unless `only_retries`.
pub(super) async fn take(
    transaction: &mut PgConnection,
    virtual_host: &str,
    only_retries: bool,
) -> Result<Batch, sqlx::Error> {
    let asking = sqlx::query_as(DUE).bind(virtual_host).bind(BATCH_ROWS as i64).bind(only_retries);
    let due: Vec<(i64, i32, Option<i64>)> = asking.fetch_all(&mut *transaction).await?;
    wake::seen(|recorded| due.iter().any(|&(id, ..)| id == recorded));

    let mut is_full = due.len() == BATCH_ROWS;
    let (later, earlier): (Vec<_>, Vec<_>) =
        due.iter().filter_map(|&(id, _, earlier)| Some((id, earlier?))).unzip();
    if !later.is_empty() {
        let setting = sqlx::query(SET_BEHIND).bind(&later).bind(earlier);
        let set = setting.execute(&mut *transaction).await?.rows_affected();
        // Looking again at once would find the same rows.
        is_full &= set > 0 || later.len() < due.len();
    }

    let (mut chosen, mut bytes) = (Vec::new(), 0);
    for &(id, size, _) in due.iter().filter(|(.., earlier)| earlier.is_none()) {
        if bytes >= BATCH_BYTES {
            is_full = true;
            break;
        }
        chosen.push(id);
        bytes += size as usize;
    }
    let mut rows: Vec<Taken> = Vec::new();
    if !chosen.is_empty() {
        rows =
            sqlx::query_as(TAKE).bind(chosen).bind(seconds(LEASE)).fetch_all(transaction).await?;
        rows.sort_unstable_by_key(|row| row.id);
    }
    Ok(Batch { rows, is_full })
}
