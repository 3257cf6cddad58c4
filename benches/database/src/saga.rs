//! Thousands of saga steps a second, with no broker on either side. Each step changes the state, publishes
//! a message and moves a timer.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use tokio::task::JoinSet;
use tower_rabbitmq::{
    BoxError,
    prelude::*,
    saga::{Current, Saga, SagaState, Step},
};
use tower_rabbitmq_postgres::PgSagas;
use uuid::Uuid;

use crate::{
    delivery::{deliver, driver},
    with_a_database,
};

const AT_ONCE: usize = 8;
const STEPS_OF_EACH: usize = 300;
/// So many of a lane's steps go to one instance.
const STEPS_OF_AN_INSTANCE: usize = 3;
const BODY: &[u8] = &[b'x'; 256];

const OPEN_SAGAS: &str = "
    WITH timers AS (
        INSERT INTO tower_rabbitmq_schedules
        SELECT 'tower-rabbitmq-saga/' || md5(number::text), '/', now() + interval '1 day', '', 'q', '{}', 'body', true
        FROM generate_series(1, $1) AS number
    ), sagas AS (
        INSERT INTO tower_rabbitmq_sagas (id, virtual_host, name, key, state, version, next_timer_at, expires_at)
        SELECT decode(md5(number::text), 'hex'), '/', 'count', number, '1', 1, now() + interval '1 day', NULL
        FROM generate_series(1, $1) AS number
        RETURNING id
    )
    INSERT INTO tower_rabbitmq_saga_journal SELECT id, id, 'id', 'add', false, '1', 1 FROM sagas";

const BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s';
    SET LOCAL idle_in_transaction_session_timeout = 60000";
const LOCK: &str = "
    INSERT INTO tower_rabbitmq_sagas (id, virtual_host, name, key) VALUES (decode(md5($1), 'hex'), '/', 'count', $1)
    ON CONFLICT (id) DO UPDATE SET name = excluded.name RETURNING id, state";
const IS_DUPLICATE: &str =
    "SELECT EXISTS (SELECT FROM tower_rabbitmq_saga_journal WHERE saga = $1 AND message = $2)";
const SAVE: &str = "
    WITH saved AS (
        UPDATE tower_rabbitmq_sagas SET state = $3, version = 1, timers = $4, next_timer_at = now() + interval '1 hour', expires_at = NULL
        WHERE id = $1
    ), woken AS (DELETE FROM tower_rabbitmq_schedules WHERE held_for = $1)
    INSERT INTO tower_rabbitmq_saga_journal VALUES ($1, $2, encode($2, 'hex'), 'add', false, $3, 1)";
const LOCK_KEY: &str = "
    INSERT INTO tower_rabbitmq_outbox_keys VALUES ($1) ON CONFLICT (key_hash) DO UPDATE SET key_hash = excluded.key_hash WHERE false";
const PUBLISH: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, key_hash, virtual_host)
    VALUES ('', 'events', $2, $3, $1, '/')";
const TIMER: &str = "
    INSERT INTO tower_rabbitmq_schedules VALUES ($1, '/', now() + interval '1 hour', '', 'q', $2, 'timer', true)
    ON CONFLICT (key, virtual_host) DO UPDATE SET due_at = excluded.due_at, properties = excluded.properties";

#[derive(Default, Deserialize, Serialize)]
struct Count(u32);

impl SagaState for Count {
    const NAME: &str = "count";
}

#[derive(Deserialize, Serialize)]
struct Add(String);

impl Contract for Add {
    const TYPE: &str = "add";
}

async fn add(state: Option<Current<Count>>) -> Step<Count> {
    Step::to(Count(state.unwrap_or_default().0.0 + 1))
        .publish(Outgoing::to_queue("events", BODY.to_vec()))
        .timer("idle", Duration::from_secs(3600))
}

pub async fn ours(open_sagas: i32) -> Result<f64, BoxError> {
    with_a_database(async |pool| {
        let stack = Saga::<Count, _>::new(PgSagas::new(pool.clone()))
            .start(|it: &Add| it.0.clone(), handler(add))
            .on(|it: &Add| it.0.clone(), handler(add))
            .on_timer("idle", handler(add))
            .stack_without_relay();
        let driver = driver();
        let step = move |key| {
            let message = Message::builder()
                .id(Uuid::new_v4())
                .message_type(Add::TYPE)
                .body(format!("{key:?}"));
            deliver(driver.clone(), stack.clone(), message)
        };
        measure(pool, open_sagas, step).await
    })
    .await
}

pub async fn by_hand(open_sagas: i32) -> Result<f64, BoxError> {
    async fn step(pool: PgPool, key: String) -> Result<(), BoxError> {
        let (mut db, message) = (pool.begin_with(BEGIN).await?, Uuid::new_v4().into_bytes());
        let (id, state): (Vec<u8>, Option<String>) =
            sqlx::query_as(LOCK).bind(&key).fetch_one(&mut *db).await?;
        if !sqlx::query_scalar::<_, bool>(IS_DUPLICATE)
            .bind(&id)
            .bind(message)
            .fetch_one(&mut *db)
            .await?
        {
            let next = (state.map_or(Ok(0), |it| it.parse::<u32>())? + 1).to_string();
            let properties = || format!(r#"{{"message_id":"{}"}}"#, Uuid::new_v4());
            sqlx::query(SAVE)
                .bind(&id)
                .bind(message)
                .bind(next)
                .bind(properties())
                .execute(&mut *db)
                .await?;
            sqlx::query(LOCK_KEY).bind(&id).execute(&mut *db).await?;
            sqlx::query(PUBLISH).bind(&id).bind(properties()).bind(BODY).execute(&mut *db).await?;
            sqlx::query(TIMER).bind(&key).bind(properties()).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    }
    with_a_database(async |pool| {
        let shared = pool.clone();
        measure(pool, open_sagas, move |key| step(shared.clone(), key)).await
    })
    .await
}

async fn measure<F>(
    pool: &PgPool,
    open_sagas: i32,
    step: impl Fn(String) -> F + Clone + Send + 'static,
) -> Result<f64, BoxError>
where
    F: Future<Output = Result<(), BoxError>> + Send,
{
    sqlx::query(OPEN_SAGAS).bind(open_sagas).execute(pool).await?;
    sqlx::raw_sql("CHECKPOINT").execute(pool).await?;
    let (began, mut lanes) = (Instant::now(), JoinSet::new());
    for (lane, step) in vec![step; AT_ONCE].into_iter().enumerate() {
        lanes.spawn(async move {
            for number in 0..STEPS_OF_EACH {
                step(format!("{lane}/{}", number / STEPS_OF_AN_INSTANCE)).await?;
            }
            Ok::<_, BoxError>(())
        });
    }
    lanes.join_all().await.into_iter().collect::<Result<(), _>>()?;
    let took = began.elapsed();

    let steps: i64 =
        sqlx::query_scalar("SELECT count(*) FROM tower_rabbitmq_outbox").fetch_one(pool).await?;
    if steps != (AT_ONCE * STEPS_OF_EACH) as i64 {
        return Err(format!("only {steps} steps were committed").into());
    }
    Ok(steps as f64 / 1000.0 / took.as_secs_f64())
}
