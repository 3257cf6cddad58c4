//! Accounts whose statements leave in order, with a notice when one falls idle and a recurring audit. Run any
//! number of replicas, and send `{"account": "tea", "cents": 250}` to the queue `deposits`, with a `message_id`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/bank cargo run -p tower-rabbitmq-postgres --example accounts -- '@daily'
//! ```

use std::time::{Duration, SystemTime};

use serde::Deserialize;
use sqlx::PgPool;
use tower_rabbitmq::{BoxError, Json, Settings, prelude::*};
use tower_rabbitmq_postgres::{
    Missed, Recurring, Transaction, WorkerExt, migrate, outbox, schedule,
};

const IDLE_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

const ADD: &str = "
    INSERT INTO accounts VALUES ($1, $2)
    ON CONFLICT (name) DO UPDATE SET cents = accounts.cents + $2
    RETURNING cents";

#[derive(Deserialize)]
struct Deposit {
    account: String,
    cents: i64,
}

async fn book(transaction: Transaction, Json(deposit): Json<Deposit>) -> Result<(), BoxError> {
    let (Deposit { account, cents }, mut db) = (deposit, transaction.connection().await?);
    let balance: i64 =
        sqlx::query_scalar(ADD).bind(&account).bind(cents).fetch_one(&mut *db).await?;

    let statement = Outgoing::to_queue("statements", Json((&account, balance)));
    outbox::record(&mut db, statement.ordered_by(&account)).await?;

    // Each deposit replaces the notice of the one before.
    let notice = Outgoing::to_queue("idle", Json(&account));
    schedule::set(&mut db, &format!("idle/{account}"), SystemTime::now() + IDLE_AFTER, notice)
        .await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let cron = std::env::args().nth(1).ok_or("give the cron expression of the audit")?;
    let audit =
        Recurring::new("audit", &cron, "Europe/Berlin", Outgoing::to_queue("audits", "all"))?;

    let database = std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?;
    let pool = PgPool::connect(&database).await?;
    migrate(&pool).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS accounts (name text PRIMARY KEY, cents bigint)")
        .execute(&pool)
        .await?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    broker.declare(Topology::new().queue("statements").queue("idle").queue("audits")).await?;
    let supervisor = Supervisor::new(&broker)
        .worker(Worker::new("deposits", handler(book)).database(&pool))
        .task(
            "audit",
            outbox::Relay::new(pool, &broker).recurring(audit.missed(Missed::All)).run(),
        );
    println!("{}", supervisor.run().await?);
    Ok(())
}
