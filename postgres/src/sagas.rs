//! Sagas in the tables. A step is one transaction, which the outbox, the schedules and the handler join.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use sqlx::{AssertSqlSafe, PgConnection, PgPool, Row as _};
use tokio::sync::OwnedSemaphorePermit;
use tower_rabbitmq::{
    BoxError, Broker, Message, Outgoing, Shutdown,
    saga::store::{Change, Instance, Locked, MOST_HELD, Record, SagaStore, StoredState},
};
use tower_rabbitmq_layers::format::epoch_millis;

use crate::{
    Transaction,
    lent::Lent,
    outbox::{self, wake},
    pools::SharedPool,
    pruning::Pruning,
    row::Row,
    schedule,
    sql::{LOCK_NOT_AVAILABLE, has_code, seconds},
    transaction::Owned,
    worker::relay_in_turn,
};

/// The update changes nothing. It locks the row, whether or not that existed.
const LOCK: &str = "
    INSERT INTO tower_rabbitmq_sagas (id, virtual_host, name, key) VALUES ($1, $2, $3, $4)
    ON CONFLICT (id) DO UPDATE SET name = excluded.name
    RETURNING state, version, is_ended, timers, coalesce(is_ended AND expires_at < now(), false)";

/// For a tombstone whose time is over, and that has not been pruned yet.
const FORGET: &str = "DELETE FROM tower_rabbitmq_saga_journal WHERE saga = $1";

/// Only a statement after the lock sees what its last holder committed. The handler's own statements
/// get the application's lock timeout again.
const IS_DUPLICATE: &str = "
    SELECT EXISTS (SELECT FROM tower_rabbitmq_saga_journal WHERE saga = $1 AND message = $2),
        set_config('lock_timeout', NULL, true)";

const SAVE: &str = "
    WITH saved AS (
        UPDATE tower_rabbitmq_sagas
        SET state = $2, version = $3, is_ended = $4, timers = $5, next_timer_at = to_timestamp($6),
            expires_at = now() + make_interval(secs => $7)
        WHERE id = $1
    ), journalled AS (
        INSERT INTO tower_rabbitmq_saga_journal (saga, state, version, message, message_id, message_type, is_late)
        VALUES ($1, $2, $3, $8, $9, $10, $11)
    ), woken AS (
        DELETE FROM tower_rabbitmq_schedules WHERE held_for = $1 AND $12 RETURNING *
    )
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, mandatory, next_attempt_at, virtual_host)
    SELECT exchange, routing_key, properties, body, mandatory, '-infinity', virtual_host FROM woken ORDER BY due_at";

const HOLD: &str = "
    INSERT INTO tower_rabbitmq_schedules
        (key, virtual_host, held_for, due_at, exchange, routing_key, properties, body, mandatory, key_hash)
    SELECT $1, $2, $3, to_timestamp($4), $6, $7, $8, $9, $10, sha256($11)
    WHERE (SELECT count(*) FROM tower_rabbitmq_schedules WHERE held_for = $3 AND key <> $1) < $5
    ON CONFLICT (key, virtual_host) DO UPDATE SET held_for = excluded.held_for";

const PRUNE: &str = "
    DELETE FROM tower_rabbitmq_sagas WHERE id = ANY(ARRAY(
        SELECT id FROM tower_rabbitmq_sagas WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED))";

/// A [`SagaStore`] that all replicas share. A handler can take its step's [`Transaction`], which is
/// `READ COMMITTED`. Running steps leave a fifth of the pool free, together with those of a [`PgStore`](crate::PgStore).
#[derive(Clone)]
pub struct PgSagas {
    shared: Arc<SharedPool>,
    longest_idle: Duration,
    pruning: Pruning,
}

/// The lock of [`PgSagas`]. Dropping it rolls its transaction back.
pub struct PgSagaLock {
    instance: Instance,
    transaction: Owned,
    _permit: OwnedSemaphorePermit,
}

impl PgSagas {
    /// A store in the tables that [`migrate`](crate::migrate) makes.
    pub fn new(pool: PgPool) -> Self {
        Self {
            shared: SharedPool::of(pool),
            longest_idle: Duration::from_secs(60),
            pruning: Pruning::default(),
        }
    }

    /// How long a step may make no statement before the database takes its process for frozen, rolls it
    /// back and lets the next message in. The default is a minute.
    #[must_use]
    pub fn longest_idle(mut self, duration: Duration) -> Self {
        self.longest_idle = duration;
        self
    }

    /// At a stricter level, meeting the commit of the lock's last holder would be an error.
    async fn begin(&self) -> Result<Lent, sqlx::Error> {
        let idle_millis = self.longest_idle.as_millis().clamp(1, i32::MAX.unsigned_abs().into());
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s';
            SET LOCAL idle_in_transaction_session_timeout = {idle_millis}"
        );
        Lent::in_transaction(self.shared.pool(), AssertSqlSafe(begin)).await
    }
}

impl SagaStore for PgSagas {
    type Lock = PgSagaLock;

