//! Orders into PostgreSQL, each exactly once, with an event for each: through duplicates, retries
//! and SIGKILL. Send `{"number": 1, "item": "tea"}` to the queue `orders`, with a `message_id`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/shop cargo run -p tower-rabbitmq-postgres --example exactly_once
//! ```

use serde::Deserialize;
use sqlx::PgPool;
use tower_rabbitmq::{BoxError, Json, Settings, prelude::*};
use tower_rabbitmq_postgres::{Transaction, WorkerExt, migrate, outbox};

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
    outbox::record(&mut db, Outgoing::to_queue("orders.placed", Json(order.number))).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let database = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let pool = PgPool::connect(&database).await?;
    migrate(&pool).await?;
    // No unique key: only the deduplication keeps an order from being here twice.
    sqlx::query("CREATE TABLE IF NOT EXISTS orders (number bigint, item text)")
        .execute(&pool)
        .await?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    broker.declare(Topology::new().queue("orders.placed")).await?;
    println!("{}", Worker::new("orders", handler(place_order)).database(&pool).run(&broker).await?);
    Ok(())
}
