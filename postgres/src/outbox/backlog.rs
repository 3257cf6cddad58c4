//! What waits in the outbox and the schedules, for health and the metrics.

use metrics::{Gauge, describe_gauge, gauge};
use sqlx::PgConnection;
use tower_rabbitmq::{Broker, Degradation};

const BACKLOG: &str = "acemq.outbox.backlog";
const FAILING: &str = "acemq.outbox.failing";
const OLDEST_AGE: &str = "acemq.outbox.oldest.age";
const SCHEDULED: &str = "acemq.outbox.scheduled";
const OVERDUE: &str = "acemq.outbox.overdue";

const LATE_FROM_SECONDS: f64 = 60.0;

/// The rows that no relay may take count for every virtual host, or nobody would see them.
const WAITING: &str = "
    WITH waiting AS (
        SELECT count(*) AS count, count(last_error) AS failing, min(id) AS oldest FROM tower_rabbitmq_outbox
        WHERE published_at IS NULL AND coalesce(
            virtual_host = $1 OR virtual_host NOT IN (SELECT virtual_host FROM tower_rabbitmq_relays), true)
    )
    SELECT count, failing, id, extract(epoch FROM now() - created_at)::float8, last_error,
        coalesce(virtual_host <> $1, (SELECT count(*) > 1 FROM tower_rabbitmq_relays))
    FROM waiting JOIN tower_rabbitmq_outbox ON id = oldest";

const SCHEDULES: &str = "
    SELECT count(*), greatest(extract(epoch FROM now() - min(due_at)), 0)::float8 FROM tower_rabbitmq_schedules
    WHERE virtual_host = $1 OR virtual_host NOT IN (SELECT virtual_host FROM tower_rabbitmq_relays)";

const TICKS: &str = "
    SELECT name, extract(epoch FROM now() - next_at)::float8 FROM tower_rabbitmq_recurring
    WHERE virtual_host = $1 AND name = ANY($2) AND next_at < now()
    ORDER BY next_at LIMIT 1";

const TIMERS: &str = "
    SELECT name, extract(epoch FROM now() - next_timer_at)::float8 FROM tower_rabbitmq_sagas
    WHERE virtual_host = $1 AND next_timer_at < now()
    ORDER BY next_timer_at LIMIT 1";

pub(super) struct Backlog<'a> {
    broker: &'a Broker,
    rows: Gauge,
    failing: Gauge,
    oldest_age: Gauge,
    scheduled: Gauge,
    overdue_schedule: Gauge,
    overdue_tick: Gauge,
    overdue_timer: Gauge,
    lateness: Vec<Degradation>,
}

impl<'a> Backlog<'a> {
    pub(super) fn new(broker: &'a Broker) -> Self {
        describe_gauge!(BACKLOG, "Rows of the outbox that have not been published.");
        describe_gauge!(FAILING, "Those of them whose last try failed.");
        describe_gauge!(OLDEST_AGE, "Seconds that the oldest of them has waited.");
        describe_gauge!(SCHEDULED, "Scheduled messages that wait for their time.");
        describe_gauge!(
            OVERDUE,
            "Seconds since the earliest schedule or tick was due, if it is unsent, or the earliest timer, if it is unhandled."
        );
        let host = ("virtual.host", broker.virtual_host().to_owned());
        let overdue = |kind: &str| gauge!(OVERDUE, &[host.clone(), ("kind", kind.to_owned())]);
        let (overdue_schedule, overdue_tick) = (overdue("scheduled"), overdue("recurring"));
        let overdue_timer = overdue("timer");
        let labels = [host];
        Self {
            broker,
            rows: gauge!(BACKLOG, &labels),
            failing: gauge!(FAILING, &labels),
            oldest_age: gauge!(OLDEST_AGE, &labels),
            scheduled: gauge!(SCHEDULED, &labels),
            overdue_schedule,
            overdue_tick,
            overdue_timer,
            lateness: Vec::new(),
        }
    }

    pub(super) async fn measure(
        &mut self,
        database: &mut PgConnection,
        recurring: &[&str],
    ) -> Result<(), sqlx::Error> {
        let host = self.broker.virtual_host();
        let waiting = sqlx::query_as(WAITING).bind(host).fetch_optional(&mut *database).await?;
        let (rows, failing, id, age, error, has_no_relay): (
            i64,
            i64,
            i64,
            f64,
            Option<String>,
            bool,
        ) = waiting.unwrap_or_default();
        let (scheduled, overdue): (i64, f64) =
            sqlx::query_as(SCHEDULES).bind(host).fetch_one(&mut *database).await?;
        let tick =
            sqlx::query_as(TICKS).bind(host).bind(recurring).fetch_optional(&mut *database).await?;
        let (name, tick_overdue): (String, f64) = tick.unwrap_or_default();
        let timer = sqlx::query_as(TIMERS).bind(host).fetch_optional(database).await?;
        let (saga, timer_overdue): (String, f64) = timer.unwrap_or_default();

        self.rows.set(rows as f64);
        self.failing.set(failing as f64);
        self.oldest_age.set(age);
        self.scheduled.set(scheduled as f64);
        self.overdue_schedule.set(overdue);
        self.overdue_tick.set(tick_overdue);
        self.overdue_timer.set(timer_overdue);

        let cause = match (has_no_relay, error) {
            (true, _) => {
                "no relay may take it, so run one for its `virtual_host`, or set that".to_owned()
            }
            (false, Some(error)) => format!("its last error was {error:?}"),
            (false, None) => "it has not been tried".to_owned(),
        };
        let reasons = [
            (
                age,
                format!(
                    "in the outbox, row {id} has waited {age:.0} s, of {rows} that wait; {cause}"
                ),
            ),
            (
                overdue,
                format!(
                    "a scheduled message is {overdue:.0} s overdue; its row is locked, or its `virtual_host` has no relay"
                ),
            ),
            (tick_overdue, format!("a tick of {name:?} is {tick_overdue:.0} s overdue")),
            (
                timer_overdue,
                format!(
                    "a timer of the saga {saga:?} is {timer_overdue:.0} s overdue; its message waits, has failed or was purged"
                ),
            ),
        ];
        let late = reasons.into_iter().filter(|(seconds, _)| *seconds >= LATE_FROM_SECONDS);
        self.lateness = late.map(|(_, reason)| self.broker.degrade(reason)).collect();
        Ok(())
    }
}
