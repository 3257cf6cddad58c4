//! Deletes the records of handled messages once their time is over.

use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::PgPool;
use tokio::time::Instant;

use crate::sql::{LONGEST_PRUNE, PRUNE_EVERY, run_alone, within};

/// A lapsed claim stays a day, since its handler may yet finish.
const PRUNE: &str = "
    DELETE FROM tower_rabbitmq_dedup
    WHERE expires_at < now() AND unpublished IS NULL
        AND (claim IS NULL OR expires_at < now() - interval '1 day')";

/// When it was last done. Clones share that.
#[derive(Clone, Default)]
pub(crate) struct Pruning(Arc<Mutex<Option<Instant>>>);

impl Pruning {
    pub(crate) fn start_if_due(&self, pool: &PgPool) {
        let mut pruned_at = self.0.lock();
        if pruned_at.is_none_or(|at| at.elapsed() >= PRUNE_EVERY) {
            *pruned_at = Some(Instant::now());
            let pool = pool.clone();
            tokio::spawn(async move {
                if let Err(error) =
                    within(LONGEST_PRUNE, run_alone(&pool, || sqlx::query(PRUNE))).await
                {
                    tracing::warn!(
                        error = error.to_string(),
                        "old deduplication keys were not pruned"
                    );
                }
            });
        }
    }
}
