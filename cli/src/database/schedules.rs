use serde::{Deserialize, Serialize};

use super::{Database, Excerpt, bounded, excerpt};
use crate::failed::Result;

/// A saga's timers and held messages are in this table too. Without one of those it would wait for ever.
macro_rules! of_the_application {
    () => {
        "virtual_host IN ($1, '') AND NOT starts_with(key, 'tower-rabbitmq-saga/')"
    };
}

const LIST: &str = concat!(
    "SELECT row_to_json(soonest)::text, total FROM (
        SELECT key, rule, exchange, routing_key, extract(epoch FROM due_at)::bigint AS due,
            extract(epoch FROM due_at - now())::bigint AS due_in_seconds, count(*) OVER () AS total
        FROM (
            SELECT key, NULL AS rule, exchange, routing_key, least(due_at, '9999-01-01') AS due_at
            FROM tower_rabbitmq_schedules WHERE ",
    of_the_application!(),
    " UNION ALL SELECT name, rule, NULL, NULL, next_at FROM tower_rabbitmq_recurring WHERE virtual_host = $1
        ) AS either
        WHERE strpos(key, $3) > 0 ORDER BY due_at, key LIMIT $2) AS soonest"
);

const CANCEL: &str =
    concat!("DELETE FROM tower_rabbitmq_schedules WHERE key = ANY($2) AND ", of_the_application!());

#[derive(Deserialize, Serialize)]
pub(crate) struct Schedule {
    /// Or the name of a recurring message.
    pub(crate) key: String,
    /// The cron expression and the zone, if it recurs. Only the code can end that.
    pub(crate) rule: Option<String>,
    exchange: Option<String>,
    routing_key: Option<String>,
    /// In seconds since the Unix epoch.
    pub(crate) due: i64,
    pub(crate) due_in_seconds: i64,
}

impl Schedule {
    pub(crate) fn what(&self) -> String {
        match (
            &self.rule,
            self.exchange.as_deref().unwrap_or_default(),
            self.routing_key.as_deref().unwrap_or_default(),
        ) {
            (Some(rule), ..) => format!("recurs at {rule}"),
            (_, exchange, key) => crate::terminal::route(exchange, key),
        }
    }
}

impl Database {
    /// Those whose key contains `part`, the soonest first.
    pub(crate) async fn schedules(&mut self, part: &str, limit: u32) -> Result<Excerpt<Schedule>> {
        let query = sqlx::query_as(LIST).bind(&self.virtual_host).bind(i64::from(limit)).bind(part);
        excerpt(bounded(query.fetch_all(&mut self.connection)).await?)
    }

    pub(crate) async fn cancel_schedules(&mut self, keys: &[String]) -> Result<u64> {
        let query = sqlx::query(CANCEL).bind(&self.virtual_host).bind(keys);
        Ok(bounded(query.execute(&mut self.connection)).await?.rows_affected())
    }
}
