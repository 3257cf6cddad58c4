//! Deletes rows once their time is over.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use sqlx::PgPool;
use tokio::time::Instant;

use crate::sql::{LONGEST_CALL, Statement, begin_read_committed, within};

pub(crate) const PRUNE_EVERY: Duration = Duration::from_secs(60);

/// A lapsed claim of an earlier release stays a day, since its handler may yet finish.
pub(crate) const PRUNE_INBOX: &str = "
    DELETE FROM tower_rabbitmq_dedup WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM tower_rabbitmq_dedup
        WHERE expires_at < now() AND unpublished IS NULL
            AND (claim IS NULL OR expires_at < now() - interval '1 day')
        LIMIT $1 FOR UPDATE SKIP LOCKED))";

/// Repeats a statement that deletes at most `$1` rows, so that it holds no lock or connection for long.
pub(crate) async fn in_batches(
    pool: &PgPool,
    delete: impl Fn(i64) -> Statement<'static>,
) -> Result<(), sqlx::Error> {
    const BATCH: u16 = 1000;
    let batch = async || {
        let mut transaction = begin_read_committed(pool).await?;
        let deleted = delete(BATCH.into()).execute(&mut *transaction).await?.rows_affected();
        transaction.commit().await.map(|()| deleted)
    };
    while within(LONGEST_CALL, batch()).await? == u64::from(BATCH) {}
    Ok(())
}

/// When a table was last pruned. Clones share that.
#[derive(Clone, Default)]
pub(crate) struct Pruning(Arc<Mutex<Option<Instant>>>);

impl Pruning {
    /// `delete` is a statement for [`in_batches`].
    pub(crate) fn start_if_due(&self, pool: &PgPool, delete: &'static str) {
        let mut pruned_at = self.0.lock();
        if pruned_at.is_none_or(|at| at.elapsed() >= PRUNE_EVERY) {
            *pruned_at = Some(Instant::now());
            let pool = pool.clone();
            tokio::spawn(async move {
                let delete = |most| sqlx::query(delete).bind(most);
                if let Err(error) = in_batches(&pool, delete).await {
                    let error = error.to_string();
                    tracing::warn!(error, "old deduplication keys or sagas were not pruned");
                }
            });
        }
    }
}
