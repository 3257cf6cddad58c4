use std::time::Duration;

use sqlx::{
    PgPool, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

use crate::{
    lent::Lent,
    sql::{DEADLOCK, INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE, begin_read_committed, has_code},
};

/// sqlx's own lock belongs to a session, which a pooler hands on to others with the lock still held.
/// This one ends with the transaction. Its number is "towerrmq" in ASCII.
///
/// While a step waits for a table, so does every statement of the running replicas. So it waits only briefly.
const BEGIN_ALONE: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '1min';
    SELECT pg_advisory_xact_lock(8390055908410027377);
    SET LOCAL lock_timeout = '500ms'";
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

const APPLIED: &str = "SELECT version, checksum FROM tower_rabbitmq_migrations WHERE success";

/// A released file never changes: its checksum is in users' databases.
const MIGRATIONS: [(&str, &str); 10] = [
    ("dedup", include_str!("../migrations/0001_dedup.sql")),
    ("outbox", include_str!("../migrations/0002_outbox.sql")),
    ("unpublished", include_str!("../migrations/0003_unpublished.sql")),
    ("mandatory", include_str!("../migrations/0004_mandatory.sql")),
    ("checkpoints", include_str!("../migrations/0005_checkpoints.sql")),
    ("identity", include_str!("../migrations/0006_identity.sql")),
    ("order", include_str!("../migrations/0007_order.sql")),
    ("schedules", include_str!("../migrations/0008_schedules.sql")),
    ("kept by readers", include_str!("../migrations/0009_kept_by_readers.sql")),
    ("sagas", include_str!("../migrations/0010_sagas.sql")),
];

/// Creates or upgrades the tables, in the first schema of the search path. Replicas may call it at
/// once, and an older release may call it after a newer one.
///
/// It keeps its versions in `tower_rabbitmq_migrations`, apart from your own. It is one transaction, so
/// it works through a pooler, and dropping the future leaves nothing half done. It waits for transactions
/// that are using the tables, and lets others pass meanwhile. Once the tables are up to
/// date, its role only has to read the versions.
///
/// # Errors
/// The database's.
pub async fn migrate(pool: &PgPool) -> Result<(), MigrateError> {
    let steps = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(steps.collect());
    migrator.set_ignore_missing(true).set_locking(false);
    migrator.dangerous_set_table_name("tower_rabbitmq_migrations");

    loop {
        match run(&migrator, pool).await {
            Err(MigrateError::ExecuteMigration(error, _) | MigrateError::Execute(error))
                if has_code(&error, LOCK_NOT_AVAILABLE) || has_code(&error, DEADLOCK) =>
            {
                tracing::warn!("the migration waits for a transaction that is using its tables");
                tokio::time::sleep(BETWEEN_TRIES).await;
            }
            // A run begins with `CREATE TABLE IF NOT EXISTS`, which needs the right in any case.
            Err(MigrateError::Execute(error))
                if has_code(&error, INSUFFICIENT_PRIVILEGE)
                    && is_up_to_date(&migrator, pool).await =>
            {
                return Ok(());
            }
            result => return result,
        }
    }
}

async fn run(migrator: &Migrator, pool: &PgPool) -> Result<(), MigrateError> {
    let mut transaction = Lent::in_transaction(pool, BEGIN_ALONE).await?;
    // The future of `Migrator::run` on a connection could not be spawned.
    migrator.run_direct(None, &mut *transaction, false).await?;
    Ok(transaction.commit().await?)
}

async fn is_up_to_date(migrator: &Migrator, pool: &PgPool) -> bool {
    let Ok(mut transaction) = begin_read_committed(pool).await else { return false };
    let applied = sqlx::query_as::<_, (i64, Vec<u8>)>(APPLIED).fetch_all(&mut *transaction).await;
    applied.is_ok_and(|applied| {
        migrator.iter().all(|step| applied.contains(&(step.version, step.checksum.to_vec())))
    })
}
