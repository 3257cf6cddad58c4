//! What only a database can do to a saga.

use sqlx::postgres::PgPoolOptions;
use tower_rabbitmq_postgres::WorkerExt;

use super::{any_store::encryption, *};
use crate::support::proxy::Link;

on_rabbitmq!(
    a_thousand_replies_to_one_instance_take_one_connection_in_each_replica,
    a_handlers_writes_join_its_step_and_go_with_a_failure_a_hold_or_a_timeout,
    a_commit_whose_answer_is_lost_counts_once,
    a_frozen_step_costs_the_next_message_no_attempt_and_is_rolled_back,
    a_deadlock_on_the_users_tables_costs_one_step_an_attempt,
    a_database_that_is_away_costs_no_attempt,
    a_timer_whose_message_was_purged_shows_as_overdue,
    pruning_passes_over_a_locked_tombstone_and_an_operators_edit_waits_for_the_step,
    the_tables_hold_no_plaintext_of_a_held_message_a_timer_or_a_publish,
    a_second_transaction_around_a_saga_is_refused,
    instances_of_the_third_format_open,
);

/// Another process's way to the same database.
async fn another(pool: &PgPool) -> PgPool {
    PgPoolOptions::new().connect_with((*pool.connect_options()).clone()).await.unwrap()
}

async fn in_its_transaction(call: &Call, sql: &'static str) -> Result<(), sqlx::Error> {
    let transaction = Transaction::from_message(call, &()).unwrap();
    sqlx::raw_sql(sql).execute(&mut *transaction.connection().await?).await.map(drop)
}

const EFFECT: &str = "INSERT INTO effects VALUES ('')";

async fn a_thousand_replies_to_one_instance_take_one_connection_in_each_replica(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let strict =
        format!("ALTER DATABASE db{} SET default_transaction_isolation = serializable", world.name);
    sqlx::raw_sql(AssertSqlSafe(strict)).execute(&pool).await.unwrap();
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(replica(world, saga(&PgSagas::new(another(&pool).await), &service)).await);
    }
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(0))).await;
    world.send((0..1000).map(|_| reply("a"))).await;
    let waiting =
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    for expected in 0..1000 {
        let call = calls.next().await;
        assert_eq!((call.count(), call.attempt()), (Some(expected), 1));
        assert!(expected % 50 != 0 || count(&pool, waiting).await <= 2);
        call.answer(Step::to(Count(expected + 1)).into_result().unwrap());
    }
    for replica in replicas {
        replica.stop().await;
    }
    assert_eq!(count(&pool, "tower_rabbitmq_sagas WHERE state = '1000'").await, 1);
    assert_eq!(count(&pool, "tower_rabbitmq_saga_journal").await, 1001);
}

async fn a_handlers_writes_join_its_step_and_go_with_a_failure_a_hold_or_a_timeout(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let worker = saga(&PgSagas::new(pool.clone()), &service).worker("q");
    let running = run(world, worker.retry(RetryPolicy::fixed(9, ms(10))).timeout(secs(3))).await;
    world.send([begin("a")]).await;
    let mut next = async || {
        let call = calls.next().await;
        in_its_transaction(&call, EFFECT).await.unwrap();
        call
    };
    next().await.fail("no");
    next().await.aborted().await;
    let ignoring = next().await;
    in_its_transaction(&ignoring, "SELECT 1 / 0").await.unwrap_err();
    ignoring.step(Step::to(Count(7))).await;
    next().await.step(Step::to(Count(1))).await;
    world.send([add("a")]).await;
    next().await.step(Step::<Count>::not_yet()).await;
    running.stop().await;
    assert_eq!(count(&pool, "effects").await, 1);
    assert_eq!(count(&pool, "tower_rabbitmq_sagas WHERE state = '1'").await, 1);
}

