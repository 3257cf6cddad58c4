//! The checkpoint store and the `ledger` example, on real servers.

#[path = "../../tests/support/mod.rs"]
mod support;

use serde_json::json;
use sqlx::{AssertSqlSafe, PgPool};
use support::{
    process::*,
    proxy::{Link, Proxy},
    *,
};
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{stream::*, *};
use tower_rabbitmq_postgres::{PgCheckpoints, PgStore, Transaction, migrate};

on_rabbitmq!(
    a_reader_resumes_from_its_checkpoint_or_from_where_an_operator_puts_it,
    an_effect_is_committed_with_its_checkpoint_at_any_isolation_level,
    a_failed_run_under_an_ordering_layer_is_rolled_back,
    a_commit_that_the_database_refuses_follows_the_retry_policy,
    a_refused_commit_is_no_duplicate_to_a_layer_further_out,
    nothing_is_published_for_a_commit_that_fails,
    what_an_ack_publishes_is_kept_with_its_effects_through_a_crash,
    the_inbox_and_the_checkpoint_share_one_transaction,
    a_replica_that_was_fenced_commits_nothing,
    an_outage_of_the_database_sets_nothing_aside,
    every_offset_is_written_once_through_sigkill_and_a_frozen_replica,
);

async fn database(world: &World) -> (PgPool, String) {
    let server = server("TEST_POSTGRES_URL");
    let admin = PgPool::connect(&format!("{server}/postgres")).await.unwrap();
    execute(&admin, &format!("CREATE DATABASE db{}", world.name)).await;
    let url = format!("{server}/db{}", world.name);
    let pool = PgPool::connect(&url).await.unwrap();
    migrate(&pool).await.unwrap();
    execute(&pool, "CREATE TABLE effects (at_offset bigint)").await;
    (pool, url)
}

async fn execute(pool: &PgPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql.to_owned())).execute(pool).await.unwrap();
}

async fn numbers(pool: &PgPool, query: &'static str) -> Vec<i64> {
    sqlx::query_scalar(query).fetch_all(pool).await.unwrap()
}

async fn effects(pool: &PgPool) -> Vec<i64> {
    numbers(pool, "SELECT at_offset FROM effects ORDER BY 1").await
}

async fn fill_stream(world: &World, count: usize) {
    world.with(Topology::new().queue(Queue::stream("s"))).await;
    world.send_numbers("s", count).await;
}

async fn expect(calls: &mut Calls, offset: u64) -> Call {
    let call = calls.next().await;
    assert_eq!(Offset::from_message(&call, &()).unwrap(), Offset(offset));
    call
}

async fn read(world: &World, pool: &PgPool, stack: impl Stack) -> Running {
    let broker = world.connect(Shutdown::new()).await;
    let reader = Reader::new(&broker, "s", Start::First)
        .checkpoint("'); DROP TABLE effects; --", PgCheckpoints::new(pool.clone()))
        .lease(secs(2))
        .on_failure(OnFailure::SetAside);
    Running { broker, task: tokio::spawn(reader.run(stack)) }
}

/// A stack that writes an effect in the transaction, and then does as the test says.
fn effectful(attempts: u32) -> (impl Stack + Clone, Calls) {
    let (service, calls) = scripted();
    let write = from_fn(async |message: Message, next: Next| {
        let (transaction, Offset(offset)) = <(Transaction, Offset)>::from_message(&message, &())?;
        let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(offset as i64);
        insert.execute(&mut *transaction.connection().await?).await?;
        Ok::<_, BoxError>(next.run(message).await)
    });
    let inner = ServiceBuilder::new().layer(TransactionLayer::new()).layer(write).service(service);
    (full_stack(RetryPolicy::fixed(attempts, ms(10)), 1, inner), calls)
}

