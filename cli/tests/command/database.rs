//! The commands for the outbox, the schedules and the sagas, on tables that the library has filled.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, PgPool};
use tower_rabbitmq::{
    saga::{Saga, SagaState, Step},
    *,
};
use tower_rabbitmq_postgres::{PgSagas, migrate, outbox, schedule};

use crate::{support::*, *};

on_rabbitmq!(
    a_stuck_row_is_listed_retried_and_discarded,
    schedules_are_cancelled_but_not_those_of_a_saga_or_of_another_virtual_host,
    a_wrong_database_is_named_and_its_password_is_not,
);

#[derive(Deserialize, Serialize)]
struct Placed(String);

impl Contract for Placed {
    const TYPE: &str = "order.placed";
}

impl SagaState for Placed {
    const NAME: &str = "checkout";
}

/// A saga and its relay at work, on a database that has a scheduled message and three rows for the missing queue `nowhere`.
pub(crate) struct Service {
    pub(crate) url: String,
    pub(crate) pool: PgPool,
    broker: Broker,
}

impl Service {
    /// `key` is that of the saga's instance, and that of the scheduled message.
    pub(crate) async fn start(world: &World, key: &str) -> Self {
        let server = server("TEST_POSTGRES_URL");
        let creation = AssertSqlSafe(format!("CREATE DATABASE db{}", world.name));
        sqlx::raw_sql(creation)
            .execute(&PgPool::connect(&format!("{server}/postgres")).await.unwrap())
            .await
            .unwrap();
        let url = format!("{server}/db{}", world.name);
        let pool = PgPool::connect(&url).await.unwrap();
        migrate(&pool).await.unwrap();

        let broker = world.connect(Shutdown::new()).await;
        let begin = handler(async |placed: Placed| Step::to(placed).timer("deadline", secs(3600)));
        let saga = Saga::<Placed, _>::new(PgSagas::new(pool.clone()))
            .start(|it: &Placed| it.0.clone(), begin)
            .on_timer("deadline", handler(async || {}));
        tokio::spawn(saga.worker("checkout").run(&broker));
        broker.subscribed().await.unwrap();
        world.send([(); 2].map(|()| Outgoing::to_queue("checkout", Placed(key.to_owned())))).await;

        let mut transaction = pool.begin().await.unwrap();
        for body in ["first", "second"] {
            outbox::record_for(
                &broker,
                &mut transaction,
                Outgoing::to_queue("nowhere", body).ordered_by("k"),
            )
            .await
            .unwrap();
        }
        outbox::record_for(&broker, &mut transaction, Outgoing::to_queue("nowhere", "third"))
            .await
            .unwrap();
        schedule::set_for(
            &broker,
            &mut transaction,
            key,
            SystemTime::now() + secs(7200),
            Outgoing::to_queue("later", ""),
        )
        .await
        .unwrap();
        transaction.commit().await.unwrap();

        let service = Self { url, pool, broker };
        eventually("two rows have failed", async || {
            service.count("tower_rabbitmq_outbox WHERE last_error IS NOT NULL").await == 2
        })
        .await;
        eventually("the saga has run", async || {
            service.count("tower_rabbitmq_saga_journal").await == 2
        })
        .await;
        service
    }

    pub(crate) async fn count(&self, rows: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {rows}")))
            .fetch_one(&self.pool)
            .await
            .unwrap()
    }

    async fn execute(&self, statement: &'static str) {
        sqlx::raw_sql(statement).execute(&self.pool).await.unwrap();
    }

    fn with(&self, args: &str) -> String {
        format!("{args} --database {}", self.url)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.broker.shutdown().trigger();
    }
}

