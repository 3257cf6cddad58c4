use sqlx::{
    PgPool, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
};

use crate::sql::{INSUFFICIENT_PRIVILEGE, has_code};

const APPLIED: &str = "SELECT version, checksum FROM tower_rabbitmq_migrations WHERE success";

/// A released file never changes: its checksum is in users' databases.
const MIGRATIONS: [(&str, &str); 6] = [
    ("dedup", include_str!("../migrations/0001_dedup.sql")),
    ("outbox", include_str!("../migrations/0002_outbox.sql")),
    ("unpublished", include_str!("../migrations/0003_unpublished.sql")),
    ("mandatory", include_str!("../migrations/0004_mandatory.sql")),
    ("checkpoints", include_str!("../migrations/0005_checkpoints.sql")),
    ("identity", include_str!("../migrations/0006_identity.sql")),
];

/// Creates or upgrades the tables, in the first schema of the search path. Replicas may call it at
/// once, and an older release may call it after a newer one.
///
/// It keeps its versions in `tower_rabbitmq_migrations`, apart from your own. Each step is a
/// transaction, so dropping the future leaves none half done. It opens one connection of its own, with
/// the settings of `pool`. Once the tables are up to date, its role only has to read the versions.
///
/// # Errors
/// The database's.
pub async fn migrate(pool: &PgPool) -> Result<(), MigrateError> {
    let steps = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(steps.collect());
    migrator.set_ignore_missing(true).dangerous_set_table_name("tower_rabbitmq_migrations");

    // A run that fails or is dropped keeps its advisory lock for as long as its connection lives,
    // so that connection must not go back to the caller's pool.
    let options = pool.options().clone().min_connections(0).max_connections(1);
    let own_pool = options.connect_lazy_with((*pool.connect_options()).clone());
    let result = match migrator.run(&own_pool).await {
        // A run begins with `CREATE TABLE IF NOT EXISTS`, which needs the right in any case.
        Err(MigrateError::Execute(error))
            if has_code(&error, INSUFFICIENT_PRIVILEGE)
                && is_up_to_date(&migrator, &own_pool).await =>
        {
            Ok(())
        }
        result => result,
    };
    own_pool.close().await;
    result
}

async fn is_up_to_date(migrator: &Migrator, pool: &PgPool) -> bool {
    let applied = sqlx::query_as::<_, (i64, Vec<u8>)>(APPLIED).fetch_all(pool).await;
    applied.is_ok_and(|applied| {
        migrator.iter().all(|step| applied.contains(&(step.version, step.checksum.to_vec())))
    })
}
