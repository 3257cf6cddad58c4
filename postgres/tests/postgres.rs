//! The store, the outbox, the schedules and the examples, on real servers.

#[path = "../../tests/support/mod.rs"]
mod support;

#[path = "postgres/bodies.rs"]
mod bodies;
#[path = "postgres/faults.rs"]
mod faults;
#[path = "postgres/order.rs"]
mod order;
#[path = "postgres/relay.rs"]
mod relay;
#[path = "postgres/sagas/mod.rs"]
mod sagas;
#[path = "postgres/schedules.rs"]
mod schedules;
#[path = "postgres/servers.rs"]
mod servers;
#[path = "postgres/silence.rs"]
mod silence;
#[path = "postgres/tenants.rs"]
mod tenants;
#[path = "postgres/transactions.rs"]
mod transactions;
#[path = "postgres/workers.rs"]
mod workers;

use std::collections::BTreeSet;

use serde_json::json;
use sqlx::{AssertSqlSafe, PgPool};
use support::{process::*, *};
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::*;
use tower_rabbitmq_postgres::{PgStore, Transaction, migrate, outbox};

on_rabbitmq!(
    an_effect_is_committed_on_an_ack_and_on_nothing_else,
    a_claim_that_lapses_passes_on_and_its_transaction_is_rolled_back,
    what_an_ack_publishes_is_kept_with_its_effects_through_a_crash,
    a_claim_whose_call_is_dropped_is_released_by_every_store,
    kept_publishes_of_the_second_format_open,
    old_keys_and_rows_are_pruned,
    relays_share_the_outbox_and_a_bad_row_blocks_none,
    an_outage_of_the_broker_costs_a_row_no_attempt,
    an_event_with_no_subscriber_leaves_the_outbox,
    a_delayed_message_goes_through_the_outbox,
    tables_of_the_first_release_open,
    ten_thousand_orders_with_duplicates_and_sigkill_give_ten_thousand_rows,
    clicks_are_inserted_in_batches_and_a_bad_one_fails_alone,
);

async fn empty_database(world: &World) -> (PgPool, String) {
    let server = server("TEST_POSTGRES_URL");
    let admin = PgPool::connect(&format!("{server}/postgres")).await.unwrap();
    sqlx::query(AssertSqlSafe(format!("CREATE DATABASE db{}", world.name)))
        .execute(&admin)
        .await
        .unwrap();
    let url = format!("{server}/db{}", world.name);
    (PgPool::connect(&url).await.unwrap(), url)
}

async fn database(world: &World) -> PgPool {
    let (pool, _) = empty_database(world).await;
    tokio::try_join!(migrate(&pool), migrate(&pool)).unwrap();
    execute(&pool, "CREATE TABLE effects (id bytea)").await;
    pool
}

async fn execute(pool: &PgPool, sql: &'static str) {
    sqlx::raw_sql(sql).execute(pool).await.unwrap();
}

async fn count(pool: &PgPool, from: &str) -> i64 {
    sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {from}")))
        .fetch_one(pool)
        .await
        .unwrap_or(-1)
}

/// Records `messages` in one transaction.
async fn record(pool: &PgPool, messages: impl IntoIterator<Item = Outgoing>) {
    let mut transaction = pool.begin().await.unwrap();
    for message in messages {
        outbox::record(&mut transaction, message).await.unwrap();
    }
    transaction.commit().await.unwrap();
}

async fn rows(pool: &PgPool, condition: &str) -> i64 {
    count(pool, &format!("tower_rabbitmq_outbox WHERE {condition}")).await
}

fn start_a_relay(
    pool: &PgPool,
    broker: &Broker,
) -> tokio::task::JoinHandle<Result<(), sqlx::Error>> {
    tokio::spawn(outbox::Relay::new(pool.clone(), broker).run())
}

/// A stack that writes an effect, and then does as the test says.
fn effectful(
    store: PgStore,
    inner: Scripted,
) -> impl Stack<Response = Outcome, Error = BoxError> + Clone {
    effectful_behind(DedupLayer::new(store), inner)
}

