//! Handlers that take a transaction, under the simulation's faults, on a real PostgreSQL.

#[path = "../../examples/shop/checkout.rs"]
mod checkout;
#[path = "../../examples/shop/messages.rs"]
mod messages;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use sqlx::PgPool;
use tower_rabbitmq::{
    BoxError, Json, State,
    prelude::*,
    simulation::{Breach, Fault, Simulation},
    topology::Exchange,
};
use tower_rabbitmq_postgres::{PgSagas, TestDatabase, Transaction, WorkerExt, outbox, schedule};

use self::{checkout::*, messages::*};

fn url() -> String {
    let server = std::env::var("TEST_POSTGRES_URL").expect("scripts/with-servers sets it");
    format!("{server}/postgres")
}

const CHARGE: &str = "INSERT INTO charges VALUES ($1)";

fn receipt(order: i32) -> Outgoing {
    Outgoing::to_queue("receipts", Json(order))
}

fn payments<S: Stack + Clone>(service: fn(&PgPool) -> S) -> Simulation<TestDatabase> {
    let tables =
        async |pool| sqlx::raw_sql("CREATE TABLE charges (id int)").execute(&pool).await.map(drop);
    TestDatabase::simulation(&url(), Topology::new().queue("orders").queue("receipts"), tables)
        .messages(|| (1..=3).map(|order| Outgoing::to_queue("orders", Json(order))))
        .replicas(2)
        .linger(Duration::from_secs(10))
        .process(move |broker, database| {
            let pool = TestDatabase::pool_for(&database);
            Worker::new("orders", service(&pool)).database(&pool).run(&broker)
        })
        .check_async(async |database, queues| {
            let charges = sqlx::query_scalar("SELECT count(*) FROM charges");
            let charges: i64 = charges.fetch_one(database.pool()).await.unwrap();
            assert_eq!(charges as usize, queues.sent().len(), "charges");
            let receipts = queues.messages("receipts");
            let ids: std::collections::BTreeSet<_> =
                receipts.iter().map(|it| it.envelope().id()).collect();
            assert_eq!(ids.len(), queues.sent().len(), "receipts");
        })
}

#[track_caller]
fn assert_found(simulation: Simulation<TestDatabase>, what: &str) {
    let failure = simulation.seeds(0..200).try_run().unwrap_err();
    println!("{failure}");
    assert!(
        failure.breach() == Breach::CheckFailed && failure.to_string().contains(what),
        "{failure}"
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_handler_that_keeps_to_its_transaction_passes() {
    async fn pay(transaction: Transaction, Json(order): Json<i32>) -> Result<(), BoxError> {
        let mut db = transaction.connection().await?;
        sqlx::query(CHARGE).bind(order).execute(&mut *db).await?;
        outbox::record(&mut db, receipt(order)).await?;
        Ok(())
    }
    payments(|_| handler(pay)).seeds(0..15).run();
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_write_outside_the_transaction_is_found() {
    async fn pay(State(pool): State<PgPool>, Json(order): Json<i32>) -> Result<Outgoing, BoxError> {
        sqlx::query(CHARGE).bind(order).execute(&pool).await?;
        Ok(receipt(order))
    }
    assert_found(payments(|pool| handler(pay).with_state(pool.clone())), "failed: charges");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_saga_runs_on_its_tables_and_their_clock_follows_the_run() {
    const DEADLINE: Duration = Duration::from_secs(120);
    let topology = Topology::new()
        .exchange(Exchange::topic(EXCHANGE))
        .queue("checkout")
        .bind("checkout", EXCHANGE, "order.*")
        .queue("commands")
        .bind("commands", EXCHANGE, "payment.*")
        .bind("commands", EXCHANGE, "stock.*");
    let used = Arc::new(Mutex::new(String::new()));
    let name = used.clone();
    TestDatabase::simulation(&url(), topology, async |_| Ok::<_, BoxError>(()))
        .messages(|| [send(Paid(1)), send(Placed(1))])
        .process(|broker, database| {
            let store = PgSagas::new(TestDatabase::pool_for(&database));
            checkout(store, DEADLINE).worker("checkout").run(&broker)
        })
        .linger(DEADLINE + Duration::from_secs(10))
        .seeds(0..4)
        .check(|_, queues| {
            let commands = queues.messages("commands");
            assert!(commands.iter().any(|it| it.envelope().message_type() == Refund::TYPE));
        })
        .check_async(move |database, _| {
            let name = name.clone();
            async move {
                let query = "SELECT current_database()::text, extract(epoch FROM max(handled_at) - min(handled_at))::int
                    FROM tower_rabbitmq_saga_journal";
                let (database, took): (String, i32) = sqlx::query_as(query).fetch_one(database.pool()).await.unwrap();
                assert!((119..300).contains(&took), "{took}");
                *name.lock() = database;
            }
        })
        .run();

    let name = used.lock().clone();
    assert!(name.starts_with("tower_rabbitmq_simulation_"));
    let left = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let query = sqlx::query("SELECT FROM pg_database WHERE datname = $1").bind(name);
        query.fetch_optional(&PgPool::connect(&url()).await.unwrap()).await.unwrap()
    });
    assert!(left.is_none());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn tables_that_cannot_be_made_fail_the_run_with_the_cause() {
    let tables = async |pool| {
        sqlx::raw_sql("CREATE TABLE charges (id nothing)").execute(&pool).await.map(drop)
    };
    let simulation = TestDatabase::simulation(&url(), Topology::new().queue("q"), tables)
        .process(|broker, _| Worker::new("q", handler(async || {})).run(&broker));
    let failure = simulation.try_run().unwrap_err().to_string();
    assert!(failure.contains(r#"type "nothing" does not exist"#), "{failure}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_task_that_outlives_its_process_cannot_write() {
    async fn pay(State(pool): State<PgPool>, Json(order): Json<i32>) -> Outgoing {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            sqlx::query("INSERT INTO charges SELECT $1 EXCEPT TABLE charges")
                .bind(order)
                .execute(&pool)
                .await
        });
        receipt(order)
    }
    let simulation = payments(|pool| handler(pay).with_state(pool.clone()));
    assert_found(simulation.faults([(Fault::Deploy, 1)]), "failed: charges");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_message_that_is_scheduled_by_the_real_clock_comes_due() {
    async fn pay(transaction: Transaction, Json(order): Json<i32>) -> Result<(), BoxError> {
        let mut db = transaction.connection().await?;
        sqlx::query(CHARGE).bind(order).execute(&mut *db).await?;
        let due = SystemTime::now() + Duration::from_secs(5);
        Ok(schedule::set(&mut db, &order.to_string(), due, receipt(order)).await?)
    }
    payments(|_| handler(pay)).seeds(0..2).run();
}

#[test]
#[ignore = "needs PostgreSQL"]
#[should_panic = r#"role "nobody" does not exist"#]
fn a_server_that_refuses_is_named_at_once() {
    let url = url().replace("postgres@", "nobody@");
    drop(TestDatabase::simulation(&url, Topology::new(), async |_| Ok::<_, BoxError>(())));
}
