//! What the inbox and the outbox cost. `docs/performance.md` has the method.

mod delivery;
mod growth;
mod latency;
mod rate;
#[path = "../../src/rounds.rs"]
mod rounds;
mod saga;
#[path = "../../src/verdict.rs"]
#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod verdict;

use sqlx::{AssertSqlSafe, PgPool};
use tower_rabbitmq::BoxError;
use uuid::Uuid;

use self::{
    growth::Growth,
    latency::Recorder,
    rounds::{HEADING, row},
    verdict::Bound::{AtLeast, AtMost},
};

const HOW: &str = "run it under `POSTGRES_FSYNC=on scripts/with-servers`";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let rabbitmq = std::env::var("TEST_AMQP_URL").map_err(|_| HOW)?;
    println!("{HEADING}");
    let same = async || Ok((rate::ours().await?, rate::the_same_by_hand().await?));
    row("A message, against the same statements by hand", "k/s", AtLeast(0.8), same).await?;
    let least = async || Ok((rate::ours().await?, rate::the_least_by_hand().await?));
    row("A message, against the fewest statements", "k/s", AtLeast(0.8), least).await?;

    for (name, recorder) in
        [("a handler's", Recorder::Handler), ("your own", Recorder::Application)]
    {
        let median = async |recorder| latency::median_millis(recorder, &rabbitmq).await;
        let both = async || Ok((median(recorder).await?, median(Recorder::AnotherProcess).await?));
        row(&format!("From {name} commit to the confirm"), "ms", AtMost(0.1), both).await?;
    }

    for (name, growth) in [
        ("published rows", Growth::Published),
        ("schedules", Growth::Schedules),
        ("keys", Growth::Keys),
    ] {
        let micros = async |factor| growth::micros_for_each_row(growth, factor).await;
        let both = async || Ok((micros(10).await?, micros(1).await?));
        row(&format!("Relaying a row, with ten times the {name}"), "µs", AtMost(1.2), both).await?;
    }

    let stepping = async || Ok((saga::ours(10_000).await?, saga::by_hand(10_000).await?));
    row("A saga's step, against the same statements by hand", "k/s", AtLeast(0.7), stepping)
        .await?;
    let micros = async |open| saga::ours(open).await.map(|rate| 1000.0 / rate);
    let both = async || Ok((micros(100_000).await?, micros(10_000).await?));
    row("A saga's step, with ten times the open sagas and timers", "µs", AtMost(1.2), both).await
}

/// Gives `work` a new database that has our tables, and drops that afterwards.
async fn with_a_database<T>(
    work: impl AsyncFnOnce(&PgPool) -> Result<T, BoxError>,
) -> Result<T, BoxError> {
    let server = std::env::var("TEST_POSTGRES_URL").map_err(|_| HOW)?;
    let admin = PgPool::connect(&format!("{server}/postgres")).await?;
    if sqlx::query_scalar::<_, String>("SHOW fsync").fetch_one(&admin).await? != "on" {
        return Err(HOW.into());
    }
    let name = format!("bench{}", Uuid::new_v4().simple());
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&admin).await?;
    let pool = PgPool::connect(&format!("{server}/{name}")).await?;
    tower_rabbitmq_postgres::migrate(&pool).await?;

    let result = work(&pool).await;
    pool.close().await;
    sqlx::raw_sql(AssertSqlSafe(format!("DROP DATABASE {name} WITH (FORCE)")))
        .execute(&admin)
        .await?;
    result
}

async fn unpublished(pool: &PgPool) -> Result<bool, sqlx::Error> {
    let last =
        "SELECT id FROM tower_rabbitmq_outbox WHERE published_at IS NULL ORDER BY id DESC LIMIT 1";
    Ok(sqlx::query(last).fetch_optional(pool).await?.is_some())
}
