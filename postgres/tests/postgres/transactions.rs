//! A message's one transaction.

use std::sync::Arc;

use tokio::sync::Barrier;
use tower::Layer;

use crate::{support::proxy::Link, *};

on_rabbitmq!(
    a_message_whose_process_has_died_runs_again_at_once,
    a_second_call_for_the_connection_takes_its_turn_or_says_why_not,
    handlers_leave_the_pool_room_for_their_other_queries,
    a_handler_that_ignores_a_failed_statement_is_not_acked,
    unrelated_messages_do_not_conflict_at_the_strictest_level,
    a_transaction_that_the_handler_never_used_may_be_lost,
    only_a_transaction_can_record,
    a_handler_cannot_record_a_body_that_is_too_large,
    a_rejection_is_published_and_its_transaction_is_not,
);

fn deduplicated(
    pool: &PgPool,
    inner: impl Stack + Clone,
) -> impl Stack<Response = Outcome, Error = BoxError> + Clone {
    DedupLayer::new(PgStore::new(pool.clone())).layer(inner)
}

async fn a_message_whose_process_has_died_runs_again_at_once(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let (proxy, far) = silence::through_a_proxy(&pool).await;
    let _dying = deliver(&effectful(PgStore::new(far), service.clone()), "a");
    let _running = calls.next().await;
    proxy.set(Link::Down);

    let again =
        tokio::spawn(deliver_until_decided(effectful(PgStore::new(pool.clone()), service), "a"));
    tokio::time::timeout(secs(60), calls.next()).await.expect("it waits for the lease").ack();
    assert_eq!((again.await.unwrap(), count(&pool, "effects").await), (Verdict::Ack, 1));
}

async fn a_second_call_for_the_connection_takes_its_turn_or_says_why_not(world: &World) {
    async fn insert(transaction: &Transaction) -> Result<(), sqlx::Error> {
        let mut db = transaction.connection().await?;
        sqlx::query("INSERT INTO effects VALUES ('')").execute(&mut *db).await.map(drop)
    }
    let pool = database(world).await;
    let joined =
        handler(async |it: Transaction| tokio::try_join!(insert(&it), insert(&it)).map(drop));
    assert_eq!(deliver(&deduplicated(&pool, joined), "joined").await.unwrap(), Verdict::Ack);

    let nested = handler(async |transaction: Transaction| {
        let _held = transaction.connection().await?;
        insert(&transaction).await
    });
    let running = deduplicated(&pool, nested).oneshot(Message::builder().id("nested").build());
    let outcome = tokio::time::timeout(secs(60), running).await.expect("a deadlock").unwrap();
    assert!(outcome.error().unwrap().to_string().contains("drop the guard"), "{outcome:?}");
    assert_eq!(count(&pool, "effects").await, 2);
}

async fn handlers_leave_the_pool_room_for_their_other_queries(world: &World) {
    let pool = database(world).await;
    let through_the_pool = handler(async |transaction: Transaction, State(pool): State<PgPool>| {
        let _held = transaction.connection().await?;
        sqlx::query("INSERT INTO effects SELECT '' FROM pg_sleep(0.05)")
            .execute(&pool)
            .await
            .map(drop)
    });
    let stacks =
        [(); 2].map(|()| deduplicated(&pool, through_the_pool.clone().with_state(pool.clone())));
    let deliveries: Vec<_> = (0..40).map(|n| deliver(&stacks[n % 2], &n.to_string())).collect();
    for delivery in deliveries {
        assert_eq!(delivery.await.unwrap(), Verdict::Ack);
    }
    assert_eq!(count(&pool, "effects").await, 40);
}

