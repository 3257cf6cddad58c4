//! What all parts share in speaking to the database.

use std::{io, time::Duration};

use sqlx::{
    PgPool, Postgres,
    postgres::{PgArguments, PgRow},
    query::Query,
};

use crate::lent::Lent;

/// As long as sqlx waits for a connection of a busy pool.
pub(crate) const LONGEST_CALL: Duration = Duration::from_secs(30);

pub(crate) const DEADLOCK: &str = "40P01";
pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub(crate) const LOCK_NOT_AVAILABLE: &str = "55P03";
pub(crate) const SERIALIZATION_FAILURE: &str = "40001";
pub(crate) const UNDEFINED_COLUMN: &str = "42703";
pub(crate) const UNDEFINED_TABLE: &str = "42P01";

/// Our statements expect to meet rows that another replica has just changed. At a stricter level,
/// which a database or a role may have as its default, that is an error.
///
/// If our link goes silent, the server ends the transaction, so that its rows do not stay locked.
///
/// Our tables go from empty to large faster than their statistics, so a plan that reads a whole table or
/// backlog must not be chosen for looking cheap. Ruling it out inflates the costs, which would start the JIT.
const BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
    SET LOCAL jit = off";

pub(crate) type Statement<'a> = Query<'a, Postgres, PgArguments>;

pub(crate) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).as_deref() == Some(code)
}

pub(crate) async fn begin_read_committed(pool: &PgPool) -> Result<Lent, sqlx::Error> {
    Lent::in_transaction(pool, BEGIN).await
}

/// Runs one statement in a transaction of its own. Without one, a pooler could send its two round trips to
/// two servers.
pub(crate) async fn run_alone(
    pool: &PgPool,
    statement: Statement<'_>,
) -> Result<Option<PgRow>, sqlx::Error> {
    let mut transaction = begin_read_committed(pool).await?;
    let row = statement.fetch_optional(&mut *transaction).await?;
    transaction.commit().await.map(|()| row)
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
