//! A committed row always goes out.

use crate::*;

on_rabbitmq!(
    a_row_that_has_failed_ten_times_goes_out_once_it_can,
    an_old_row_that_fails_for_the_first_time_is_soon_tried_again,
    a_batch_is_bounded_in_bytes,
    a_queue_that_confirms_nothing_holds_up_no_other,
    a_row_of_this_process_does_not_wait_for_the_interval,
    the_rows_of_a_relay_that_has_died_go_out,
    one_relay_sends_rows_in_the_order_of_their_ids,
    new_rows_and_retries_take_turns_under_a_backlog,
);

async fn a_row_that_has_failed_ten_times_goes_out_once_it_can(world: &World) {
    let (pool, broker) = (database(world).await, world.connect(Shutdown::new()).await);
    record(&pool, [Outgoing::to_queue("q", "body")]).await;
    execute(&pool, "UPDATE tower_rabbitmq_outbox SET attempts = 10").await;
    start_a_relay(&pool, &broker);
    eventually("it is tried again", async || rows(&pool, "attempts > 10").await == 1).await;
    broker.declare(Topology::new().queue("q")).await.unwrap();
    assert_eq!(text(&world.take_one("q").await), "body");
}

async fn an_old_row_that_fails_for_the_first_time_is_soon_tried_again(world: &World) {
    let (pool, broker) = (database(world).await, world.connect(Shutdown::new()).await);
    record(&pool, [Outgoing::to_queue("missing", "body")]).await;
    execute(&pool, "UPDATE tower_rabbitmq_outbox SET created_at = now() - interval '1 hour'").await;
    start_a_relay(&pool, &broker);
    eventually("it fails", async || rows(&pool, "attempts > 0").await == 1).await;
    assert_eq!(rows(&pool, "due_at < now() + interval '29 seconds'").await, 1);
}

async fn a_batch_is_bounded_in_bytes(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    execute(
        &pool,
        "INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body)
        SELECT '', 'q', '{}', repeat('x', 3 << 20)::bytea FROM generate_series(1, 30);
        CREATE TABLE touched (id bigint, transaction bigint DEFAULT txid_current());
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO touched VALUES (NEW.id); RETURN NEW; END $$;
        CREATE TRIGGER note BEFORE UPDATE ON tower_rabbitmq_outbox FOR EACH ROW EXECUTE FUNCTION note()",
    )
    .await;
    start_a_relay(&pool, &broker);
    eventually("all are sent", async || rows(&pool, "published_at IS NULL").await == 0).await;

    // Its first transaction takes a batch.
    let first = "touched WHERE transaction = (SELECT min(transaction) FROM touched)";
    assert_eq!((count(&pool, first).await, world.depth("q").await), (3, 30));
}

/// A memory broker that waits an hour for a confirm, and whose queue `stalled` gives none.
pub(crate) async fn with_a_stalled_queue() -> (MemoryBroker, Broker) {
    let memory = MemoryBroker::new();
    let patient = Broker::builder(memory.url()).confirm_timeout(secs(3600));
    let broker = patient.connect(&Shutdown::new()).await.unwrap();
    let queues = Topology::new().queue("q").queue("stalled").exchange(Exchange::topic("events"));
    let topology = queues.bind("q", "events", "q").bind("stalled", "events", "stalled");
    broker.declare(topology).await.unwrap();
    memory.stall_queue("stalled", true);
    (memory, broker)
}

async fn a_queue_that_confirms_nothing_holds_up_no_other(world: &World) {
    let pool = database(world).await;
    for (exchange, one_in) in [("", 100), ("events", 100), ("", 2)] {
        execute(&pool, "TRUNCATE tower_rabbitmq_outbox").await;
        let (memory, broker) = with_a_stalled_queue().await;
        let key = |number| if number % one_in == 0 { "stalled" } else { "q" };
        record(&pool, (0..3000).map(|n| Outgoing::to_exchange(exchange, key(n), Json(n)))).await;

        let relay = start_a_relay(&pool, &broker);
        let waiting =
            async |condition| rows(&pool, &format!("published_at IS NULL {condition}")).await;
        eventually("the others are sent", async || waiting("AND routing_key = 'q'").await == 0)
            .await;
        assert_eq!(waiting("").await, 3000 / one_in);
        memory.stall_queue("stalled", false);
        eventually("all are sent", async || waiting("").await == 0).await;
        assert_eq!(memory.messages("stalled").len() as i64, 3000 / one_in);
        broker.close().await.unwrap();
        relay.await.unwrap().unwrap();
    }
}

async fn a_row_of_this_process_does_not_wait_for_the_interval(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).interval(secs(3600)).run());
    for body in ["first", "second", "third"] {
        record(&pool, [Outgoing::to_queue("q", body)]).await;
        assert_eq!(text(&world.take_one("q").await), body);
    }
}

async fn the_rows_of_a_relay_that_has_died_go_out(world: &World) {
    let (pool, (memory, broker)) = (database(world).await, with_a_stalled_queue().await);
    record(&pool, [Outgoing::to_queue("stalled", "body").id("a")]).await;
    let dying = start_a_relay(&pool, &broker);
    eventually("it is taken", async || rows(&pool, "next_attempt_at > now()").await == 1).await;
    dying.abort();

    memory.stall_queue("stalled", false);
    start_a_relay(&pool, &broker);
    eventually("it is marked", async || rows(&pool, "published_at IS NULL").await == 0).await;
}

async fn one_relay_sends_rows_in_the_order_of_their_ids(world: &World) {
    let pool = database(world).await;
    let topology = Topology::new().queue("q").exchange(Exchange::topic("events"));
    let broker = world.with(topology.bind("q", "events", "#")).await;
    let event =
        |number| Outgoing::to_exchange("events", format!("kind.{}", number % 3), Json(number));
    record(&pool, (0..100).map(event)).await;
    start_a_relay(&pool, &broker);
    let arrived = world.take("q", 100).await;
    assert!(arrived.iter().map(text).eq((0..100).map(|number| number.to_string())));
}

async fn new_rows_and_retries_take_turns_under_a_backlog(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    record(&pool, (0..2000).map(|number| Outgoing::to_queue("q", Json(number)))).await;
    execute(&pool, "UPDATE tower_rabbitmq_outbox SET due_at = now() WHERE id <= 1000").await;
    start_a_relay(&pool, &broker);
    let arrived = world.take("q", 2000).await;
    let retries = arrived[..1000].iter().filter(|it| text(it).parse::<u32>().unwrap() < 1000);
    assert!((300..=700).contains(&retries.count()));
}
