//! Databases that someone else set up, and outages at the worst moment.

use sqlx::{
    AssertSqlSafe, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tower::ServiceExt;
use tower_rabbitmq::{memory::Access, *};
use tower_rabbitmq_postgres::{PgStore, migrate, outbox};

use crate::{count, database, deliver, effectful, empty_database, execute, record, support::*};

on_rabbitmq!(
    a_failed_migration_leaves_no_lock,
    a_dropped_migration_leaves_no_lock,
    a_migration_that_waits_for_a_table_lets_running_replicas_pass,
    a_role_that_may_not_create_needs_only_tables_that_are_up_to_date,
    a_racing_claim_is_no_error_at_any_isolation_level,
    a_relay_reads_committed_whatever_the_default_isolation,
    a_publish_that_an_outage_leaves_unconfirmed_costs_no_attempt,
    rows_that_may_not_be_published_hold_up_no_others,
    unconfirmed_publishes_outlast_the_retention,
);

const STRICT_LEVELS: [&str; 2] = ["repeatable read", "serializable"];
const WAITING_FOR_A_LOCK: &str =
    "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";

fn options(pool: &PgPool) -> PgConnectOptions {
    (*pool.connect_options()).clone()
}

pub(crate) async fn with_isolation(pool: &PgPool, level: &str) -> PgPool {
    let options = options(pool).options([("default_transaction_isolation", level)]);
    PgPool::connect_with(options).await.unwrap()
}

pub(crate) async fn wait_until_one_waits_for_a_lock(pool: &PgPool) {
    eventually("it waits for a lock", async || count(pool, WAITING_FOR_A_LOCK).await == 1).await;
}

/// Another replica migrates, while the first one's pool stays open.
async fn assert_another_can_migrate(pool: &PgPool) {
    let impatient = options(pool).options([("lock_timeout", "20s")]);
    migrate(&PgPool::connect_with(impatient).await.unwrap()).await.unwrap();
}

async fn a_failed_migration_leaves_no_lock(world: &World) {
    let (pool, _) = empty_database(world).await;
    execute(&pool, "CREATE TABLE tower_rabbitmq_outbox ()").await;
    assert!(migrate(&pool).await.unwrap_err().to_string().contains("already exists"));
    execute(&pool, "DROP TABLE tower_rabbitmq_outbox").await;
    assert_another_can_migrate(&pool).await;
}

async fn a_dropped_migration_leaves_no_lock(world: &World) {
    let pool = database(world).await;
    let mut obstacle = pool.begin().await.unwrap();
    sqlx::query("LOCK tower_rabbitmq_migrations").execute(&mut *obstacle).await.unwrap();
    tokio::select! {
        result = migrate(&pool) => panic!("it did not wait: {result:?}"),
        () = wait_until_one_waits_for_a_lock(&pool) => {}
    }
    obstacle.rollback().await.unwrap();
    assert_another_can_migrate(&pool).await;
}

async fn a_migration_that_waits_for_a_table_lets_running_replicas_pass(world: &World) {
    let (pool, _) = empty_database(world).await;
    execute(&pool, include_str!("../fixtures/v1.sql")).await;
    let mut slow = pool.begin().await.unwrap();
    sqlx::query("SELECT FROM tower_rabbitmq_outbox").execute(&mut *slow).await.unwrap();
    let others = async {
        wait_until_one_waits_for_a_lock(&pool).await;
        assert_eq!(count(&pool, "tower_rabbitmq_outbox").await, 1);
        slow.commit().await.unwrap();
    };
    tokio::join!(migrate(&pool), others).0.unwrap();
}

async fn a_role_that_may_not_create_needs_only_tables_that_are_up_to_date(world: &World) {
    let owner = database(world).await;
    let role = format!("role{}", world.name);
    let grants = format!(
        "REVOKE CREATE ON SCHEMA public FROM PUBLIC;
        CREATE ROLE {role} LOGIN;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    );
    sqlx::raw_sql(AssertSqlSafe(grants)).execute(&owner).await.unwrap();
    let narrow = PgPoolOptions::new().max_connections(1);
    let narrow = narrow.connect_with(options(&owner).username(&role)).await.unwrap();
    migrate(&narrow).await.unwrap();

    execute(&owner, "DELETE FROM tower_rabbitmq_migrations WHERE version = 3").await;
    let refusal = migrate(&narrow).await.unwrap_err();
    assert!(refusal.to_string().contains("permission denied"), "{refusal}");
}

async fn a_racing_claim_is_no_error_at_any_isolation_level(world: &World) {
    let pool = database(world).await;
    for level in STRICT_LEVELS {
        let stack = effectful(PgStore::new(with_isolation(&pool, level).await), scripted().0);
        let mut rival = pool.begin().await.unwrap();
        let claim = "INSERT INTO tower_rabbitmq_dedup
            VALUES ('test', sha256($1), gen_random_uuid(), now() + '1 hour')";
        sqlx::query(claim).bind(level.as_bytes()).execute(&mut *rival).await.unwrap();

        let racing = tokio::spawn(stack.oneshot(Message::builder().id(level).build()));
        wait_until_one_waits_for_a_lock(&pool).await;
        rival.commit().await.unwrap();
        let outcome = racing.await.unwrap().unwrap();
        assert_eq!(outcome.verdict(), Verdict::Defer);
        assert!(outcome.error().is_none(), "{outcome:?}");
    }
}

async fn a_relay_reads_committed_whatever_the_default_isolation(world: &World) {
    let pool = database(world).await;
    // At a stricter level, a row that another relay has just marked fails the whole batch.
    execute(
        &pool,
        "ALTER TABLE tower_rabbitmq_outbox ADD level text;
        CREATE FUNCTION note_level() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN NEW.level = current_setting('transaction_isolation'); RETURN NEW; END $$;
        CREATE TRIGGER note_level BEFORE UPDATE ON tower_rabbitmq_outbox
        FOR EACH ROW EXECUTE FUNCTION note_level()",
    )
    .await;
    for level in STRICT_LEVELS {
        let broker = world.with(Topology::new().queue("q")).await;
        record(&pool, [Outgoing::to_queue("q", "body")]).await;
        let relay = outbox::Relay::new(with_isolation(&pool, level).await, &broker);
        let relay = tokio::spawn(relay.run());
        world.take_one("q").await;
        broker.close().await.unwrap();
        relay.await.unwrap().unwrap();
    }
    assert_eq!(count(&pool, "tower_rabbitmq_outbox WHERE level = 'read committed'").await, 2);
}

/// A memory broker with the queue `q`, and a connection to it that soon gives up on a confirm.
async fn impatient_broker() -> (MemoryBroker, Broker) {
    let memory = MemoryBroker::new();
    let builder = Broker::builder(memory.url()).confirm_timeout(ms(50));
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();
    (memory, broker)
}

async fn a_publish_that_an_outage_leaves_unconfirmed_costs_no_attempt(world: &World) {
    let pool = database(world).await;
    let (memory, broker) = impatient_broker().await;
    memory.stall_queue("q", true);
    record(&pool, [Outgoing::to_queue("q", "body")]).await;
    execute(&pool, "UPDATE tower_rabbitmq_outbox SET attempts = 9").await;

    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    let rows =
        async |condition| count(&pool, &format!("tower_rabbitmq_outbox WHERE {condition}")).await;
    eventually("it goes unconfirmed", async || rows("last_error <> ''").await == 1).await;
    assert_eq!(rows("attempts = 9").await, 1);
    memory.cut_connections();
    memory.stall_queue("q", false);
    eventually("it is published", async || rows("published_at IS NOT NULL").await == 1).await;
}

async fn rows_that_may_not_be_published_hold_up_no_others(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().queue("q").exchange(Exchange::topic("closed"))).await;
    world.refuse_access(Access::Write, "closed").await;
    for _ in 0..150 {
        record(&pool, [Outgoing::to_exchange("closed", "key", "body")]).await;
    }
    record(&pool, [Outgoing::to_queue("q", "body")]).await;

    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    world.take_one("q").await;
    assert_eq!(count(&pool, "tower_rabbitmq_outbox WHERE attempts > 0").await, 0);
    assert!(count(&pool, "tower_rabbitmq_outbox WHERE last_error LIKE '%REFUSED%'").await >= 100);
}