fn effectful_behind(
    dedup: DedupLayer<PgStore>,
    inner: Scripted,
) -> impl Stack<Response = Outcome, Error = BoxError> + Clone {
    let write = from_fn(async |message: Message, next: Next| {
        let transaction = Transaction::from_message(&message, &())?;
        let insert =
            sqlx::query("INSERT INTO effects VALUES ($1)").bind(message.envelope().id().as_bytes());
        insert.execute(&mut *transaction.connection().await?).await?;
        Ok::<_, BoxError>(next.run(message).await)
    });
    ServiceBuilder::new().layer(dedup).layer(write).service(inner)
}

fn deliver(
    stack: &(impl Stack<Response = Outcome, Error = BoxError> + Clone),
    id: &str,
) -> tokio::task::JoinHandle<Verdict> {
    let response = stack.clone().oneshot(Message::builder().id(id).build());
    tokio::spawn(async { response.await.unwrap().verdict() })
}

async fn deliver_until_decided(
    stack: impl Stack<Response = Outcome, Error = BoxError> + Clone,
    id: &str,
) -> Verdict {
    loop {
        let delivery = deliver(&stack, id);
        match delivery.await.unwrap() {
            Verdict::Defer => {}
            verdict => return verdict,
        }
    }
}

async fn an_effect_is_committed_on_an_ack_and_on_nothing_else(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let (stack, id) = (
        effectful(PgStore::new(pool.clone()), service),
        format!("'); DROP TABLE effects; --\0{}", "long".repeat(5000)),
    );

    for (answer, effects) in
        [(Outcome::retry("no"), 0), (Outcome::reject("no"), 0), (Outcome::ack(), 1)]
    {
        let (delivery, verdict) = (deliver(&stack, &id), answer.verdict());
        let call = calls.next().await;
        assert_eq!(deliver(&stack, &id).await.unwrap(), Verdict::Defer, "claimed elsewhere");
        call.answer(answer);
        assert_eq!((delivery.await.unwrap(), count(&pool, "effects").await), (verdict, effects));
    }
    assert_eq!(
        (deliver(&stack, &id).await.unwrap(), count(&pool, "effects").await),
        (Verdict::Ack, 1)
    );

    pool.close().await;
    assert_eq!(deliver(&stack, "another").await.unwrap(), Verdict::Defer, "the store is away");
    calls.assert_none();
}

async fn a_claim_that_lapses_passes_on_and_its_transaction_is_rolled_back(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let dedup = DedupLayer::new(PgStore::new(pool.clone())).lease(ms(200));
    let stack = effectful_behind(dedup, service);
    let (slow, slow_call) = (deliver(&stack, "a"), calls.next().await);

    let (next, next_call) = (tokio::spawn(deliver_until_decided(stack, "a")), calls.next().await);
    slow_call.ack();
    assert_eq!(slow.await.unwrap(), Verdict::Retry);
    next_call.ack();
    assert_eq!((next.await.unwrap(), count(&pool, "effects").await), (Verdict::Ack, 1));
}

async fn what_an_ack_publishes_is_kept_with_its_effects_through_a_crash(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    let stack = effectful(PgStore::new(pool.clone()), service);
    let kept = async || count(&pool, "tower_rabbitmq_dedup WHERE unpublished IS NOT NULL").await;
    world.send([Outgoing::to_queue("q", "body").id("a")]).await;

    // There is no archive yet, so the copy is never confirmed.
    let crashing = consume(&broker, stack.clone());
    let outcome = Outcome::ack()
        .and_publish(Outgoing::to_queue("next", vec![0, 0xff]).header("nul", "a\0b"))
        .with_destination(Destination::Queue("archive".into()))
        .with_header("archived", true);
    calls.next().await.answer(outcome);
    world.wait_for_depth("next", 1).await;
    assert_eq!((count(&pool, "effects").await, kept().await), (1, 1));
    crashing.task.abort();
    world.wait_for_depth("q", 1).await;

    broker.declare(Topology::new().queue("archive")).await.unwrap();
    let consumer = consume(&broker, stack.clone());
    assert_eq!(world.take_one("archive").await.header("archived"), Some(&true.into()));
    let hops = world.take("next", 2).await;
    assert_eq!((hops[0].properties(), hops[0].body()), (hops[1].properties(), hops[1].body()));

    eventually("it is forgotten", async || kept().await == 0).await;
    world.send([Outgoing::to_queue("q", "body").id("a")]).await;
    world.wait_for_depth("q", 0).await;
    consumer.stop().await;
    calls.assert_none();
    assert_eq!((count(&pool, "effects").await, world.depth("archive").await), (1, 0));
}

