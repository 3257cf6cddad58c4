//! Publishes a message if, and only if, a transaction commits.
//!
//! [`record`] stores the message in your transaction, and a [`Relay`] publishes it afterwards, at
//! least once. Every copy has the same id, so a consumer can deduplicate.

mod backlog;
mod metrics;
mod relay;

use sqlx::PgExecutor;
use tower_rabbitmq::{Broker, Message, Outgoing};

pub use self::relay::Relay;

const RECORD: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, mandatory, virtual_host)
    SELECT $1, $2, $3, $4, $5, $6
    WHERE $6 IS NOT NULL OR (SELECT count(*) <= 1 FROM tower_rabbitmq_relays)";

const FOR_WHOM: &str = "several virtual hosts have relays on this outbox; name one with `outbox::record_for`, or \
    delete those that are gone from tower_rabbitmq_relays";

/// Stores `message` for the relay. Pass it the transaction that does the work. An event that may
/// have no subscriber should not be [mandatory](Outgoing::mandatory).
///
/// In a handler, the row is for the virtual host of the handled message, and is encrypted if that
/// [came encrypted](Outgoing::plaintext). Elsewhere it is for the one virtual host that has relays.
///
/// If the future is dropped the row may have been written, and goes the way of the transaction.
///
/// # Errors
/// The database's, or [`sqlx::Error::Encode`] for a message that could never be published. Outside a
/// handler, also [`sqlx::Error::InvalidArgument`] if several virtual hosts have relays: use [`record_for`].
pub async fn record(
    transaction: impl PgExecutor<'_>,
    message: Outgoing,
) -> Result<(), sqlx::Error> {
    let handled = Message::current();
    insert(transaction, message, handled.as_ref().map(|it| it.source().virtual_host())).await
}

/// As [`record`], for the relays of `broker`'s virtual host.
///
/// # Errors
/// As [`record`].
pub async fn record_for(
    broker: &Broker,
    transaction: impl PgExecutor<'_>,
    message: Outgoing,
) -> Result<(), sqlx::Error> {
    insert(transaction, message, Some(broker.virtual_host())).await
}

async fn insert(
    transaction: impl PgExecutor<'_>,
    message: Outgoing,
    virtual_host: Option<&str>,
) -> Result<(), sqlx::Error> {
    let is_mandatory = message.is_mandatory();
    let (exchange, routing_key, properties, body) =
        message.into_parts().map_err(|error| sqlx::Error::Encode(error.into()))?;
    let properties =
        serde_json::to_string(&properties).map_err(|error| sqlx::Error::Encode(error.into()))?;
    let recorded = sqlx::query(RECORD)
        .bind(exchange)
        .bind(routing_key)
        .bind(properties)
        .bind(&body[..])
        .bind(is_mandatory)
        .bind(virtual_host)
        .execute(transaction)
        .await?;
    match recorded.rows_affected() {
        0 => Err(sqlx::Error::InvalidArgument(FOR_WHOM.to_owned())),
        _ => Ok(()),
    }
}