async fn a_handler_that_ignores_a_failed_statement_is_not_acked(world: &World) {
    let pool = database(world).await;
    let careless = handler(async |transaction: Transaction, body: String| {
        let mut db = transaction.connection().await?;
        sqlx::query("INSERT INTO effects VALUES ('')").execute(&mut *db).await?;
        if body == "in a savepoint" {
            let mut savepoint = sqlx::Connection::begin(&mut *db).await?;
            let _ = sqlx::query("SELECT 1 / 0").execute(&mut *savepoint).await;
        } else {
            let _ = sqlx::query("SELECT 1 / 0").execute(&mut *db).await;
        }
        Ok::<_, sqlx::Error>(())
    });
    for (body, verdict, effects) in
        [("bare", Verdict::Retry, 0), ("in a savepoint", Verdict::Ack, 1)]
    {
        let message = Message::builder().id("a").body(body).build();
        let outcome = deduplicated(&pool, careless.clone()).oneshot(message).await.unwrap();
        assert_eq!((outcome.verdict(), count(&pool, "effects").await), (verdict, effects));
    }
}

async fn unrelated_messages_do_not_conflict_at_the_strictest_level(world: &World) {
    let pool = faults::with_isolation(&database(world).await, "serializable").await;
    let together = handler(async |transaction: Transaction, State(all): State<Arc<Barrier>>| {
        let mut db = transaction.connection().await?;
        outbox::record(&mut db, Outgoing::to_queue("q", "event")).await?;
        all.wait().await;
        Ok::<_, sqlx::Error>(())
    });
    let stack = deduplicated(&pool, together.with_state(Arc::new(Barrier::new(8))));
    for delivery in Vec::from_iter((0..8).map(|n| deliver(&stack, &n.to_string()))) {
        assert_eq!(delivery.await.unwrap(), Verdict::Ack);
    }
}

async fn a_transaction_that_the_handler_never_used_may_be_lost(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let stack = deduplicated(&pool, service);
    let (delivery, call) = (deliver(&stack, "slow"), calls.next().await);
    let idle =
        "pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'";
    let ending = format!("SELECT pg_terminate_backend(pid) FROM {idle}");
    sqlx::raw_sql(AssertSqlSafe(ending)).execute(&pool).await.unwrap();
    eventually("it has ended", async || count(&pool, idle).await == 0).await;

    call.ack();
    assert_eq!(delivery.await.unwrap(), Verdict::Ack);
    assert_eq!(deliver(&stack, "slow").await.unwrap(), Verdict::Ack);
    calls.assert_none();
}

async fn only_a_transaction_can_record(world: &World) {
    let pool = database(world).await;
    let mut bare = pool.acquire().await.unwrap();
    let refusal = outbox::record(&mut bare, Outgoing::to_queue("q", "body")).await.unwrap_err();
    assert!(refusal.to_string().contains("no transaction"), "{refusal}");
    assert_eq!(rows(&pool, "true").await, 0);
}

async fn a_handler_cannot_record_a_body_that_is_too_large(world: &World) {
    let (pool, broker) = (database(world).await, world.with_queue(&once()).await);
    let huge = handler(async |transaction: Transaction| {
        let message = Outgoing::to_queue("q", vec![0; (16 << 20) + 1]);
        outbox::record(&mut *transaction.connection().await?, message).await
    });
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, deduplicated(&pool, huge));
    assert!(world.take_one("q.dlq").await.envelope().error().unwrap().contains("the limit is"));
    consumer.stop().await;
}

async fn a_rejection_is_published_and_its_transaction_is_not(world: &World) {
    let pool = database(world).await;
    let topology = Topology::new().work_queue("q", &once()).queue("events");
    let broker = world.with(topology).await;
    let refuse = handler(async |transaction: Transaction| {
        let mut db = transaction.connection().await?;
        outbox::record(&mut db, Outgoing::to_queue("events", "booked")).await?;
        let told = Outgoing::to_queue("events", "refused");
        Ok::<_, sqlx::Error>(Outcome::reject("no funds").and_publish(told))
    });
    world.send([Outgoing::to_queue("q", "body")]).await;
    let consumer = consume(&broker, deduplicated(&pool, refuse));
    assert_eq!(text(&world.take_one("events").await), "refused");
    consumer.stop().await;
    assert_eq!((rows(&pool, "true").await, count(&pool, "tower_rabbitmq_dedup").await), (0, 0));
}
