use serde::{Deserialize, Serialize};

use super::{Database, Excerpt, bounded, excerpt};
use crate::failed::Result;

/// The rows that a relay of this virtual host would send.
macro_rules! waiting_here {
    () => {
        "published_at IS NULL AND coalesce(
            virtual_host = $1, NOT EXISTS (SELECT FROM tower_rabbitmq_relays WHERE virtual_host <> $1))"
    };
}

/// As for health, it also lists the rows that no relay may take, or nobody would see them.
const STUCK: &str = "
    SELECT row_to_json(stuck)::text, total FROM (
        SELECT id, virtual_host, exchange, routing_key, attempts, last_error, due_at = 'infinity' AS is_behind,
            coalesce(virtual_host <> $1, false) AS is_of_another_virtual_host,
            greatest(extract(epoch FROM now() - created_at), 0)::bigint AS age_seconds, count(*) OVER () AS total
        FROM tower_rabbitmq_outbox
        WHERE (last_error IS NOT NULL OR created_at < now() - interval '1 minute') AND published_at IS NULL
            AND coalesce(virtual_host = $1 OR virtual_host NOT IN (SELECT virtual_host FROM tower_rabbitmq_relays), true)
        ORDER BY last_error IS NULL, id LIMIT $2) AS stuck";

/// A row that waits behind another of its key keeps its place. One that is due within 6 s may be leased
/// to a relay, and a second relay could then send it after its successor. Earlier releases must not see one that has a key.
const RETRY: &str = concat!(
    "UPDATE tower_rabbitmq_outbox
    SET due_at = '-infinity', next_attempt_at = CASE WHEN key_hash IS NULL THEN timestamptz '-infinity' ELSE 'infinity' END
    WHERE last_error IS NOT NULL AND due_at <> 'infinity' AND due_at > now() + interval '6 seconds'
        AND (cardinality($2::bigint[]) = 0 OR id = ANY($2)) AND ",
    waiting_here!()
);

/// A relay finds the next row of its key within a minute.
const DISCARD: &str =
    concat!("DELETE FROM tower_rabbitmq_outbox WHERE id = ANY($2) AND ", waiting_here!());

/// One whose last try failed, or that is over a minute old.
#[derive(Deserialize, Serialize)]
pub(crate) struct StuckRow {
    pub(crate) id: i64,
    virtual_host: Option<String>,
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) attempts: u32,
    pub(crate) last_error: Option<String>,
    is_behind: bool,
    pub(crate) is_of_another_virtual_host: bool,
    pub(crate) age_seconds: u64,
}

impl StuckRow {
    pub(crate) fn why(&self) -> String {
        match (&self.last_error, &self.virtual_host) {
            (_, Some(host)) if self.is_of_another_virtual_host => {
                format!("it is for the virtual host {host:?}, where no relay has run")
            }
            (Some(error), _) => error.clone(),
            _ if self.is_behind => "it waits behind an earlier row of its key".to_owned(),
            _ => "no relay has tried it".to_owned(),
        }
    }
}

impl Database {
    /// Those that have failed come first, since the others may be waiting for them.
    pub(crate) async fn stuck_rows(&mut self, limit: u32) -> Result<Excerpt<StuckRow>> {
        let query = sqlx::query_as(STUCK).bind(&self.virtual_host).bind(i64::from(limit));
        excerpt(bounded(query.fetch_all(&mut self.connection)).await?)
    }

    /// Ends the backoff of these rows, or with none given of all that have failed.
    pub(crate) async fn retry_rows(&mut self, ids: &[i64]) -> Result<u64> {
        self.change_rows(RETRY, ids).await
    }

    pub(crate) async fn discard_rows(&mut self, ids: &[i64]) -> Result<u64> {
        self.change_rows(DISCARD, ids).await
    }

    async fn change_rows(&mut self, statement: &'static str, ids: &[i64]) -> Result<u64> {
        let query = sqlx::query(statement).bind(&self.virtual_host).bind(ids);
        Ok(bounded(query.execute(&mut self.connection)).await?.rows_affected())
    }
}
