//! From a commit until the relay marks the row, which it does once a quorum queue has confirmed it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::PgPool;
use tokio::time::sleep;
use tower::Layer;
use tower_rabbitmq::{BoxError, prelude::*};
use tower_rabbitmq_postgres::{PgStore, Transaction, outbox};
use uuid::Uuid;

use crate::{
    delivery::{deliver, driver},
    unpublished, with_a_database,
};

const ROWS: usize = 51;
/// It is no divisor of the relay's interval, so the rows fall on all parts of that.
const SPACING: Duration = Duration::from_millis(37);

const UNANNOUNCED: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body)
    VALUES ('', 'outbox.latency', '{\"delivery_mode\":2}', 'body')";
const MARKED: &str =
    "SELECT extract(epoch FROM published_at)::float8 FROM tower_rabbitmq_outbox ORDER BY id";

#[derive(Clone, Copy)]
pub enum Recorder {
    Handler,
    Application,
    /// Its rows are found only by the poll.
    AnotherProcess,
}

fn event() -> Outgoing {
    Outgoing::to_queue("outbox.latency", "body")
}

async fn commit_a_row(recorder: Recorder, pool: &PgPool, store: &PgStore) -> Result<(), BoxError> {
    match recorder {
        Recorder::Handler => {
            let work =
                async |it: Transaction| outbox::record(&mut *it.connection().await?, event()).await;
            let stack = DedupLayer::new(store.clone()).layer(handler(work));
            deliver(driver(), stack, Message::builder().id(Uuid::new_v4())).await?;
        }
        Recorder::Application => {
            let mut transaction = pool.begin().await?;
            outbox::record(&mut transaction, event()).await?;
            transaction.commit().await?;
        }
        Recorder::AnotherProcess => sqlx::query(UNANNOUNCED).execute(pool).await.map(drop)?,
    }
    Ok(())
}

pub async fn median_millis(recorder: Recorder, url: &str) -> Result<f64, BoxError> {
    with_a_database(async |pool| {
        let broker = Broker::connect(url, &Shutdown::new()).await?;
        broker.declare(Topology::new().queue(Queue::quorum("outbox.latency"))).await?;
        let relay = tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
        let (store, mut commits) = (PgStore::new(pool.clone()), Vec::new());
        for _ in 0..ROWS {
            sleep(SPACING).await;
            commit_a_row(recorder, pool, &store).await?;
            commits.push(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64());
        }
        while unpublished(pool).await? {
            sleep(SPACING).await;
        }
        broker.close().await?;
        relay.await??;

        let marks: Vec<f64> = sqlx::query_scalar(MARKED).fetch_all(pool).await?;
        let mut waits: Vec<_> =
            marks.iter().zip(commits).map(|(mark, commit)| mark - commit).collect();
        waits.sort_by(f64::total_cmp);
        Ok(waits.get(ROWS / 2).filter(|_| waits.len() == ROWS).ok_or("a row is missing")? * 1000.0)
    })
    .await
}