async fn a_commit_whose_answer_is_lost_counts_once(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    // It holds the commit up for longer than the worker waits.
    let slow_commit = "
        CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger()";
    execute(&pool, slow_commit).await;
    let mut holder = pool.begin().await.unwrap();
    sqlx::raw_sql("SELECT pg_advisory_xact_lock(7)").execute(&mut *holder).await.unwrap();
    let worker = saga(&PgSagas::new(pool.clone()), &service).worker("q");
    let running = run(world, worker.retry(RetryPolicy::fixed(9, ms(10))).timeout(secs(3))).await;

    let call = call_of(world, &mut calls, begin("a")).await;
    in_its_transaction(&call, EFFECT).await.unwrap();
    call.step(Step::to(Count(1)).publish(out("once"))).await;
    holder.rollback().await.unwrap();
    assert_eq!(text(&world.take_one("out").await), "once");
    eventually("its retry is known for a duplicate", async || {
        metric("acemq_consume_duplicates_total", &["q"]) > 0.0
    })
    .await;
    assert_eq!(call_of(world, &mut calls, add("a")).await.ack().envelope().attempt(), 1);
    running.stop().await;
    assert_eq!((count(&pool, "effects").await, rows(&pool, "true").await), (1, 1));
}

async fn a_frozen_step_costs_the_next_message_no_attempt_and_is_rolled_back(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let store = PgSagas::new(pool.clone()).longest_idle(secs(5));
    let frozen_replica =
        run(world, saga(&store, &service).worker("q").consumer(|it| it.prefetch(1))).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1))).await;
    let frozen = call_of(world, &mut calls, add("a")).await;

    let other = replica(world, saga(&PgSagas::new(another(&pool).await), &service)).await;
    world.send([reply("a")]).await;
    degraded_with(&Health::new(&other.broker), &["stays locked"]).await;
    let next = calls.next().await;
    assert_eq!((next.count(), next.attempt()), (Some(1), 1));
    next.step(Step::to(Count(2))).await;

    frozen.step(Step::to(Count(100))).await;
    let again = calls.next().await;
    assert!(again.is::<Add>() && again.count() == Some(2));
    again.ack();
    frozen_replica.stop().await;
    other.stop().await;
}

async fn a_deadlock_on_the_users_tables_costs_one_step_an_attempt(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let running = replica(world, saga(&PgSagas::new(pool.clone()), &service)).await;
    let (one, two) = ("SELECT pg_advisory_xact_lock(1)", "SELECT pg_advisory_xact_lock(2)");
    let pair = [
        call_of(world, &mut calls, begin("a")).await,
        call_of(world, &mut calls, begin("b")).await,
    ];
    tokio::try_join!(in_its_transaction(&pair[0], one), in_its_transaction(&pair[1], two)).unwrap();
    let finish = async |call: Call, sql| match in_its_transaction(&call, sql).await {
        Ok(()) => call.step(Step::to(Count(1))).await,
        Err(deadlock) => drop(call.fail(deadlock)),
    };
    let [first, second] = pair;
    tokio::join!(finish(first, two), finish(second, one));
    let victim = calls.next().await;
    assert_eq!(victim.attempt(), 2);
    victim.step(Step::to(Count(1))).await;
    running.stop().await;
    assert_eq!(count(&pool, "tower_rabbitmq_sagas WHERE state = '1'").await, 2);
}

async fn a_database_that_is_away_costs_no_attempt(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let (proxy, far) = crate::silence::through_a_proxy(&pool).await;
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, saga(&PgSagas::new(far), &service).stack_without_relay());
    proxy.set(Link::Silent);
    world.send([begin("a")]).await;
    let health = Health::new(&broker);
    within(secs(40), "it is deferred", async || health.report().await.detail().contains("is away"))
        .await;

    proxy.set(Link::Up);
    let call = calls.next().await;
    assert_eq!(call.attempt(), 1);
    call.step(Step::to(Count(1))).await;
    consumer.stop().await;
    assert_eq!(count(&pool, "tower_rabbitmq_sagas WHERE state = '1'").await, 1);
}

