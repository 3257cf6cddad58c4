//! Thousands of messages a second, with no broker on either side.

use std::time::{Instant, UNIX_EPOCH};

use sqlx::PgPool;
use tokio::task::JoinSet;
use tower::Layer;
use tower_rabbitmq::{BoxError, DedupLayer, Message, Outgoing, handler};
use tower_rabbitmq_postgres::{PgStore, Transaction, outbox};
use uuid::Uuid;

use crate::{
    delivery::{deliver, driver},
    with_a_database,
};

const AT_ONCE: usize = 8;
const EACH: usize = 750;
const BODY: &[u8] = &[b'x'; 256];
const WRITE: &str = "INSERT INTO effects VALUES ($1)";

const INBOX: &str = "
    INSERT INTO tower_rabbitmq_dedup (queue, key_hash, identity, expires_at)
    VALUES ('test', sha256($1), sha256($1), now() + interval '1 day') ON CONFLICT DO NOTHING";
const OUTBOX: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, virtual_host)
    VALUES ('', 'events', $1, $2, '/')";

/// What the crate sends for one message, in the order of `the_same_by_hand`.
const OUR_BEGIN: &str = "
    BEGIN; SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5;
    SET LOCAL tcp_keepalives_count = 3";
const OUR_INBOX: &str = "
    INSERT INTO tower_rabbitmq_dedup (queue, key_hash, identity, expires_at)
    SELECT 'test', sha256($1), sha256($1), clock_timestamp() + make_interval(secs => $2)
    WHERE pg_try_advisory_xact_lock($3)
    ON CONFLICT DO NOTHING";
const OUR_OUTBOX: &str = "
    INSERT INTO tower_rabbitmq_outbox
        (exchange, routing_key, properties, body, mandatory, key_hash, next_attempt_at, virtual_host)
    VALUES ('', 'events', $1, $2, true, NULL, '-infinity', '/')
    RETURNING id";
const OUR_CHECK: &str = "SELECT";

pub async fn ours() -> Result<f64, BoxError> {
    let work = handler(async |transaction: Transaction| {
        let mut db = transaction.connection().await?;
        sqlx::query(WRITE).bind(BODY).execute(&mut *db).await?;
        outbox::record(&mut db, Outgoing::to_queue("events", BODY.to_vec())).await
    });
    with_a_database(async |pool| {
        let stack = DedupLayer::new(PgStore::new(pool.clone())).layer(work);
        let driver = driver();
        let one = move |id| deliver(driver.clone(), stack.clone(), Message::builder().id(id));
        measure(pool, one).await
    })
    .await
}

pub async fn the_same_by_hand() -> Result<f64, BoxError> {
    by_hand(|pool, id| async move {
        let mut db = pool.begin_with(OUR_BEGIN).await?;
        let inbox = sqlx::query(OUR_INBOX).bind(id.as_bytes()).bind(86_400.0);
        if inbox.bind(Uuid::new_v4().as_u128() as i64).execute(&mut *db).await?.rows_affected() == 1
        {
            sqlx::query(WRITE).bind(BODY).execute(&mut *db).await?;
            sqlx::query(OUR_OUTBOX).bind(properties()).bind(BODY).fetch_one(&mut *db).await?;
        }
        sqlx::raw_sql(OUR_CHECK).execute(&mut *db).await?;
        Ok(db.commit().await?)
    })
    .await
}

/// With none of the safeguards: for a dead host, a duplicate that is still running, or an ignored error.
pub async fn the_least_by_hand() -> Result<f64, BoxError> {
    by_hand(|pool, id| async move {
        let mut db = pool.begin().await?;
        if sqlx::query(INBOX).bind(id.as_bytes()).execute(&mut *db).await?.rows_affected() == 1 {
            sqlx::query(WRITE).bind(BODY).execute(&mut *db).await?;
            sqlx::query(OUTBOX).bind(properties()).bind(BODY).execute(&mut *db).await?;
        }
        Ok(db.commit().await?)
    })
    .await
}

/// The envelope that we store, so that the rows are as large.
fn properties() -> String {
    let (id, now) = (Uuid::new_v4(), UNIX_EPOCH.elapsed().unwrap_or_default());
    let (seconds, millis) = (now.as_secs(), now.as_millis());
    format!(
        r#"{{"content_type":"application/octet-stream","delivery_mode":2,"correlation_id":"{id}","message_id":"{id}","timestamp":{seconds},"type":"events","headers":{{"x-acemq-attempt":{{"i32":1}},"x-acemq-correlation":{{"string":"{id}"}},"x-acemq-first-seen":{{"i64":{millis}}},"x-acemq-id":{{"string":"{id}"}},"x-acemq-type":{{"string":"events"}},"x-acemq-version":{{"i32":1}}}}}}"#
    )
}

async fn by_hand<F>(one: fn(PgPool, String) -> F) -> Result<f64, BoxError>
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    with_a_database(async |pool| {
        let shared = pool.clone();
        measure(pool, move |id| one(shared.clone(), id)).await
    })
    .await
}

async fn measure<F>(
    pool: &PgPool,
    one: impl Fn(String) -> F + Clone + Send + 'static,
) -> Result<f64, BoxError>
where
    F: Future<Output = Result<(), BoxError>> + Send,
{
    sqlx::raw_sql("CREATE TABLE effects (body bytea)").execute(pool).await?;
    let (began, mut lanes) = (Instant::now(), JoinSet::new());
    for one in vec![one; AT_ONCE] {
        lanes.spawn(async move {
            for _ in 0..EACH {
                one(Uuid::new_v4().to_string()).await?;
            }
            Ok::<_, BoxError>(())
        });
    }
    lanes.join_all().await.into_iter().collect::<Result<(), _>>()?;
    let took = began.elapsed();

    let written = sqlx::query_scalar("SELECT count(*) FROM tower_rabbitmq_outbox").fetch_one(pool);
    let written: i64 = written.await?;
    if written != (AT_ONCE * EACH) as i64 {
        return Err(format!("only {written} messages were committed").into());
    }
    Ok(written as f64 / 1000.0 / took.as_secs_f64())
}
