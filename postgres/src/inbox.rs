//! The record that a message has been handled. It is written first, inside the transaction that handles
//! the message, so that it comes true with the commit and goes with a crash.

use std::time::Duration;

use sqlx::{FromRow, PgConnection};
use tower_rabbitmq::{
    BoxError, Message,
    dedup::{Claim, Unpublished, unqualified},
};
use tower_rabbitmq_layers::format::hash_of;

use crate::sql::{SERIALIZATION_FAILURE, Statement, has_code, seconds};

/// The advisory lock lets a duplicate turn back, where the row's own lock would make it wait. This reads
/// no row, since under `SERIALIZABLE` that would make unrelated messages conflict.
const INSERT: &str = "
    INSERT INTO tower_rabbitmq_dedup (queue, key_hash, identity, expires_at)
    SELECT $1, sha256($3), sha256($2), clock_timestamp() + make_interval(secs => $4)
    WHERE pg_try_advisory_xact_lock($5)
    ON CONFLICT DO NOTHING";

/// A row takes the slot of the bare key, where earlier releases look, unless that belongs to another
/// message. A row with a `claim` is a lease of such a release.
///
/// A handled key does not expire while it has publishes that were never confirmed.
const REPLACE_OR_READ: &str = "
    WITH slot AS (
        SELECT coalesce(
            (SELECT key_hash FROM tower_rabbitmq_dedup WHERE queue = $1 AND identity = sha256($2)),
            (SELECT sha256($2) FROM tower_rabbitmq_dedup WHERE queue = $1 AND key_hash = sha256($3) AND identity IS NOT NULL),
            sha256($3)
        ) AS key_hash
    ), granted AS (
        INSERT INTO tower_rabbitmq_dedup AS record (queue, key_hash, identity, expires_at)
        SELECT $1, key_hash, sha256($2), clock_timestamp() + make_interval(secs => $4) FROM slot
        WHERE pg_try_advisory_xact_lock($5)
        ON CONFLICT (queue, key_hash) DO UPDATE
        SET identity = excluded.identity, expires_at = excluded.expires_at, claim = NULL, unpublished = NULL, answer = NULL
        WHERE record.expires_at <= clock_timestamp()
            AND (record.claim IS NOT NULL OR record.unpublished IS NULL)
        RETURNING true
    )
    SELECT EXISTS (SELECT FROM granted), handled.queue IS NOT NULL, handled.unpublished, handled.answer
    FROM slot
    LEFT JOIN tower_rabbitmq_dedup AS handled
        ON handled.queue = $1 AND handled.key_hash = slot.key_hash AND handled.claim IS NULL
            AND (handled.expires_at > clock_timestamp() OR handled.unpublished IS NOT NULL)";

const END_AN_IDLE_HOLDER: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = $1
        AND datname = current_database() AND usename = session_user
        AND state LIKE 'idle in transaction%' AND state_change < pg_catalog.clock_timestamp() - make_interval(secs => $2)";

const ATTACH: &str = "
    UPDATE tower_rabbitmq_dedup SET unpublished = $3, answer = $4 WHERE queue = $1 AND identity = sha256($2)";

const FORGET: &str = "
    UPDATE tower_rabbitmq_dedup SET unpublished = NULL
    WHERE queue = $1 AND (identity = sha256($2) OR (identity IS NULL AND key_hash = sha256($3)))";

/// One message's place in the inbox. It is not `Debug`, since the key may come from the body.
#[derive(Clone)]
pub(crate) struct Entry {
    queue: String,
    key: String,
}

impl Entry {
    pub(crate) fn new(key: &str, message: &Message) -> Self {
        Self { queue: message.source().scope().to_owned(), key: key.to_owned() }
    }

    /// Writes it in `transaction`, unless the message has been handled or is being handled.
    pub(crate) async fn insert(
        &self,
        transaction: &mut PgConnection,
        retention: Duration,
    ) -> Result<Claim<()>, BoxError> {
        let found = match self.insert_or_read(transaction, seconds(retention)).await {
            // At a strict level, this is how a commit that came just now shows.
            Err(error) if has_code(&error, SERIALIZATION_FAILURE) => return Ok(Claim::Held),
            found => found?,
        };
        Ok(match found {
            (true, ..) => Claim::Granted(()),
            (_, true, Some(kept), _) => Claim::Unpublished(serde_json::from_str(&kept)?),
            (_, true, None, Some(answer)) => Claim::Answered(serde_json::from_str(&answer)?),
            (_, true, None, None) => Claim::Done,
            (_, false, ..) => Claim::Held,
        })
    }

    /// Whether it was written, whether it was there, and then its publishes and its answer.
    async fn insert_or_read(
        &self,
        transaction: &mut PgConnection,
        retention: f64,
    ) -> Result<(bool, bool, Option<String>, Option<String>), sqlx::Error> {
        let (key, bare) = (self.key.as_bytes(), unqualified(&self.key).as_bytes());
        let about = |sql| {
            sqlx::query(sql)
                .bind(&self.queue)
                .bind(key)
                .bind(bare)
                .bind(retention)
                .bind(self.lock())
        };
        if about(INSERT).execute(&mut *transaction).await?.rows_affected() > 0 {
            return Ok((true, false, None, None));
        }
        FromRow::from_row(&about(REPLACE_OR_READ).fetch_one(transaction).await?)
    }

    /// Messages that could want the same slot share it.
    fn lock(&self) -> i64 {
        hash_of(0, &[self.queue.as_bytes(), unqualified(&self.key).as_bytes()]) as i64
    }

    /// Rolls back the transaction that holds this entry, if that has made no statement for a whole `lease`.
    /// The server cannot tell a frozen process from a slow handler.
    pub(crate) fn end_an_idle_holder(&self, lease: Duration) -> Statement<'static> {
        sqlx::query(END_AN_IDLE_HOLDER).bind(self.lock()).bind(seconds(lease))
    }

    /// Adds what a duplicate is to send, to the entry that `transaction` has inserted.
    pub(crate) async fn attach(
        &self,
        transaction: &mut PgConnection,
        unpublished: Option<&Unpublished>,
        answer: Option<&Unpublished>,
    ) -> Result<(), BoxError> {
        let json = |it: Option<_>| it.map(serde_json::to_string).transpose();
        let attaching = sqlx::query(ATTACH).bind(&self.queue).bind(self.key.as_bytes());
        attaching.bind(json(unpublished)?).bind(json(answer)?).execute(transaction).await?;
        Ok(())
    }

    pub(crate) fn forget_unpublished(&self) -> Statement<'static> {
        let bare = unqualified(&self.key).as_bytes();
        sqlx::query(FORGET).bind(&self.queue).bind(self.key.as_bytes()).bind(bare)
    }
}
