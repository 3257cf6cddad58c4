use std::time::Duration;

use sqlx::{
    PgPool, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

/// A released file never changes: its checksum is in users' databases.
const MIGRATIONS: [(&str, &str); 3] = [
    ("dedup", include_str!("../migrations/0001_dedup.sql")),
    ("outbox", include_str!("../migrations/0002_outbox.sql")),
    ("unpublished", include_str!("../migrations/0003_unpublished.sql")),
];

/// Creates or upgrades the tables, in the first schema of the search path. Replicas may call it at
/// once, and an older release may call it after a newer one.
///
/// It keeps its versions in `tower_rabbitmq_migrations`, apart from your own. Each step is a
/// transaction, so dropping the future leaves none half done.
///
/// # Errors
/// The database's.
pub async fn migrate(pool: &PgPool) -> Result<(), MigrateError> {
    let steps = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(steps.collect());
    migrator.set_ignore_missing(true).dangerous_set_table_name("tower_rabbitmq_migrations");
    migrator.run(pool).await
}

/// For `make_interval(secs => …)`. A century stands in for anything longer, which would overflow.
pub(crate) fn seconds(duration: Duration) -> f64 {
    duration.as_secs_f64().min(100.0 * 365.0 * 86_400.0)
}
