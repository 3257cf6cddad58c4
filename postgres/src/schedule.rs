//! Messages for later, which are set, replaced and cancelled by key inside a transaction.
//!
//! When its time has come by the database's clock, a [relay](crate::outbox::Relay) moves such a message to the
//! outbox. A key has at most 1,000 bytes, and no NUL. Each virtual host has its own keys.

use std::time::SystemTime;

use jiff::Timestamp;
use sqlx::{PgConnection, Row as _};
use tower_rabbitmq::{Broker, Outgoing};
use tower_rabbitmq_layers::format::delay::start_age_at;

use crate::row::{Row, handled_virtual_host, require_a_transaction, unknown_virtual_host};

/// It has to fit an index.
const LONGEST_KEY: usize = 1000;

/// The virtual host that `$2` stands for, or no row if that is ambiguous. It is empty while no relay has run,
/// and an empty one matches any other.
macro_rules! with_the_host {
    ($statement:literal) => {
        concat!(
            "WITH host AS (
                SELECT coalesce($2, (SELECT min(virtual_host) FROM tower_rabbitmq_relays), '') AS name
                WHERE $2 IS NOT NULL OR (SELECT count(*) <= 1 FROM tower_rabbitmq_relays)
            )",
            $statement
        )
    };
}

const SET: &str = with_the_host!(
    ", replaced AS (
        DELETE FROM tower_rabbitmq_schedules USING host
        WHERE key = $1 AND virtual_host <> name AND '' IN (virtual_host, name)
    )
    INSERT INTO tower_rabbitmq_schedules
        (key, virtual_host, due_at, exchange, routing_key, properties, body, mandatory, key_hash)
    SELECT $1, name, greatest(to_timestamp($3), clock_timestamp()), $4, $5, $6, $7, $8, sha256($9) FROM host
    ON CONFLICT (key, virtual_host) DO UPDATE
    SET due_at = excluded.due_at, exchange = excluded.exchange, routing_key = excluded.routing_key,
        properties = excluded.properties, body = excluded.body, mandatory = excluded.mandatory,
        key_hash = excluded.key_hash"
);

const CANCEL: &str = with_the_host!(
    ", cancelled AS (
        DELETE FROM tower_rabbitmq_schedules USING host
        WHERE key = $1 AND (virtual_host = name OR '' IN (virtual_host, name))
        RETURNING true
    )
    SELECT EXISTS (SELECT FROM cancelled) FROM host"
);

/// A batch is bounded in bytes too, so that it ends well within the time of a call.
const MOVE_DUE: &str = "
    WITH due AS (
        SELECT ctid AS place, due_at, octet_length(body) AS size FROM tower_rabbitmq_schedules
        WHERE due_at <= now() AND (virtual_host = $1
            OR virtual_host = '' AND NOT EXISTS (SELECT FROM tower_rabbitmq_relays AS other WHERE other.virtual_host <> $1))
        ORDER BY due_at LIMIT 100
        FOR UPDATE SKIP LOCKED
    ), moved AS (
        DELETE FROM tower_rabbitmq_schedules WHERE ctid = ANY(ARRAY(
            SELECT place FROM (SELECT place, sum(size) OVER (ORDER BY due_at, place) - size AS before FROM due) AS sized
            WHERE before < 32 << 20))
        RETURNING *
    )
    INSERT INTO tower_rabbitmq_outbox
        (exchange, routing_key, properties, body, mandatory, key_hash, next_attempt_at, virtual_host)
    SELECT exchange, routing_key, properties, body, mandatory, key_hash,
        CASE WHEN key_hash IS NULL THEN '-infinity' ELSE 'infinity' END::timestamptz, $1
    FROM moved ORDER BY due_at";

/// Has `message` published at `time`, in place of any that waits under `key`. A time in the past means now.
/// The message's [age](tower_rabbitmq::Envelope::age) counts from then.
///
/// Its virtual host and its encryption are as for [`outbox::record`](crate::outbox::record). If the future is
/// dropped the row may have been written, and goes the way of the transaction.
///
/// # Errors
/// As [`outbox::record`](crate::outbox::record). [`sqlx::Error::InvalidArgument`] also for a key that is not
/// allowed, or a time after the year 9999.
pub async fn set(
    transaction: &mut PgConnection,
    key: &str,
    time: impl Into<SystemTime>,
    message: Outgoing,
) -> Result<(), sqlx::Error> {
    upsert(transaction, key, handled_virtual_host().as_deref(), time.into(), message).await
}

/// As [`set`], for the relays of `broker`'s virtual host.
///
/// # Errors
/// As [`set`].
pub async fn set_for(
    broker: &Broker,
    transaction: &mut PgConnection,
    key: &str,
    time: impl Into<SystemTime>,
    message: Outgoing,
) -> Result<(), sqlx::Error> {
    upsert(transaction, key, Some(broker.virtual_host()), time.into(), message).await
}

/// Cancels the message that waits under `key`, and answers whether one did. If none did, it may already be
/// on its way. If the future is dropped the row may have been deleted, and goes the way of the transaction.
///
/// # Errors
/// As [`set`].
pub async fn cancel(transaction: &mut PgConnection, key: &str) -> Result<bool, sqlx::Error> {
    delete(transaction, key, handled_virtual_host().as_deref()).await
}

/// As [`cancel`], for `broker`'s virtual host.
///
/// # Errors
/// As [`set`].
pub async fn cancel_for(
    broker: &Broker,
    transaction: &mut PgConnection,
    key: &str,
) -> Result<bool, sqlx::Error> {
    delete(transaction, key, Some(broker.virtual_host())).await
}

pub(crate) async fn upsert(
    transaction: &mut PgConnection,
    key: &str,
    virtual_host: Option<&str>,
    time: SystemTime,
    mut message: Outgoing,
) -> Result<(), sqlx::Error> {
    check(transaction, key)?;
    let too_late = |_| sqlx::Error::InvalidArgument("the time is after the year 9999".to_owned());
    let time = Timestamp::try_from(time.max(SystemTime::UNIX_EPOCH)).map_err(too_late)?;
    start_age_at(time.as_millisecond(), message.properties_mut());
    let setting =
        sqlx::query(SET).bind(key).bind(virtual_host).bind(time.as_duration().as_secs_f64());
    match Row::of(message)?.bind(setting).execute(transaction).await?.rows_affected() {
        0 => Err(unknown_virtual_host()),
        _ => Ok(()),
    }
}

pub(crate) async fn delete(
    transaction: &mut PgConnection,
    key: &str,
    virtual_host: Option<&str>,
) -> Result<bool, sqlx::Error> {
    check(transaction, key)?;
    let cancelling = sqlx::query(CANCEL).bind(key).bind(virtual_host);
    cancelling.fetch_optional(transaction).await?.ok_or_else(unknown_virtual_host)?.try_get(0)
}

fn check(transaction: &PgConnection, key: &str) -> Result<(), sqlx::Error> {
    if key.len() > LONGEST_KEY || key.contains('\0') {
        let why = format!("the key of a schedule has at most {LONGEST_KEY} bytes, and no NUL");
        return Err(sqlx::Error::InvalidArgument(why));
    }
    require_a_transaction(transaction)
}

/// Moves a batch of those whose time has come to the outbox, and answers how many.
pub(crate) async fn move_due(
    transaction: &mut PgConnection,
    virtual_host: &str,
) -> Result<u64, sqlx::Error> {
    Ok(sqlx::query(MOVE_DUE).bind(virtual_host).execute(transaction).await?.rows_affected())
}