async fn kept_publishes_of_the_second_format_open(world: &World) {
    let (pool, (service, _)) = (database(world).await, scripted());
    execute(&pool, include_str!("fixtures/v2-unpublished.sql")).await;
    let stack = effectful(PgStore::new(pool), service);

    let outcome = stack.oneshot(Message::builder().id("handled").build()).await.unwrap();
    let archive = Destination::Exchange { name: "archive".into(), routing_key: None };
    assert_eq!((outcome.destination(), outcome.delay()), (Some(&archive), Some(ms(1500))));
    assert!(outcome.header_edits().eq([("archived", Some(&true.into())), ("secret", None)]));
    let [hop] = outcome.publishes() else { panic!("{outcome:?}") };
    assert_eq!(
        (hop.routing_key(), &hop.body()[..], hop.is_mandatory()),
        ("next", &[0, 0xff][..], false)
    );
    assert_eq!(hop.properties().message_id.as_deref(), Some("hop-7"));
}

async fn old_keys_and_rows_are_pruned(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    execute(&pool, "INSERT INTO tower_rabbitmq_dedup VALUES ('q', 'old', NULL, now()), ('q', 'new', NULL, now() + '1 hour');
        INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, published_at)
        VALUES ('', 'old', '{}', '', now() - interval '25 hours'), ('', 'new', '{}', '', now())").await;

    deliver(&effectful(PgStore::new(pool.clone()), service), "a");
    calls.next().await.ack();
    tokio::spawn(outbox::Relay::new(pool.clone(), world.observer().await).run());
    eventually("keys are pruned", async || count(&pool, "tower_rabbitmq_dedup").await == 2).await;
    eventually("rows are pruned", async || count(&pool, "tower_rabbitmq_outbox").await == 1).await;
    assert_eq!(count(&pool, "tower_rabbitmq_dedup, tower_rabbitmq_outbox WHERE tower_rabbitmq_dedup.key_hash = 'new' AND routing_key = 'new'").await, 1);
}

async fn relays_share_the_outbox_and_a_bad_row_blocks_none(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let mut rolled_back = pool.begin().await.unwrap();
    outbox::record(&mut rolled_back, Outgoing::to_queue("q", "never")).await.unwrap();
    let invalid = Outgoing::to_queue("q", "bad").header("x-acemq-id", 1);
    assert!(outbox::record(&mut rolled_back, invalid).await.is_err());
    drop(rolled_back);
    execute(&pool, "INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body) VALUES ('', 'q', 'garbled', '')").await;
    let numbered = |number| {
        let queue = if number < 150 { "it's missing" } else { "q" };
        Outgoing::to_queue(queue, Json(number)).id(number).header("nul", "a\0b")
    };
    record(&pool, (0..650).map(numbered)).await;

    let relays = (0..3).fold(Supervisor::new(&broker), |all, _| {
        all.task("relay", outbox::Relay::new(pool.clone(), &broker).run())
    });
    let relays = tokio::spawn(relays.run());
    eventually("the good rows are marked", async || {
        count(&pool, "tower_rabbitmq_outbox WHERE published_at IS NOT NULL").await == 500
    })
    .await;
    broker.shutdown().trigger();
    relays.await.unwrap().unwrap();

    let published = world.take("q", 500).await;
    assert!(
        published
            .iter()
            .all(|it| it.envelope().id() == text(it) && it.header("nul") == Some(&"a\0b".into()))
    );
    assert_eq!(published.iter().map(text).collect::<BTreeSet<_>>().len(), 500);
    assert_eq!(
        count(
            &pool,
            "tower_rabbitmq_outbox WHERE published_at IS NULL AND attempts > 0 AND last_error <> ''"
        )
        .await,
        151
    );
    assert!(metric("acemq_outbox_total", &["it's missing", "failed"]) >= 150.0);
    metric_names::Page(&prometheus().render())
        .assert_matches_the_manual(|name| name.starts_with("acemq_outbox"));
}