    async fn lock(
        &self,
        instance: &Instance,
        entry: u128,
        message: &mut Message,
    ) -> Result<Option<Locked<PgSagaLock>>, BoxError> {
        self.pruning.start_if_due(self.shared.pool(), PRUNE);
        let _permit = self.shared.transactions().acquire_owned().await?;
        let (mut open, id) = (self.begin().await?, instance.id.to_be_bytes());
        let locking = sqlx::query_as(LOCK)
            .bind(id)
            .bind(&instance.virtual_host)
            .bind(instance.saga)
            .bind(instance.public_key.as_deref().map(readable));
        let (json, version, is_ended, timers, has_expired): (
            Option<String>,
            i32,
            bool,
            String,
            bool,
        ) = match locking.fetch_one(&mut *open).await {
            Err(error) if has_code(&error, LOCK_NOT_AVAILABLE) => return Ok(None),
            row => row?,
        };
        if has_expired {
            sqlx::query(FORGET).bind(id).execute(&mut *open).await?;
        }
        let asking = sqlx::query(IS_DUPLICATE).bind(id).bind(entry.to_be_bytes());
        let is_duplicate = asking.fetch_one(&mut *open).await?.try_get(0)?;

        let version = u16::try_from(version)?;
        let record = Record {
            state: json.map(|json| StoredState { version, json }),
            is_ended,
            timers: serde_json::from_str(&timers)?,
        };
        let record = if has_expired { Record::default() } else { record };
        let transaction = Transaction::begun(self.shared.pool().clone(), open);
        message.insert_extension(transaction.clone());
        let lock =
            PgSagaLock { instance: instance.clone(), transaction: Owned(transaction), _permit };
        Ok(Some(Locked { lock, record, is_duplicate }))
    }

    async fn commit(&self, lock: PgSagaLock, change: Change) -> Result<(), BoxError> {
        let mut open = lock.take().await?;
        let has_woken_any = save(&mut open, &lock.instance, &change).await?;
        let host = Some(&*lock.instance.virtual_host);
        for message in change.publishes {
            outbox::insert(&mut open, message, host).await?;
        }
        for (name, set) in change.timers {
            let key = lock.key_of(format_args!("timer/{name}"));
            match set {
                Some((due, message)) => {
                    schedule::upsert(&mut open, &key, host, due, message).await?
                }
                None => drop(schedule::delete(&mut open, &key, host).await?),
            }
        }
        // The statements above have shown that no error was ignored.
        open.commit().await?;
        lock.transaction.0.wake_relays();
        if has_woken_any {
            wake::now();
        }
        Ok(())
    }

    async fn hold(
        &self,
        lock: PgSagaLock,
        entry: u128,
        message: Outgoing,
        until: SystemTime,
    ) -> Result<bool, BoxError> {
        let mut open = lock.take().await?;
        let holding = sqlx::query(HOLD)
            .bind(lock.key_of(format_args!("held/{entry:032x}")))
            .bind(&lock.instance.virtual_host)
            .bind(lock.instance.id.to_be_bytes())
            .bind(as_seconds(epoch_millis(until)))
            .bind(MOST_HELD as i64);
        let is_held =
            Row::of(message)?.bind(holding).execute(&mut *open).await?.rows_affected() > 0;
        open.commit().await?;
        Ok(is_held)
    }

    async fn relay(self, broker: Broker, stop: Shutdown) -> Result<(), BoxError> {
        Ok(relay_in_turn(self.shared, broker, stop).await?)
    }
}

impl PgSagaLock {
    async fn take(&self) -> Result<Lent, BoxError> {
        Ok(self.transaction.0.end().await.ok_or("the step's transaction has ended")?)
    }

    /// The key of one of the instance's rows among the schedules.
    fn key_of(&self, what: fmt::Arguments<'_>) -> String {
        format!("tower-rabbitmq-saga/{:032x}/{what}", self.instance.id)
    }
}

/// Answers whether any held message has moved to the outbox.
async fn save(
    transaction: &mut PgConnection,
    instance: &Instance,
    change: &Change,
) -> Result<bool, BoxError> {
    let Change { record: Record { state, is_ended, timers }, entry, .. } = change;
    let saving = sqlx::query(SAVE)
        .bind(instance.id.to_be_bytes())
        .bind(state.as_ref().map(|state| &state.json))
        .bind(state.as_ref().map_or(0, |state| i32::from(state.version)))
        .bind(is_ended)
        .bind(serde_json::to_string(timers)?)
        .bind(timers.values().map(|timer| timer.due).min().map(as_seconds))
        .bind(change.forget_after.map(seconds))
        .bind(entry.hash.to_be_bytes())
        .bind(readable(&entry.id))
        .bind(readable(&entry.message_type))
        .bind(entry.is_late)
        .bind(change.wakes_held);
    Ok(saving.execute(transaction).await?.rows_affected() > 0)
}

fn as_seconds(millis: i64) -> f64 {
    millis as f64 / 1000.0
}

/// A column of text takes no NUL.
fn readable(text: &str) -> String {
    text.chars()
        .take(1000)
        .map(|it| if it == '\0' { char::REPLACEMENT_CHARACTER } else { it })
        .collect()
}

impl fmt::Debug for PgSagas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgSagas").field("longest_idle", &self.longest_idle).finish_non_exhaustive()
    }
}

impl fmt::Debug for PgSagaLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgSagaLock").finish_non_exhaustive()
    }
}