async fn a_reader_resumes_from_its_checkpoint_or_from_where_an_operator_puts_it(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 3).await;
    let (service, mut calls) = scripted();
    for offset in 0..2 {
        let running = read(world, &pool, service.clone()).await;
        let call = expect(&mut calls, offset).await;
        running.broker.shutdown().trigger();
        call.ack();
        assert!(!running.stop().await.in_doubt());
    }
    assert_eq!(numbers(&pool, "SELECT count(*) FROM tower_rabbitmq_leases").await, [0]);

    let running = read(world, &pool, service).await;
    expect(&mut calls, 2).await.ack();
    let rewind =
        "UPDATE tower_rabbitmq_checkpoints SET next_offset = 1, fingerprint = NULL, holder = NULL";
    for (change, first) in [(rewind, 1), ("DELETE FROM tower_rabbitmq_checkpoints", 0)] {
        execute(&pool, change).await;
        for offset in first..3 {
            expect(&mut calls, offset).await.ack();
        }
    }
    running.stop().await;
}

async fn an_effect_is_committed_with_its_checkpoint_at_any_isolation_level(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 3).await;
    for level in ["read committed", "repeatable read", "serializable"] {
        execute(&pool, "TRUNCATE effects, tower_rabbitmq_checkpoints").await;
        let options = (*pool.connect_options()).clone();
        let options = options.options([("default_transaction_isolation", level)]);
        let (stack, mut calls) = effectful(2);
        let running = read(world, &PgPool::connect_with(options).await.unwrap(), stack).await;

        expect(&mut calls, 0).await.fail("no");
        expect(&mut calls, 0).await.ack();
        let rejected = expect(&mut calls, 1).await;
        let saved = numbers(&pool, "SELECT next_offset FROM tower_rabbitmq_checkpoints").await;
        assert_eq!((effects(&pool).await, saved), (vec![0], vec![1]));
        rejected.answer(Outcome::reject("no"));

        let slow = expect(&mut calls, 2).await;
        let version = "SELECT xmin::text::bigint FROM tower_rabbitmq_leases";
        let before = numbers(&pool, version).await;
        eventually("the lease is renewed", async || numbers(&pool, version).await != before).await;
        slow.ack();
        running.stop().await;
        assert_eq!(effects(&pool).await, [0, 2], "{level}");
    }
}

async fn a_failed_run_under_an_ordering_layer_is_rolled_back(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 1).await;
    let (stack, mut calls) = effectful(2);
    let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(stack);
    let running = read(world, &pool, stack).await;
    expect(&mut calls, 0).await.fail("no");
    expect(&mut calls, 0).await.ack();
    running.stop().await;
    assert_eq!(effects(&pool).await, [0]);
}

async fn a_commit_that_the_database_refuses_follows_the_retry_policy(world: &World) {
    let (pool, _) = database(world).await;
    let obstacle = "ALTER TABLE effects ADD UNIQUE (at_offset) DEFERRABLE INITIALLY DEFERRED;
        INSERT INTO effects VALUES (0)";
    execute(&pool, obstacle).await;
    fill_stream(world, 2).await;
    let (stack, mut calls) = effectful(2);
    let running = read(world, &pool, stack).await;
    for offset in [0, 0, 1] {
        expect(&mut calls, offset).await.ack();
    }
    running.stop().await;
    assert_eq!(effects(&pool).await, [0, 1]);
    let dead = world.take_one("s.dlq").await;
    assert!(dead.envelope().error().unwrap().contains("duplicate key"));
}

async fn a_refused_commit_is_no_duplicate_to_a_layer_further_out(world: &World) {
    let (pool, _) = database(world).await;
    let obstacle = "ALTER TABLE effects ADD UNIQUE (at_offset) DEFERRABLE INITIALLY DEFERRED;
        INSERT INTO effects VALUES (0)";
    execute(&pool, obstacle).await;
    fill_stream(world, 1).await;
    let (stack, mut calls) = effectful(2);
    let dedup = DedupLayer::new(PgStore::new(pool.clone())).defer_for(ms(10));
    let running = read(world, &pool, ServiceBuilder::new().layer(dedup).service(stack)).await;

    expect(&mut calls, 0).await.ack();
    let again = expect(&mut calls, 0).await;
    execute(&pool, "DELETE FROM effects WHERE at_offset = 0").await;
    again.ack();
    running.stop().await;
    assert_eq!(effects(&pool).await, [0]);
}