async fn an_outage_of_the_broker_costs_a_row_no_attempt(world: &World) {
    let (pool, memory, queue) = (database(world).await, MemoryBroker::new(), world.unique("q"));
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue(&queue)).await.unwrap();
    memory.stall_queue(&queue, true);
    record(&pool, [Outgoing::to_queue(&queue, "body")]).await;

    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).interval(ms(5)).run());
    eventually("it is sent", async || rows(&pool, "due_at > '-infinity'").await == 1).await;
    memory.set_reachable(false);
    memory.cut_connections();
    eventually("it fails", async || rows(&pool, "last_error <> ''").await == 1).await;
    assert_eq!(rows(&pool, "attempts = 0 AND due_at = '-infinity'").await, 1);
    memory.stall_queue(&queue, false);
    memory.set_reachable(true);
    eventually("it is marked", async || rows(&pool, "published_at IS NULL").await == 0).await;
    assert!(!memory.messages(&queue).is_empty());
}

async fn an_event_with_no_subscriber_leaves_the_outbox(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().exchange(Exchange::topic("events"))).await;
    let event = |key| Outgoing::to_exchange("events", key, "body");
    record(&pool, [event("optional").mandatory(false)]).await;
    record(&pool, [event("needed")]).await;
    let as_the_first_release_records = "
        INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body)
        VALUES ('events', 'older', '{}', '')";
    execute(&pool, as_the_first_release_records).await;

    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    let untried = "tower_rabbitmq_outbox WHERE published_at IS NULL AND attempts = 0";
    eventually("each row is tried", async || count(&pool, untried).await == 0).await;
    let published = "SELECT routing_key FROM tower_rabbitmq_outbox WHERE published_at IS NOT NULL";
    let published: Vec<String> = sqlx::query_scalar(published).fetch_all(&pool).await.unwrap();
    assert_eq!(published, ["optional"]);
}

async fn a_delayed_message_goes_through_the_outbox(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().queue("q")).await;
    let message = Outgoing::to_queue("q", "body").id("late").mandatory(false).delay(secs(4));
    let due = message.due().unwrap();
    record(&pool, [message.header("tenant", "north")]).await;

    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    let told = "tower_rabbitmq_outbox WHERE last_error LIKE '%Topology::delay_queues%'";
    eventually("the row says what is missing", async || count(&pool, told).await == 1).await;
    broker.declare(Topology::new().delay_queues()).await.unwrap();
    let relay = delay::Relay::new(&broker);
    tokio::spawn(relay.consumer().run(relay));

    let (service, mut calls) = scripted();
    let _consumer = consume(&broker, service);
    let arrived = calls.next().await.ack();
    assert!(std::time::SystemTime::now() >= due);
    assert_eq!(
        (arrived.envelope().id(), arrived.header("tenant")),
        ("late", Some(&"north".into()))
    );
}

async fn tables_of_the_first_release_open(world: &World) {
    let ((pool, _), (service, _)) = (empty_database(world).await, scripted());
    execute(&pool, include_str!("fixtures/v1.sql")).await;
    migrate(&pool).await.unwrap();

    let stack = effectful(PgStore::new(pool.clone()), service);
    assert_eq!(
        (deliver(&stack, "handled").await.unwrap(), deliver(&stack, "claimed").await.unwrap()),
        (Verdict::Ack, Verdict::Defer)
    );
    tokio::spawn(outbox::Relay::new(pool, &world.with(Topology::new().queue("q")).await).run());
    let message = world.take_one("q").await;
    assert_eq!(
        (text(&message), message.envelope().id(), message.header("tenant")),
        ("7", "order-7", Some(&"north".into()))
    );
}