async fn unconfirmed_publishes_outlast_the_retention(world: &World) {
    let pool = database(world).await;
    let (service, mut calls) = scripted();
    let stack = effectful(PgStore::new(pool.clone()), service);
    let expire = async || {
        execute(&pool, include_str!("../fixtures/v2-unpublished.sql")).await;
        execute(&pool, "UPDATE tower_rabbitmq_dedup SET expires_at = now() - interval '2 days'")
            .await;
    };

    execute(&pool, "INSERT INTO tower_rabbitmq_dedup VALUES ('q', 'old', NULL, now())").await;
    expire().await;
    deliver(&stack, "starts the pruning");
    calls.next().await;
    let rows =
        async |condition| count(&pool, &format!("tower_rabbitmq_dedup WHERE {condition}")).await;
    eventually("keys are pruned", async || rows("key_hash = 'old'").await == 0).await;
    let survivors = rows("unpublished IS NOT NULL").await;

    execute(&pool, "DELETE FROM tower_rabbitmq_dedup").await;
    expire().await;
    let publishes = tokio::select! {
        outcome = stack.oneshot(Message::builder().id("handled").build()) => outcome.unwrap().publishes().len(),
        _ran_again = calls.next() => 0,
    };
    assert_eq!((survivors, publishes), (1, 1));
}
