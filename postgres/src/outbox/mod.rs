//! Publishes a message if, and only if, a transaction commits.
//!
//! [`record`] stores the message in your transaction, and a [`Relay`] publishes it afterwards, at
//! least once. Every copy has the same id, so a consumer can deduplicate.

mod backlog;
mod flight;
mod metrics;
mod outage;
mod relay;
mod round;
mod sender;
pub(crate) mod wake;

use sqlx::{PgConnection, Row as _};
use tower_rabbitmq::{Broker, Outgoing};

pub use self::relay::Relay;
use crate::row::{Row, handled_virtual_host, require_a_transaction, unknown_virtual_host};

/// It is held until the commit, so the ids of a key's rows are in the order of their commits. A row lock
/// takes no room in the server's lock table, however many keys a transaction has.
const LOCK_KEY: &str = "
    INSERT INTO tower_rabbitmq_outbox_keys VALUES (sha256($1))
    ON CONFLICT (key_hash) DO UPDATE SET key_hash = excluded.key_hash WHERE false";

const RECORD: &str = "
    INSERT INTO tower_rabbitmq_outbox
        (exchange, routing_key, properties, body, mandatory, key_hash, next_attempt_at, virtual_host)
    VALUES ($1, $2, $3, $4, $5, sha256($6), CASE WHEN $6 IS NULL THEN timestamptz '-infinity' ELSE 'infinity' END, $7)
    RETURNING id";

const HAS_SEVERAL_HOSTS: &str = "SELECT count(*) > 1 FROM tower_rabbitmq_relays";

/// Stores `message` for the relay, in the transaction that does the work. An event that may
/// have no subscriber should not be [mandatory](Outgoing::mandatory).
///
/// Messages that are [ordered by](Outgoing::ordered_by) one key leave in the order of their commits. A
/// second transaction that records under that key waits here until the first has ended.
///
/// In a handler, the row is for the virtual host of the handled message, and is encrypted if that
/// [came encrypted](Outgoing::plaintext). Elsewhere it is for the one virtual host that has relays.
///
/// If the future is dropped the row may have been written, and goes the way of the transaction.
///
/// ```compile_fail
/// # async fn through_the_pool(pool: sqlx::PgPool, message: tower_rabbitmq::Outgoing) {
/// tower_rabbitmq_postgres::outbox::record(&pool, message).await.unwrap(); // A pool is no transaction.
/// # }
/// ```
///
/// # Errors
/// The database's, or [`sqlx::Error::Encode`] for a message that could never be published.
/// [`sqlx::Error::InvalidArgument`] if the connection is in no transaction, and outside a handler if several
/// virtual hosts have relays: use [`record_for`].
pub async fn record(transaction: &mut PgConnection, message: Outgoing) -> Result<(), sqlx::Error> {
    insert(transaction, message, handled_virtual_host().as_deref()).await
}

/// As [`record`], for the relays of `broker`'s virtual host.
///
/// # Errors
/// As [`record`].
pub async fn record_for(
    broker: &Broker,
    transaction: &mut PgConnection,
    message: Outgoing,
) -> Result<(), sqlx::Error> {
    insert(transaction, message, Some(broker.virtual_host())).await
}

pub(crate) async fn insert(
    transaction: &mut PgConnection,
    message: Outgoing,
    virtual_host: Option<&str>,
) -> Result<(), sqlx::Error> {
    require_a_transaction(transaction)?;
    let row = Row::of(message)?;
    if virtual_host.is_none()
        && sqlx::query_scalar(HAS_SEVERAL_HOSTS).fetch_one(&mut *transaction).await?
    {
        return Err(unknown_virtual_host());
    }
    if let Some(key) = row.order_key() {
        sqlx::query(LOCK_KEY).bind(key).execute(&mut *transaction).await?;
    }
    let recording = row.bind(sqlx::query(RECORD)).bind(virtual_host);
    let recorded = recording.fetch_one(transaction).await?;
    wake::recorded(recorded.try_get(0)?);
    Ok(())
}
