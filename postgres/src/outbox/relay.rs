use std::{fmt, time::Duration};

use sqlx::PgPool;
use tokio::{
    task::JoinHandle,
    time::{Instant, timeout},
};
use tower_rabbitmq::{Blocked, Broker, Outgoing, PublishErrorKind, Shutdown};

use super::{backlog::Backlog, metrics::Metrics};
use crate::{
    lent::Lent,
    sql::{
        LONGEST_CALL, LONGEST_PRUNE, PRUNE_EVERY, UNDEFINED_COLUMN, UNDEFINED_TABLE,
        begin_read_committed, has_code, run_alone, seconds, within,
    },
};

const BATCH: usize = 100;

const REGISTER: &str = "INSERT INTO tower_rabbitmq_relays VALUES ($1) ON CONFLICT DO NOTHING";

/// The locks keep other relays off these rows, and go with the connection if this one dies.
const TAKE: &str = "
    SELECT id, exchange, routing_key, properties, body, mandatory,
        extract(epoch FROM now() - created_at)::float8
    FROM tower_rabbitmq_outbox
    WHERE published_at IS NULL AND attempts < 10 AND next_attempt_at <= now()
        AND coalesce(virtual_host = $2, NOT EXISTS (SELECT FROM tower_rabbitmq_relays AS other WHERE other.virtual_host <> $2))
    ORDER BY id LIMIT $1
    FOR UPDATE SKIP LOCKED";

const PUBLISHED: &str =
    "UPDATE tower_rabbitmq_outbox SET published_at = clock_timestamp() WHERE id = ANY($1)";

const FAILED: &str = "
    UPDATE tower_rabbitmq_outbox
    SET attempts = attempts + 1, last_error = left($2, 1000),
        next_attempt_at = clock_timestamp() + make_interval(secs => 2 ^ attempts * (1 + random()))
    WHERE id = $1";

/// With no attempt to count, the row's age sets the wait. The jitter parts a row that closes the
/// channel from the neighbours that went unconfirmed with it.
const POSTPONED: &str = "
    UPDATE tower_rabbitmq_outbox
    SET last_error = left($2, 1000),
        next_attempt_at = clock_timestamp()
            + least(greatest(now() - created_at, '1 second'), '30 seconds') * (1 + random())
    WHERE id = $1";

const PRUNE: &str =
    "DELETE FROM tower_rabbitmq_outbox WHERE published_at < now() - make_interval(secs => $1)";

type Row = (i64, String, String, String, Vec<u8>, bool, f64);

/// Publishes what [`record`](super::record) stored, oldest first, and marks a row only once the
/// broker has confirmed it, and routed it if it is [mandatory](Outgoing::mandatory). Run one in each
/// replica. It takes only the rows that are for its broker's virtual host.
///
/// A row that fails waits, from a second to some minutes, while later rows go ahead. After ten
/// failures it is kept with its `last_error` and no longer offered; set its `attempts` to 0 to
/// offer it again. A publish that was not sent, or went unconfirmed, costs no attempt, so
/// neither does an outage of the broker. Such a row waits a minute at most. Order is not kept
/// across replicas.
///
/// Health is degraded while the database does not answer, and while a row has waited for over a minute.
#[must_use = "a relay does nothing until it is run"]
pub struct Relay {
    pool: PgPool,
    broker: Broker,
    shutdown: Shutdown,
    interval: Duration,
    retention: Duration,
    metrics: Metrics,
    backlog: Backlog,
    pruning: Option<(Instant, JoinHandle<()>)>,
}

impl Relay {
    /// A relay from `pool` to `broker`.
    pub fn new(pool: PgPool, broker: &Broker) -> Self {
        let (interval, retention) = (Duration::from_millis(200), Duration::from_secs(24 * 3600));
        Self {
            pool,
            broker: broker.clone(),
            shutdown: broker.shutdown().clone(),
            interval,
            retention,
            metrics: Metrics::default(),
            backlog: Backlog::new(broker),
            pruning: None,
        }
    }

