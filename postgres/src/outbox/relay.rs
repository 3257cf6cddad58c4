use std::{collections::BTreeSet, convert::Infallible, fmt, time::Duration};

use sqlx::PgPool;
use tokio::time::{Instant, sleep, timeout};
use tower_rabbitmq::{Broker, Shutdown};

use super::{backlog::Backlog, outage::Outage, sender::Sender, wake};
use crate::{
    Recurring,
    pruning::{PRUNE_EVERY, in_batches},
    recurring::send_ticks,
    schedule,
    sql::{begin_read_committed, run_alone, seconds},
};

const MEASURE_EVERY: Duration = Duration::from_secs(10);
/// A cron expression can name each second.
const LONGEST_LOOK_AT_THE_CLOCK: Duration = Duration::from_secs(1);
/// What is unconfirmed after this is still in the table, for the next relay.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 3600);

const REGISTER: &str = "INSERT INTO tower_rabbitmq_relays VALUES ($1) ON CONFLICT DO NOTHING";

/// For a row whose predecessor was deleted or marked by hand.
const LET_GO_OF_ORPHANS: &str = "
    UPDATE tower_rabbitmq_outbox SET due_at = '-infinity' WHERE id = ANY(ARRAY(
        SELECT id FROM tower_rabbitmq_outbox AS behind
        WHERE published_at IS NULL AND due_at = 'infinity' AND coalesce(virtual_host, '') IN ($1, '') AND id = (
            SELECT id FROM tower_rabbitmq_outbox
            WHERE published_at IS NULL AND key_hash BETWEEN behind.key_hash AND behind.key_hash
                AND coalesce(virtual_host = $1, true)
            ORDER BY key_hash, id LIMIT 1)
        FOR UPDATE SKIP LOCKED))";

const PRUNE_ROWS: &str = "
    DELETE FROM tower_rabbitmq_outbox WHERE id = ANY(ARRAY(
        SELECT id FROM tower_rabbitmq_outbox WHERE published_at < now() - make_interval(secs => $2)
        LIMIT $1 FOR UPDATE SKIP LOCKED))";

const PRUNE_KEYS: &str = "
    DELETE FROM tower_rabbitmq_outbox_keys WHERE key_hash = ANY(ARRAY(
        SELECT key_hash FROM tower_rabbitmq_outbox_keys ORDER BY key_hash LIMIT $1 FOR UPDATE SKIP LOCKED))";

/// Publishes what [`record`](super::record) stored, and the [scheduled](crate::schedule) and
/// [recurring](Recurring) messages whose time has come. Run one in each replica. It takes only the rows that
/// are for its broker's virtual host.
///
/// It marks a row only once the broker has confirmed it, and routed it if it is
/// [mandatory](tower_rabbitmq::Outgoing::mandatory). It never gives up on one. A row that fails is tried again
/// after a second, and in the end about once a minute. Only the rows with its
/// [key](tower_rabbitmq::Outgoing::ordered_by) wait for it.
///
/// Health is degraded while the database does not answer, and while anything is over a minute late.
#[must_use = "a relay does nothing until it is run"]
pub struct Relay {
    pool: PgPool,
    broker: Broker,
    shutdown: Shutdown,
    interval: Duration,
    retention: Duration,
    recurring: Vec<Recurring>,
}

impl Relay {
    /// A relay from `pool` to `broker`.
    pub fn new(pool: PgPool, broker: &Broker) -> Self {
        Self {
            pool,
            broker: broker.clone(),
            shutdown: broker.shutdown().clone(),
            interval: Duration::from_millis(200),
            retention: Duration::from_secs(24 * 3600),
            recurring: Vec::new(),
        }
    }

    /// Sends this message at each of its ticks.
    pub fn recurring(mut self, recurring: Recurring) -> Self {
        self.recurring.push(recurring);
        self
    }

