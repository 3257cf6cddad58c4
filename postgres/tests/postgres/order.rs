//! Rows with one key leave in the order of their commits.

use std::collections::BTreeMap;

use crate::*;

on_rabbitmq!(
    a_row_waits_for_the_one_before_it_and_for_no_other,
    a_key_stays_in_order_with_many_recorders_and_relays,
    the_next_row_goes_out_when_an_operator_deletes_the_first,
    the_rows_of_a_key_reach_its_partition_in_order,
    a_relay_of_an_earlier_release_leaves_alone_what_has_a_key_or_is_taken,
);

fn keyed(queue: &str, key: &str, body: &str) -> Outgoing {
    Outgoing::to_queue(queue, body).ordered_by(key)
}

async fn a_row_waits_for_the_one_before_it_and_for_no_other(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let key = format!("'\0{}", "long".repeat(5000));
    let behind = (0..150).map(|number| keyed("q", &key, &number.to_string()));
    let first = [keyed("missing", &key, "first")].into_iter();
    record(&pool, first.chain(behind).chain([keyed("q", "another", "other")])).await;

    start_a_relay(&pool, &broker);
    eventually("the first fails again", async || rows(&pool, "attempts >= 2").await == 1).await;
    assert_eq!(text(&world.take_one("q").await), "other");
    assert_eq!(rows(&pool, "published_at IS NULL").await, 151);

    broker.declare(Topology::new().queue("missing")).await.unwrap();
    let arrived = world.take("q", 150).await;
    assert!(arrived.iter().map(text).eq((0..150).map(|number| number.to_string())));
}

async fn a_key_stays_in_order_with_many_recorders_and_relays(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    execute(&pool, "CREATE TABLE commits (place serial, body text)").await;
    for _ in 0..3 {
        start_a_relay(&pool, &broker);
    }
    let recorder = async |pool: PgPool, name: usize| {
        for number in 0..100 {
            let (key, mut transaction) = ((number % 5).to_string(), pool.begin().await.unwrap());
            let body = format!("{key} {name} {number}");
            outbox::record(&mut transaction, keyed("q", &key, &body)).await.unwrap();
            let noting = sqlx::query("INSERT INTO commits (body) VALUES ($1)").bind(body);
            noting.execute(&mut *transaction).await.unwrap();
            transaction.commit().await.unwrap();
        }
    };
    let recorders: tokio::task::JoinSet<_> =
        (0..4).map(|name| recorder(pool.clone(), name)).collect();
    recorders.join_all().await;

    let by_key = |bodies: Vec<String>| {
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        bodies
            .into_iter()
            .for_each(|body| keys.entry(body[..1].to_owned()).or_default().push(body));
        keys
    };
    let committed = sqlx::query_scalar("SELECT body FROM commits ORDER BY place").fetch_all(&pool);
    let arrived = world.take("q", 400).await.iter().map(|it| text(it).to_owned()).collect();
    assert_eq!(by_key(arrived), by_key(committed.await.unwrap()));
}

async fn the_next_row_goes_out_when_an_operator_deletes_the_first(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    record(&pool, [keyed("missing", "key", "first"), keyed("q", "key", "second")]).await;
    start_a_relay(&pool, &broker);
    eventually("it waits", async || rows(&pool, "due_at = 'infinity'").await == 1).await;
    execute(&pool, "DELETE FROM tower_rabbitmq_outbox WHERE id = 1").await;
    assert_eq!(text(&world.take_one("q").await), "second");
}

async fn a_relay_of_an_earlier_release_leaves_alone_what_has_a_key_or_is_taken(world: &World) {
    let (pool, (_memory, broker)) = (database(world).await, relay::with_a_stalled_queue().await);
    let it_would_take = "published_at IS NULL AND attempts < 10 AND next_attempt_at <= now()";
    record(&pool, [keyed("missing", "key", "first"), Outgoing::to_queue("stalled", "plain")]).await;
    assert_eq!(rows(&pool, it_would_take).await, 1);

    start_a_relay(&pool, &broker);
    // By then the first lease would have lapsed, if it had not been renewed.
    let after_a_lease = "id = 2 AND next_attempt_at > created_at + interval '13 seconds'";
    eventually("it is renewed", async || rows(&pool, after_a_lease).await == 1).await;
    assert_eq!(rows(&pool, it_would_take).await, 0);
    assert_eq!(rows(&pool, "attempts > 0 AND next_attempt_at = 'infinity'").await, 1);
}

async fn the_rows_of_a_key_reach_its_partition_in_order(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().partitioned_queue("q", 16)).await;
    let change = |body| Outgoing::to_exchange("q", "changed", body).ordered_by("123456789");
    record(&pool, ["a", "b", "c"].map(change)).await;
    start_a_relay(&pool, &broker);
    assert!(world.take("q.partition-6", 3).await.iter().map(text).eq(["a", "b", "c"]));
}
