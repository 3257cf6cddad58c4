use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::format::hash_of;

use super::{Database, bounded, excerpt};
use crate::failed::{Failed, Result};

const LONGEST_JOURNAL: i64 = 1000;

const NAMES: &str =
    "SELECT DISTINCT name FROM tower_rabbitmq_sagas WHERE virtual_host = $1 ORDER BY name";

const INSTANCE: &str = "
    SELECT state IS NOT NULL, is_ended, timers, (SELECT count(*) FROM tower_rabbitmq_schedules WHERE held_for = id)
    FROM tower_rabbitmq_sagas WHERE id = $1";

const JOURNAL: &str = "
    SELECT row_to_json(latest)::text, total FROM (
        SELECT message_id, message_type, is_late, state, extract(epoch FROM handled_at)::bigint AS handled,
            handled_at, count(*) OVER () AS total
        FROM tower_rabbitmq_saga_journal WHERE saga = $1 ORDER BY handled_at DESC LIMIT $2
    ) AS latest ORDER BY handled_at";

#[derive(Serialize)]
pub(crate) struct Saga {
    pub(crate) name: String,
    pub(crate) key: String,
    pub(crate) status: &'static str,
    /// By name, when each is due, in seconds since the Unix epoch.
    pub(crate) timers: BTreeMap<String, i64>,
    /// The messages that came too early.
    pub(crate) held: i64,
    /// How many entries are left out at the start of the journal.
    pub(crate) earlier: i64,
    pub(crate) journal: Vec<Entry>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Entry {
    pub(crate) message_id: String,
    pub(crate) message_type: String,
    pub(crate) is_late: bool,
    /// JSON, as it was afterwards.
    pub(crate) state: Option<String>,
    /// In seconds since the Unix epoch.
    pub(crate) handled: i64,
}

#[derive(Deserialize)]
struct Timer {
    /// In milliseconds since the Unix epoch.
    due: i64,
}

impl Database {
    /// The instances that have `key`, of the saga `name` or of any. Their id finds them, since not every key is stored.
    pub(crate) async fn sagas(&mut self, key: &str, name: Option<&str>) -> Result<Vec<Saga>> {
        let names = match name {
            Some(name) => vec![name.to_owned()],
            None => {
                bounded(
                    sqlx::query_scalar(NAMES)
                        .bind(&self.virtual_host)
                        .fetch_all(&mut self.connection),
                )
                .await?
            }
        };
        let mut sagas = Vec::new();
        for name in names {
            sagas.extend(self.saga(key, name).await?);
        }
        Ok(sagas)
    }

    async fn saga(&mut self, key: &str, name: String) -> Result<Option<Saga>> {
        let id = hash_of(0, &[&*self.virtual_host, &*name, key].map(str::as_bytes)).to_be_bytes();
        let found: Option<(bool, bool, String, i64)> =
            bounded(sqlx::query_as(INSTANCE).bind(id).fetch_optional(&mut self.connection)).await?;
        let Some((is_started, is_ended, timers, held)) = found else { return Ok(None) };
        let timers: BTreeMap<String, Timer> =
            serde_json::from_str(&timers).map_err(Failed::because)?;
        let query = sqlx::query_as(JOURNAL).bind(id).bind(LONGEST_JOURNAL);
        let journal = excerpt(bounded(query.fetch_all(&mut self.connection)).await?)?;
        Ok(Some(Saga {
            name,
            key: key.to_owned(),
            status: if is_ended {
                "ended"
            } else if is_started {
                "running"
            } else {
                "not started"
            },
            timers: timers.into_iter().map(|(name, timer)| (name, timer.due / 1000)).collect(),
            held,
            earlier: (journal.total - LONGEST_JOURNAL).max(0),
            journal: journal.rows,
        }))
    }
}