fn announcing(body: &str) -> Outcome {
    Outcome::ack().and_publish(Outgoing::to_queue("events", body))
}

async fn nothing_is_published_for_a_commit_that_fails(world: &World) {
    let (pool, _) = database(world).await;
    let obstacle = "ALTER TABLE effects ADD UNIQUE (at_offset) DEFERRABLE INITIALLY DEFERRED;
        INSERT INTO effects VALUES (0)";
    execute(&pool, obstacle).await;
    world.with(Topology::new().queue("events").queue(Queue::stream("s"))).await;
    let event = |id: &str| Outgoing::to_queue("s", id).id(id);
    world.send(["refused", "booked", "booked", "last"].map(event)).await;
    let (stack, mut calls) = effectful(1);
    let running = read(world, &pool, stack).await;
    for (offset, body) in (0..).zip(["refused", "booked", "duplicate", "last"]) {
        expect(&mut calls, offset).await.answer(announcing(body));
    }
    running.stop().await;
    assert_eq!(effects(&pool).await, [0, 1, 3]);
    assert_eq!(Vec::from_iter(world.take("events", 2).await.iter().map(text)), ["booked", "last"]);
}

async fn what_an_ack_publishes_is_kept_with_its_effects_through_a_crash(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 2).await;
    for has_an_inbox in [false, true] {
        execute(&pool, "TRUNCATE effects, tower_rabbitmq_checkpoints, tower_rabbitmq_dedup").await;
        let (stack, mut calls) = effectful(1);
        let inbox = has_an_inbox.then(|| DedupLayer::new(PgStore::new(pool.clone())));
        let stack = stack.map_response(Into::<Outcome>::into).map_err(Into::<BoxError>::into);
        let stack = ServiceBuilder::new().option_layer(inbox).service(stack);

        // There is no such queue yet, so the publish is never confirmed.
        let crashing = read(world, &pool, stack.clone()).await;
        expect(&mut calls, 0).await.answer(announcing("booked"));
        eventually("it is committed", async || effects(&pool).await == [0]).await;
        crashing.task.abort();
        let older =
            sqlx::query("UPDATE tower_rabbitmq_checkpoints SET holder = 'an earlier release'");
        assert!(older.execute(&pool).await.is_err());

        world.with(Topology::new().queue("events")).await;
        let running = read(world, &pool, stack).await;
        expect(&mut calls, 1).await.ack();
        running.stop().await;
        assert_eq!(text(&world.take("events", 1).await[0]), "booked");
        assert_eq!(effects(&pool).await, [0, 1]);
        let kept = "SELECT count(unpublished) FROM tower_rabbitmq_checkpoints";
        assert_eq!(numbers(&pool, kept).await, [0]);
        world.delete_queue("events").await;
    }
}

async fn the_inbox_and_the_checkpoint_share_one_transaction(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 1).await;
    let (stack, mut calls) = effectful(1);
    let dedup = DedupLayer::new(PgStore::new(pool.clone()));
    let running = read(world, &pool, ServiceBuilder::new().layer(dedup).service(stack)).await;
    expect(&mut calls, 0).await.ack();
    running.stop().await;
    let writers = "SELECT xmin::text::bigint FROM effects UNION ALL SELECT xmin::text::bigint FROM tower_rabbitmq_dedup";
    let writers = numbers(&pool, writers).await;
    assert_eq!(writers, [writers[0]; 3]);
}