async fn ten_thousand_orders_with_duplicates_and_sigkill_give_ten_thousand_rows(world: &World) {
    let (pool, url) = empty_database(world).await;
    world.with(Topology::new().work_queue("orders", &once())).await;
    let copies = (0..10_000)
        .flat_map(|number| std::iter::repeat_n(number, if number % 5 == 0 { 2 } else { 1 }));
    world
        .send(
            copies
                .map(|number| order("orders", json!({"number": number, "item": "tea"})).id(number)),
        )
        .await;

    let launch = || {
        Process::spawn(
            example("exactly_once").env("ACEMQ_URL", &world.url).env("DATABASE_URL", &url),
        )
    };
    let mut worker = launch();
    for rows in (1..=7).map(|kill| kill * 1200) {
        eventually("it gets on", async || count(&pool, "orders").await >= rows).await;
        worker.kill().await;
        worker = launch();
    }
    eventually("all is relayed", async || {
        count(&pool, "tower_rabbitmq_outbox WHERE published_at IS NOT NULL").await >= 10_000
    })
    .await;
    world.wait_for_depth("orders", 0).await;
    worker.terminate().await;

    assert_eq!(
        (
            count(&pool, "orders").await,
            count(&pool, "(SELECT DISTINCT number FROM orders) AS o").await
        ),
        (10_000, 10_000)
    );
    let events = world.take("orders.placed", world.depth("orders.placed").await).await;
    let distinct: BTreeSet<_> =
        events.iter().map(|event| (text(event), event.envelope().id())).collect();
    assert_eq!(
        (distinct.len(), events.iter().map(text).collect::<BTreeSet<_>>().len()),
        (10_000, 10_000)
    );
    assert_eq!(world.depth("orders.dlq").await + world.depth("orders.parked").await, 0);
}

async fn clicks_are_inserted_in_batches_and_a_bad_one_fails_alone(world: &World) {
    let (pool, url) = empty_database(world).await;
    world.with(Topology::new().work_queue("clicks", &once())).await;
    let click = |number: i64| match number {
        1000 => json!({"page": "/", "visitor": -1}),
        2000 => json!({"page": 404}),
        _ => json!({"page": "/'; --", "visitor": number}),
    };
    world.send((0..5002).map(|number| order("clicks", click(number)))).await;

    let mut worker =
        Process::spawn(example("clicks").env("ACEMQ_URL", &world.url).env("DATABASE_URL", &url));
    eventually("all are inserted", async || count(&pool, "clicks").await >= 5000).await;
    assert!(
        world.take_one("clicks.dlq").await.envelope().error().unwrap().contains("check constraint")
    );
    assert_eq!(text(&world.take_one("clicks.parked").await), r#"{"page":404}"#);
    worker.terminate().await;

    assert_eq!((count(&pool, "clicks").await, world.resting_depth("clicks").await), (5000, 0));
    let statements = count(&pool, "(SELECT DISTINCT xmin::text FROM clicks) AS t").await;
    assert!((20..500).contains(&statements), "{statements} statements");
}

async fn a_claim_whose_call_is_dropped_is_released_by_every_store(world: &World) {
    async fn check(store: impl dedup::DedupStore) {
        let (service, mut calls) = scripted();
        let stack = ServiceBuilder::new().layer(DedupLayer::new(store)).service(service);
        let dropped = deliver(&stack, "same");
        let mut call = calls.next().await;
        dropped.abort();
        call.aborted().await;

        let granted = async {
            while deliver(&stack, "same").await.unwrap() == Verdict::Defer {
                tokio::task::yield_now().await;
            }
        };
        let both = async { tokio::join!(granted, async { calls.next().await.ack() }) };
        tokio::time::timeout(secs(60), both).await.expect("the claim lasts for its lease");
    }
    check(dedup::MemoryStore::new()).await;
    check(PgStore::new(database(world).await)).await;
}
