//! Click ingestion, with one `INSERT` for up to 250 messages. Send `{"page": "/", "visitor": 7}` to
//! the queue `clicks`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/shop cargo run -p tower-rabbitmq-postgres --example clicks
//! ```

use std::time::Duration;

use serde::Deserialize;
use sqlx::PgPool;
use tower_rabbitmq::{BoxError, Json, Settings, State, prelude::*};

#[derive(Deserialize)]
struct Click {
    page: String,
    visitor: i64,
}

/// A row that the database refuses fails the statement; the batch then narrows down to that row.
async fn insert(State(pool): State<PgPool>, clicks: Vec<Json<Click>>) -> Result<(), BoxError> {
    let (pages, visitors): (Vec<_>, Vec<_>) =
        clicks.into_iter().map(|Json(click)| (click.page, click.visitor)).unzip();
    let insert = sqlx::query("INSERT INTO clicks SELECT * FROM unnest($1::text[], $2::bigint[])");
    match insert.bind(pages).bind(visitors).execute(&pool).await {
        Ok(_) => Ok(()),
        Err(error) if is_bad_row(&error) => Err(fatal(error).into()),
        Err(error) => Err(error.into()),
    }
}

fn is_bad_row(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    // The classes "data exception" and "integrity constraint violation".
    code.is_some_and(|code| code.starts_with("22") || code.starts_with("23"))
}

/// No row is at fault, so there is no point in looking for one.
fn database_is_away(outcome: &Outcome) -> bool {
    matches!(outcome.find_error(), Some(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let pool =
        PgPool::connect(&std::env::var("DATABASE_URL").map_err(|_| "set DATABASE_URL")?).await?;
    sqlx::query(
        "CREATE TABLE IF NOT EXISTS clicks (page text, visitor bigint CHECK (visitor >= 0))",
    )
    .execute(&pool)
    .await?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    let inserts = batch_with_state(pool, insert)
        .max_size(250)
        .max_wait(Duration::from_millis(200))
        .outage_if(database_is_away);
    let worker = Worker::new("clicks", inserts)
        .layer(CircuitBreakerLayer::new(database_is_away))
        .concurrency(500); // It counts messages, so two full batches can run at once.
    println!("{}", worker.run(&broker).await?);
    Ok(())
}