async fn a_timer_whose_message_was_purged_shows_as_overdue(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let running = replica(world, saga(&PgSagas::new(pool.clone()), &service)).await;
    call_of(world, &mut calls, begin("a"))
        .await
        .step(Step::to(Count(1)).timer("t", secs(3600)))
        .await;
    let two_hours_later = "
        DELETE FROM tower_rabbitmq_schedules;
        UPDATE tower_rabbitmq_sagas SET next_timer_at = next_timer_at - interval '2 hours'";
    execute(&pool, two_hours_later).await;
    degraded_with(&Health::new(&running.broker), &[r#"a timer of the saga "count""#, "overdue"])
        .await;
    assert!(metric("acemq_outbox_overdue", &[&world.name, "timer"]) > 3500.0);
    running.stop().await;
}

async fn pruning_passes_over_a_locked_tombstone_and_an_operators_edit_waits_for_the_step(
    world: &World,
) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let running = replica(world, saga(&PgSagas::new(pool.clone()), &service)).await;
    for key in ["locked", "old"] {
        call_of(world, &mut calls, begin(key)).await.step(Step::end(Count(1))).await;
    }
    execute(
        &pool,
        "UPDATE tower_rabbitmq_sagas SET expires_at = now() - interval '1 day' WHERE key = 'old'",
    )
    .await;
    execute(
        &pool,
        "UPDATE tower_rabbitmq_sagas SET expires_at = now() + interval '2 s' WHERE key = 'locked'",
    )
    .await;
    let late = call_of(world, &mut calls, reply("locked")).await;
    eventually("both have expired", async || {
        count(&pool, "tower_rabbitmq_sagas WHERE expires_at < now()").await == 2
    })
    .await;

    let pruning = saga(&PgSagas::new(pool.clone()), &service).stack_without_relay();
    let message = Message::builder().id("new").message_type(Begin::TYPE).body(r#""new""#).build();
    let first_use = tokio::spawn(pruning.oneshot(message));
    calls.next().await.fail("it only starts the pruning");
    drop(first_use.await.unwrap());
    eventually("the old one is pruned", async || count(&pool, "tower_rabbitmq_sagas").await == 1)
        .await;
    assert_eq!(count(&pool, "tower_rabbitmq_saga_journal").await, 1);

    let edit = execute(&pool, "UPDATE tower_rabbitmq_sagas SET state = (state::int * 10)::text");
    let finish = async {
        let waiting =
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        eventually("the edit waits", async || count(&pool, waiting).await == 1).await;
        late.step(Step::to(Count(2))).await;
    };
    tokio::join!(edit, finish);
    let next = call_of(world, &mut calls, reply("locked")).await;
    assert_eq!(next.count(), Some(20));
    next.ack();
    running.stop().await;
}

async fn the_tables_hold_no_plaintext_of_a_held_message_a_timer_or_a_publish(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let worker = saga(&PgSagas::new(pool.clone()), &service).worker("q").bodies(encryption());
    let running = run(world, worker.concurrency(1)).await;
    for message in [add("s3cr3t, early"), begin("s3cr3t")] {
        world.send([encryption().encode(message).await.unwrap()]).await;
    }
    calls.next().await.step(Step::to(Count(1)).publish(out("s3cr3t")).timer("t", secs(3600))).await;
    running.stop().await;
    let stored = "(SELECT body, properties FROM tower_rabbitmq_schedules UNION ALL SELECT body, properties FROM tower_rabbitmq_outbox) AS stored";
    assert_eq!(count(&pool, stored).await, 3);
    assert_eq!(
        count(
            &pool,
            &format!("{stored} WHERE position('s3cr3t' IN body) > 0 OR properties LIKE '%s3cr3t%'")
        )
        .await,
        0
    );
    assert_eq!(count(&pool, "tower_rabbitmq_sagas WHERE key LIKE '%s3cr3t%'").await, 0);
}

async fn a_second_transaction_around_a_saga_is_refused(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let running =
        run(world, saga(&PgSagas::new(pool.clone()), &service).worker("q").database(&pool)).await;
    world.send([begin("a")]).await;
    let refusal = running.task.await.unwrap().unwrap_err().to_string();
    assert!(refusal.contains("leave out `database`"), "{refusal}");
    calls.assert_none();
    assert_eq!(world.resting_depth("q").await, 1);
}

async fn instances_of_the_third_format_open(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    execute(&pool, include_str!("../../fixtures/v3-sagas.sql")).await;
    // The ids in the fixture are those of the virtual host `/`, which is that of a memory broker.
    let memory = World::memory();
    let broker = memory.with(Topology::new().queue("q").queue("out")).await;
    let task = tokio::spawn(
        saga(&PgSagas::new(pool.clone()), &service).worker("q").concurrency(1).run(&broker),
    );
    let timer = calls.next().await;
    assert!(timer.is_a_timer() && timer.count() == Some(7));
    timer.step(Step::to(Count(8))).await;
    let held = calls.next().await;
    assert_eq!((held.envelope().id(), held.count()), ("held", Some(8)));
    held.ack();

    memory.send([add("running").id("handled"), begin("ended")]).await;
    let late = call_of(&memory, &mut calls, reply("ended")).await;
    assert_eq!(late.count(), Some(3));
    late.ack();
    Running { broker, task }.stop().await;
}
