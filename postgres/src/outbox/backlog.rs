//! What waits in the outbox, and whether its database answers, for health and the metrics.

use std::time::Duration;

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};
use sqlx::{FromRow, PgPool};
use tokio::time::Instant;
use tower_rabbitmq::{Broker, Degradation};

use crate::sql::{LONGEST_CALL, run_alone, within};

const BACKLOG: &str = "acemq.outbox.backlog";
const OLDEST_AGE: &str = "acemq.outbox.oldest.age";
const FAILURES: &str = "acemq.outbox.database.failures.total";

const MEASURE_EVERY: Duration = Duration::from_secs(10);
const LATE_FROM_SECONDS: f64 = 60.0;

/// The rows that no relay may take count for every virtual host, or nobody would see them.
const WAITING: &str = "
    WITH waiting AS (
        SELECT count(*) AS count, min(id) AS oldest FROM tower_rabbitmq_outbox
        WHERE published_at IS NULL AND coalesce(
            virtual_host = $1 OR virtual_host NOT IN (SELECT virtual_host FROM tower_rabbitmq_relays), true)
    )
    SELECT count, id, extract(epoch FROM now() - created_at)::float8,
        coalesce(virtual_host <> $1, (SELECT count(*) > 1 FROM tower_rabbitmq_relays))
    FROM waiting JOIN tower_rabbitmq_outbox ON id = oldest";

pub(super) struct Backlog {
    rows: Gauge,
    oldest_age: Gauge,
    failures: Counter,
    next_measure: Instant,
    lateness: Option<Degradation>,
    outage: Option<Degradation>,
}

impl Backlog {
    pub(super) fn new(broker: &Broker) -> Self {
        describe_gauge!(BACKLOG, "Rows of the outbox that have not been published.");
        describe_gauge!(OLDEST_AGE, "Seconds that the oldest such row has waited.");
        describe_counter!(FAILURES, "Times that a relay could not reach its database.");
        let labels = [("virtual.host", broker.virtual_host().to_owned())];
        Self {
            rows: gauge!(BACKLOG, &labels),
            oldest_age: gauge!(OLDEST_AGE, &labels),
            failures: counter!(FAILURES, &labels),
            next_measure: Instant::now(),
            lateness: None,
            outage: None,
        }
    }

    pub(super) fn note_database(&mut self, has_failed: bool, broker: &Broker) {
        let reason = "the relay of the outbox cannot reach its database; the cause is in the log";
        self.outage = has_failed.then(|| broker.degrade(reason));
        self.failures.increment(has_failed.into());
    }

    pub(super) async fn measure_if_due(
        &mut self,
        pool: &PgPool,
        broker: &Broker,
    ) -> Result<(), sqlx::Error> {
        let began = Instant::now();
        if began < self.next_measure {
            return Ok(());
        }
        let asking = run_alone(pool, || sqlx::query(WAITING).bind(broker.virtual_host()));
        let oldest = within(LONGEST_CALL, asking).await;
        // Counting a large backlog is slow, just when the relay needs its time to catch up.
        self.next_measure = Instant::now() + MEASURE_EVERY.max(began.elapsed() * 10);
        let oldest = oldest?;
        let oldest = oldest.as_ref().map(<(i64, i64, f64, bool)>::from_row).transpose()?;
        let (rows, id, age, has_no_relay) = oldest.unwrap_or_default();
        self.rows.set(rows as f64);
        self.oldest_age.set(age);
        let remedy = match has_no_relay {
            true => "no relay may take it, so run one for its `virtual_host`, or set that",
            false => "see its `last_error`",
        };
        let reason = || {
            format!("in the outbox, row {id} has waited {age:.0} s, of {rows} that wait; {remedy}")
        };
        self.lateness = (age >= LATE_FROM_SECONDS).then(|| broker.degrade(reason()));
        Ok(())
    }
}