    /// How often it looks for the rows of other processes; every 200 ms by default, and at least daily. What
    /// its own process records goes out at once.
    pub fn interval(mut self, interval: Duration) -> Self {
        self.interval = interval.min(LONGEST_INTERVAL);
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

    /// Relays until the drain begins, and then sends one more batch, for which it allows 5 s. It waits through
    /// outages of either server. If the future is dropped, the next relay sends the rows in hand again.
    ///
    /// # Errors
    /// If the tables are missing or [out of date](crate::migrate), the pool has been closed, or two recurring
    /// messages have one name.
    pub async fn run(self) -> Result<(), sqlx::Error> {
        let _hold = self.shutdown.hold();
        let mut names = BTreeSet::new();
        if let Some(twice) = self.recurring.iter().find(|it| !names.insert(it.name())) {
            let why = format!("two recurring messages are named {:?}", twice.name());
            return Err(sqlx::Error::Configuration(why.into()));
        }
        let out_of_time = async {
            self.shutdown.draining().await;
            let _ = timeout(LONGEST_DRAIN, self.shutdown.cancelled()).await;
        };
        tokio::select! {
            biased;
            ended = Box::pin(self.relay()) => ended,
            () = out_of_time => Ok(()),
        }
    }

    async fn relay(&self) -> Result<(), sqlx::Error> {
        // Other relays must know of this virtual host before it takes a row.
        let mut outage = Outage::new("register", &self.broker);
        while outage.unless(self.register()).await?.is_none() {}
        // One that starts only to send the last rows would cut these off in their first transactions.
        let stays = !self.shutdown.is_draining();
        tokio::select! {
            biased;
            ended = Sender::new(&self.pool, &self.broker).run(self.interval, &self.shutdown) => ended,
            Err(error) = self.keep_time(), if stays => Err(error),
            Err(error) = self.measure(), if stays => Err(error),
            never = self.prune(), if stays => match never {},
        }
    }

    async fn register(&self) -> Result<(), sqlx::Error> {
        run_alone(&self.pool, sqlx::query(REGISTER).bind(self.broker.virtual_host()))
            .await
            .map(drop)
    }

    async fn keep_time(&self) -> Result<Infallible, sqlx::Error> {
        let mut outage = Outage::new("read the schedules", &self.broker);
        loop {
            match outage.unless(self.move_what_is_due()).await? {
                Some(true) => wake::now(),
                _ => sleep(self.interval.min(LONGEST_LOOK_AT_THE_CLOCK)).await,
            }
        }
    }

    /// Answers whether the outbox has gained a row.
    async fn move_what_is_due(&self) -> Result<bool, sqlx::Error> {
        let mut transaction = begin_read_committed(&self.pool).await?;
        let scheduled = schedule::move_due(&mut transaction, self.broker.virtual_host()).await?;
        let ticks = send_ticks(&mut transaction, &self.broker, &self.recurring).await?;
        transaction.commit().await.map(|()| scheduled + ticks > 0)
    }

    async fn measure(&self) -> Result<Infallible, sqlx::Error> {
        let (mut backlog, mut outage) =
            (Backlog::new(&self.broker), Outage::new("count rows", &self.broker));
        let names: Vec<_> = self.recurring.iter().map(Recurring::name).collect();
        loop {
            let began = Instant::now();
            let measuring = async {
                // An operator who clears out the virtual hosts that are gone may have deleted this one too.
                self.register().await?;
                let mut transaction = begin_read_committed(&self.pool).await?;
                backlog.measure(&mut transaction, &names).await?;
                let letting_go = sqlx::query(LET_GO_OF_ORPHANS).bind(self.broker.virtual_host());
                letting_go.execute(&mut *transaction).await?;
                transaction.commit().await
            };
            // Counting a large backlog is slow, just when the database needs its time to catch up.
            if outage.unless(measuring).await?.is_some() {
                sleep((began.elapsed() * 10).clamp(MEASURE_EVERY, PRUNE_EVERY)).await;
            }
        }
    }

    async fn prune(&self) -> Infallible {
        let rows = |most| sqlx::query(PRUNE_ROWS).bind(most).bind(seconds(self.retention));
        loop {
            let pruning = async {
                in_batches(&self.pool, rows).await?;
                in_batches(&self.pool, |most| sqlx::query(PRUNE_KEYS).bind(most)).await
            };
            if let Err(error) = pruning.await {
                tracing::warn!(error = error.to_string(), "old rows of the outbox were not pruned");
            }
            sleep(PRUNE_EVERY).await;
        }
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("interval", &self.interval).finish_non_exhaustive()
    }
}
