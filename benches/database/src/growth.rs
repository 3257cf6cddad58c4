//! How long a relay takes for each row of a backlog, as the tables grow. The broker is in memory.

use std::time::{Duration, Instant};

use tower_rabbitmq::{BoxError, prelude::*};
use tower_rabbitmq_postgres::outbox::Relay;

use crate::{unpublished, with_a_database};

#[derive(Clone, Copy)]
pub enum Growth {
    Published,
    Schedules,
    Keys,
}

const PUBLISHED: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, published_at)
    SELECT '', 'q', '{}', 'body', now() FROM generate_series(1, $1)";
const SCHEDULES: &str = "
    INSERT INTO tower_rabbitmq_schedules
    SELECT number, '/', now() + interval '1 day', '', 'q', '{}', 'body', true FROM generate_series(1, $1) AS number";
/// Each key has two rows, one after the other.
const BACKLOG: &str = "
    INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, key_hash)
    SELECT '', 'q', '{}', 'body', CASE WHEN $2 THEN sha256(int4send(number / 2)) END FROM generate_series(0, $1 - 1) AS number";

pub async fn micros_for_each_row(growth: Growth, factor: i32) -> Result<f64, BoxError> {
    with_a_database(async |pool| {
        let (ballast, backlog) = match growth {
            Growth::Published => (Some(PUBLISHED), 20_000),
            Growth::Schedules => (Some(SCHEDULES), 20_000),
            Growth::Keys => (None, 10_000 * factor),
        };
        if let Some(ballast) = ballast {
            sqlx::query(ballast).bind(20_000 * factor).execute(pool).await?;
        }
        sqlx::query(BACKLOG).bind(backlog).bind(ballast.is_none()).execute(pool).await?;
        // Or the larger run would pay for writing out its own filling.
        sqlx::raw_sql("CHECKPOINT").execute(pool).await?;
        let broker = Broker::connect("memory://", &Shutdown::new()).await?;
        broker.declare(Topology::new().queue("q")).await?;

        let (began, relay) =
            (Instant::now(), tokio::spawn(Relay::new(pool.clone(), &broker).run()));
        while unpublished(pool).await? {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let took = began.elapsed();
        broker.close().await?;
        relay.await??;
        Ok(took.as_secs_f64() * 1e6 / f64::from(backlog))
    })
    .await
}
