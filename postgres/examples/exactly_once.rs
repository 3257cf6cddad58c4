//! Orders into PostgreSQL, each exactly once, with an event for each: through duplicates, retries
//! and SIGKILL. Send `{"number": 1, "item": "tea"}` to the queue `orders`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/shop cargo run -p tower-rabbitmq-postgres --example exactly_once
//! ```

use std::time::Duration;

use serde::Deserialize;
use sqlx::postgres::PgPoolOptions;
use tower::ServiceBuilder;
use tower_rabbitmq::{BoxError, Json, Settings, prelude::*};
use tower_rabbitmq_postgres::{PgStore, Transaction, migrate, outbox};

#[derive(Deserialize)]
struct Order {
    number: i64,
    item: String,
}

async fn place_order(transaction: Transaction, Json(order): Json<Order>) -> Result<(), BoxError> {
    let mut db = transaction.connection().await?;
    sqlx::query("INSERT INTO orders VALUES ($1, $2)")
        .bind(order.number)
        .bind(order.item)
        .execute(&mut *db)
        .await?;
    outbox::record(&mut *db, Outgoing::to_queue("orders.placed", Json(order.number))).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let database = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let pool = PgPoolOptions::new().max_connections(12).connect(&database).await?;
    migrate(&pool).await?;
    // No unique key: only the deduplication keeps an order from being here twice.
    sqlx::query("CREATE TABLE IF NOT EXISTS orders (number bigint, item text)")
        .execute(&pool)
        .await?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    let policy = RetryPolicy::exponential(6, Duration::from_secs(1));
    broker
        .declare(Topology::new().replicated_work_queue("orders", &policy).queue("orders.placed"))
        .await?;

    let dedup = DedupLayer::new(PgStore::new(pool.clone()))
        .lease(Duration::from_secs(6))
        .defer_for(Duration::from_millis(200));
    let stack = ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(policy))
        .concurrency_limit(8)
        .layer(dedup)
        .timeout(Duration::from_secs(5))
        .service(handler(place_order));

    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "orders"), stack)
        .task("outbox", outbox::Relay::new(pool, &broker).run());
    println!("{}", supervisor.run().await?);
    Ok(())
}
