//! What the store and the outbox share in speaking to the database.

use std::{io, time::Duration};

use sqlx::{
    PgPool, Postgres,
    postgres::{PgArguments, PgRow},
    query::Query,
};

use crate::lent::Lent;

/// How often old keys and published rows are deleted.
pub(crate) const PRUNE_EVERY: Duration = Duration::from_secs(60);
/// As long as sqlx waits for a connection of a busy pool.
pub(crate) const LONGEST_CALL: Duration = Duration::from_secs(30);
pub(crate) const LONGEST_PRUNE: Duration = Duration::from_secs(600);

pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub(crate) const UNIQUE_VIOLATION: &str = "23505";
pub(crate) const UNDEFINED_COLUMN: &str = "42703";
pub(crate) const UNDEFINED_TABLE: &str = "42P01";
const SERIALIZATION_FAILURE: &str = "40001";

pub(crate) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).as_deref() == Some(code)
}

/// Our statements expect to meet rows that another replica has just changed. At a stricter level,
/// which a database or a role may have as its default, that is an error.
///
/// If our link goes silent, the server ends the transaction, so that its rows do not stay locked.
pub(crate) async fn begin_read_committed(pool: &PgPool) -> Result<Lent, sqlx::Error> {
    let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5min'";
    Lent::in_transaction(pool, Some(begin)).await
}

/// Runs one statement by itself. Only if it loses a race does it pay for choosing the level.
pub(crate) async fn run_alone(
    pool: &PgPool,
    statement: impl Fn() -> Query<'static, Postgres, PgArguments>,
) -> Result<Option<PgRow>, sqlx::Error> {
    let mut connection = Lent::from(pool).await?;
    let result = statement().fetch_optional(&mut *connection).await;
    connection.give_back();
    match result {
        Err(error) if has_code(&error, SERIALIZATION_FAILURE) => {
            let mut transaction = begin_read_committed(pool).await?;
            let row = statement().fetch_optional(&mut *transaction).await?;
            transaction.commit().await.map(|()| row)
        }
        result => result,
    }
}

pub(crate) async fn within<T>(
    bound: Duration,
    call: impl Future<Output = Result<T, sqlx::Error>>,
) -> Result<T, sqlx::Error> {
    let silence =
        |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer came in {bound:?}"));
    tokio::time::timeout(bound, call).await.map_err(silence)?
}

/// For `make_interval(secs => …)`. A century stands in for anything longer, which would overflow.
pub(crate) fn seconds(duration: Duration) -> f64 {
    duration.as_secs_f64().min(100.0 * 365.0 * 86_400.0)
}