    /// How long it waits when it finds nothing to publish; 200 ms by default.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = interval;
        self
    }

    /// How long a published row is kept; 24 hours by default.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    /// Stops with this token in place of the broker's. With a [next stage](Shutdown::next_stage), it
    /// goes on publishing what handlers record during their drain.
    pub fn stop_with(mut self, shutdown: &Shutdown) -> Self {
        self.shutdown = shutdown.clone();
        self
    }

    /// Relays until the drain begins, and finishes the batch in hand. It waits through outages of
    /// either server. If the future is dropped, that batch is published again by the next relay.
    ///
    /// # Errors
    /// If the tables are missing or [out of date](crate::migrate), or the pool has been closed.
    pub async fn run(mut self) -> Result<(), sqlx::Error> {
        let shutdown = self.shutdown.clone();
        let _hold = shutdown.hold();
        while !shutdown.is_draining() {
            let relayed = self.relay_batch().await;
            self.backlog.note_database(relayed.is_err(), &self.broker);
            let pause = match relayed {
                Ok(BATCH) => continue,
                Ok(_) => self.interval,
                Err(error) if is_permanent(&error) => return Err(error),
                Err(error) => {
                    tracing::warn!(error = error.to_string(), "the outbox cannot be read");
                    self.interval.max(Duration::from_secs(1))
                }
            };
            let _ = timeout(pause, shutdown.draining()).await;
        }
        Ok(())
    }

    /// Returns how many rows it dealt with.
    async fn relay_batch(&mut self) -> Result<usize, sqlx::Error> {
        let is_upkeep_due = self
            .pruning
            .as_ref()
            .is_none_or(|(at, task)| at.elapsed() >= PRUNE_EVERY && task.is_finished());
        let (mut transaction, rows) = tokio::select! {
            biased;
            taken = within(LONGEST_CALL, self.take_rows(is_upkeep_due)) => taken?,
            () = self.shutdown.draining() => return Ok(0),
        };

        let (mut offered, mut messages, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (id, exchange, routing_key, properties, body, is_mandatory, lag) in rows {
            match serde_json::from_str(&properties) {
                Ok(properties) => {
                    let message = Outgoing::raw(&exchange, &routing_key, properties, body);
                    // It was encrypted when it was recorded, if it had to be.
                    messages.push(message.mandatory(is_mandatory).plaintext());
                    offered.push((id, (exchange, routing_key), lag));
                }
                Err(error) => {
                    failed.push((FAILED, id, format!("the properties cannot be read: {error}")))
                }
            }
        }

        let mut published = Vec::new();
        for ((id, route, lag), result) in
            offered.into_iter().zip(self.broker.publisher().send_all(messages).await)
        {
            self.metrics.count(route, result.is_ok(), lag);
            let Err(error) = result else {
                published.push(id);
                continue;
            };
            let statement = match error.kind() {
                // No later row could go either, so this one keeps its place.
                PublishErrorKind::NotSent if self.broker.blocked() != Blocked::No => continue,
                PublishErrorKind::NotSent | PublishErrorKind::Unknown => POSTPONED,
                _ => FAILED,
            };
            failed.push((statement, id, error.to_string()));
        }

        let count = published.len() + failed.len();
        let marking = async {
            if !published.is_empty() {
                sqlx::query(PUBLISHED).bind(&published).execute(&mut *transaction).await?;
            }
            for (statement, id, error) in failed {
                tracing::warn!(id, error, "outbox.publish_failed");
                let error = error.replace('\0', " ");
                sqlx::query(statement).bind(id).bind(error).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        };
        within(LONGEST_CALL, marking).await?;

        if is_upkeep_due {
            self.start_pruning();
        }
        tokio::select! {
            biased;
            () = self.shutdown.draining() => {}
            measured = self.backlog.measure_if_due(&self.pool, &self.broker) => measured?,
        }
        Ok(count)
    }

    async fn take_rows(&self, registers: bool) -> Result<(Lent, Vec<Row>), sqlx::Error> {
        let virtual_host = self.broker.virtual_host();
        // By itself, so that other relays see it before this one takes a row.
        if registers {
            run_alone(&self.pool, || sqlx::query(REGISTER).bind(virtual_host)).await?;
        }
        let mut transaction = begin_read_committed(&self.pool).await?;
        let taking = sqlx::query_as(TAKE).bind(BATCH as i64).bind(virtual_host);
        let rows = taking.fetch_all(&mut *transaction).await?;
        Ok((transaction, rows))
    }

    /// In a task of its own, so that rows go on leaving while many old ones are deleted.
    fn start_pruning(&mut self) {
        let (pool, retention) = (self.pool.clone(), seconds(self.retention));
        let pruning = async move {
            let deleting = run_alone(&pool, || sqlx::query(PRUNE).bind(retention));
            if let Err(error) = within(LONGEST_PRUNE, deleting).await {
                tracing::warn!(error = error.to_string(), "old rows of the outbox were not pruned");
            }
        };
        self.pruning = Some((Instant::now(), tokio::spawn(pruning)));
    }
}

fn is_permanent(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::PoolClosed)
        || [UNDEFINED_TABLE, UNDEFINED_COLUMN].iter().any(|code| has_code(error, code))
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("interval", &self.interval).finish_non_exhaustive()
    }
}