async fn a_replica_that_was_fenced_commits_nothing(world: &World) {
    let (pool, _) = database(world).await;
    fill_stream(world, 2).await;
    let broker = world.connect(Shutdown::new()).await;
    // It does not renew in the time of this test, and so learns of the other only by its commit.
    let reader = |broker| {
        let store = PgCheckpoints::new(pool.clone());
        Reader::new(broker, "s", Start::First).checkpoint("r", store).lease(secs(3600))
    };
    let (stack, mut calls) = effectful(1);
    let fenced = Running { broker: broker.clone(), task: tokio::spawn(reader(&broker).run(stack)) };
    expect(&mut calls, 0).await.ack();
    let slow = expect(&mut calls, 1).await;
    execute(&pool, "UPDATE tower_rabbitmq_leases SET expires_at = now()").await;

    let other = world.connect(Shutdown::new()).await;
    let (stack, mut other_calls) = effectful(1);
    let other = Running { broker: other.clone(), task: tokio::spawn(reader(&other).run(stack)) };
    let taken_over = expect(&mut other_calls, 1).await;
    slow.ack().settlement().await;
    assert_eq!(effects(&pool).await, [0]);
    taken_over.ack();
    other.stop().await;

    world.send([Outgoing::to_queue("s", "later")]).await;
    expect(&mut calls, 2).await.ack();
    fenced.stop().await;
    assert_eq!(effects(&pool).await, [0, 1, 2]);
}

async fn an_outage_of_the_database_sets_nothing_aside(world: &World) {
    let (pool, url) = database(world).await;
    fill_stream(world, 2).await;
    let address = url.split(['@', '/']).nth(3).unwrap();
    let proxy = Proxy::to(address).await;
    let remote = PgPool::connect(&url.replace(address, &proxy.address)).await.unwrap();
    let (stack, mut calls) = effectful(1);
    let running = read(world, &remote, stack).await;

    let cut_off = expect(&mut calls, 0).await;
    proxy.set(Link::Down);
    degraded_with(&Health::new(&running.broker), &["the checkpoint store is away"]).await;
    cut_off.ack().settlement().await;
    proxy.set(Link::Up);
    for offset in 0..2 {
        expect(&mut calls, offset).await.ack();
    }
    running.stop().await;
    assert_eq!((effects(&pool).await, world.depth("s.dlq").await), (vec![0, 1], 0));
}

async fn every_offset_is_written_once_through_sigkill_and_a_frozen_replica(world: &World) {
    let payments = size(3000, 30_000) as i64;
    let (pool, url) = database(world).await;
    execute(&pool, "CREATE TABLE ledger (at_offset bigint, account text, cents bigint)").await;
    let stream = Queue::stream("payments").max_age(secs(7 * 24 * 3600));
    world.with(Topology::new().queue(stream)).await;
    let payment = |cents| order("payments", json!({"account": "tea", "cents": cents}));
    world.send((0..payments).map(payment)).await;

    let launch =
        || Process::spawn(example("ledger").env("ACEMQ_URL", &world.url).env("DATABASE_URL", &url));
    let rows = async || numbers(&pool, "SELECT count(*) FROM ledger").await[0];
    // `eventually` pauses for longer and longer, and the reader could finish within such a pause.
    let write_more = async || {
        let goal = rows().await + payments / 30;
        while rows().await < goal {
            tokio::time::sleep(ms(10)).await;
        }
    };
    let mut active = launch();
    for _ in 0..5 {
        write_more().await;
        active.kill().await;
        active = launch();
    }

    write_more().await;
    active.signal(Signal::SIGSTOP);
    let mut other = launch();
    write_more().await;
    active.signal(Signal::SIGCONT);
    active.err.nth(1, "starting over").await.unwrap();
    other.terminate().await;

    eventually("all is written", async || rows().await >= payments).await;
    active.terminate().await;
    let written = numbers(&pool, "SELECT at_offset FROM ledger WHERE cents = at_offset ORDER BY 1");
    assert_eq!(written.await, Vec::from_iter(0..payments));
    assert_eq!((rows().await, world.depth("payments.dlq").await), (payments, 0));
}
