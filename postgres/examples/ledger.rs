//! A stream into PostgreSQL, each offset exactly once: through retries, SIGKILL and any number of
//! replicas. Send `{"account": "tea", "cents": 250}` to the stream `payments`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/shop cargo run -p tower-rabbitmq-postgres --example ledger
//! ```

use std::time::Duration;

use serde::Deserialize;
use sqlx::PgPool;
use tower::ServiceBuilder;
use tower_rabbitmq::{
    BoxError, Json, Settings,
    prelude::*,
    stream::{Offset, OnFailure, Reader, Start, TransactionLayer},
};
use tower_rabbitmq_postgres::{PgCheckpoints, Transaction, migrate};

#[derive(Deserialize)]
struct Payment {
    account: String,
    cents: i64,
}

async fn book(
    transaction: Transaction,
    Offset(offset): Offset,
    Json(payment): Json<Payment>,
) -> Result<(), BoxError> {
    sqlx::query("INSERT INTO ledger VALUES ($1, $2, $3)")
        .bind(i64::try_from(offset)?)
        .bind(payment.account)
        .bind(payment.cents)
        .execute(&mut *transaction.connection().await?)
        .await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let database = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let pool = PgPool::connect(&database).await?;
    migrate(&pool).await?;
    // No unique key: only the checkpoint keeps a payment from being here twice.
    sqlx::query("CREATE TABLE IF NOT EXISTS ledger (at_offset bigint, account text, cents bigint)")
        .execute(&pool)
        .await?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    let week = Duration::from_secs(7 * 24 * 3600);
    broker.declare(Topology::new().queue(Queue::stream("payments").max_age(week))).await?;

    let reader = Reader::new(&broker, "payments", Start::First)
        .checkpoint("ledger", PgCheckpoints::new(pool))
        .lease(Duration::from_secs(2))
        .on_failure(OnFailure::SetAside);
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::exponential(6, Duration::from_secs(1))))
        .layer(TransactionLayer::new())
        .timeout(Duration::from_secs(5))
        .service(handler(book));

    println!("{}", Supervisor::new(&broker).reader(reader, stack).run().await?);
    Ok(())
}