async fn a_stuck_row_is_listed_retried_and_discarded(world: &World) {
    let service = Service::start(world, "7").await;
    let rows = run_json(world, &service.with("outbox")).await;
    assert_eq!(rows.as_array().unwrap().iter().map(|it| &it["id"]).collect::<Vec<_>>(), [1, 3]);
    service
        .execute("UPDATE tower_rabbitmq_outbox SET created_at = now() - interval '1 hour'")
        .await;
    expect(
        world,
        &service.with("outbox"),
        0,
        &[r#"to the queue "nowhere""#, "behind an earlier row", &world.name],
    )
    .await;
    expect(world, &service.with("outbox --limit 1"), 0, &["the first 1 of 3"]).await;

    let far_off = "tower_rabbitmq_outbox WHERE due_at > now() + interval '1 hour'";
    eventually("they are in a long backoff", async || {
        service.execute("UPDATE tower_rabbitmq_outbox SET due_at = now() + interval '1 day', attempts = 20 WHERE last_error IS NOT NULL").await;
        service.count(far_off).await == 3
    })
    .await;
    expect(world, &service.with("outbox retry 2"), 4, &["retried 0"]).await;
    expect(
        world,
        &service.with("outbox discard 1"),
        5,
        &["[1] for good?", "nothing was discarded"],
    )
    .await;
    world.make_queue("nowhere", json!({})).await;
    expect(world, &service.with("outbox discard 1 --yes"), 0, &["discarded 1"]).await;
    run(world, &service.with("outbox retry")).await;
    let mut sent: Vec<_> =
        world.take("nowhere", 2).await.iter().map(|it| text(it).to_owned()).collect();
    sent.sort();
    assert_eq!(sent, ["second", "third"]);
    eventually("they are marked", async || {
        run_json(world, &service.with("outbox")).await == json!([])
    })
    .await;

    service.execute("INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, last_error, virtual_host)
        VALUES ('', 'q', '{}', '', 'no', 'another')").await;
    expect(world, &service.with("outbox"), 0, &[r#"for the virtual host "another""#]).await;
    expect(world, &service.with("outbox discard 2 3 4 --yes"), 4, &["discarded 0", "3 of those"])
        .await;
}

async fn schedules_are_cancelled_but_not_those_of_a_saga_or_of_another_virtual_host(world: &World) {
    let service = Service::start(world, "7").await;
    service.execute("
        INSERT INTO tower_rabbitmq_schedules VALUES ('7', 'another', now() + interval '1 day', '', 'q', '{}', '', true);
        INSERT INTO tower_rabbitmq_recurring SELECT virtual_host, 'nightly', '30 2 * * * UTC', now() + interval '1 day' FROM tower_rabbitmq_sagas").await;
    let listed = run_json(world, &service.with("schedules")).await;
    assert_eq!(
        listed.as_array().unwrap().iter().map(|it| &it["key"]).collect::<Vec<_>>(),
        ["7", "nightly"]
    );
    expect(world, &service.with("schedules --key night"), 0, &["recurs at 30 2 * * * UTC"]).await;

    let timer =
        sqlx::query_scalar("SELECT key FROM tower_rabbitmq_schedules WHERE key LIKE '%/timer/%'");
    let timer: String = timer.fetch_one(&service.pool).await.unwrap();
    expect(world, &service.with("schedules cancel 7"), 5, &[]).await;
    expect(
        world,
        &service.with(&format!("schedules cancel 7 nightly {timer} --yes")),
        0,
        &["cancelled 1"],
    )
    .await;
    assert_eq!(service.count("tower_rabbitmq_schedules").await, 2);

    service.execute("UPDATE tower_rabbitmq_sagas SET key = NULL").await;
    expect(
        world,
        &service.with("saga 7"),
        0,
        &[r#""checkout" is running"#, r#"timer "deadline""#, "order.placed", "(late)"],
    )
    .await;
    let found = run_json(world, &service.with("saga 7 --name checkout")).await;
    assert_eq!(
        (&found[0]["journal"][0]["state"], &found[0]["journal"][1]["is_late"]),
        (&json!(r#""7""#), &json!(true))
    );
    expect(world, &service.with("saga 8"), 4, &["no saga"]).await;
}

async fn a_wrong_database_is_named_and_its_password_is_not(world: &World) {
    let address = server("TEST_POSTGRES_URL").replace("postgres://postgres@", "");
    for (url, code, words) in [
        (format!("postgres://postgres:hunter2@{address}/postgres"), 1, "`migrate`"),
        (
            format!("postgres://postgres:hunter2@{address}/missing"),
            1,
            r#""missing" does not exist"#,
        ),
        ("postgres://localhost:123/hunter2@db/name".to_owned(), 2, "%2F"),
        ("postgres://u:pa@localhost/hunter2@db/name".to_owned(), 2, "%40"),
        (format!("mysql://root:hunter2@{address}/name"), 2, "postgres://"),
    ] {
        let (actual, output) =
            finish(Process::spawn(command(world, "outbox").env("DATABASE_URL", &url))).await;
        assert!(
            actual == code && output.contains(words) && !output.contains("hunter2"),
            "{url}: {actual} {output}"
        );
    }
    expect(world, "schedules", 2, &["--database"]).await;
}
