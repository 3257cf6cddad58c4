//! The example `durable_shop`.

use crate::*;

on_rabbitmq!(a_thousand_orders_end_in_balance_with_three_replicas_under_sigkill);

const ORDERS: i32 = 1000;
const KILLS: i32 = 10;

async fn a_thousand_orders_end_in_balance_with_three_replicas_under_sigkill(world: &World) {
    let (pool, url) = empty_database(world).await;
    let launch = || {
        Process::spawn(
            example("durable_shop").env("ACEMQ_URL", &world.url).env("DATABASE_URL", &url),
        )
    };
    let mut replicas = [(); 3].map(|()| launch());
    let all_consume = async || world.status("checkout").await.is_some_and(|it| it.consumers == 3);
    let event = |key, order: i32| Outgoing::to_exchange("shop", key, Json(order));
    let steps = async || count(&pool, "tower_rabbitmq_saga_journal").await;

    for kill in 0..KILLS {
        eventually("all replicas consume", all_consume).await;
        let (before, share) = (steps().await, ORDERS / KILLS);
        let orders = kill * share..(kill + 1) * share;
        let cancels = orders
            .clone()
            .filter(|order| order % 10 == 6)
            .map(|order| event("order.cancelled", order));
        world.send(orders.map(|order| event("order.placed", order)).chain(cancels)).await;
        eventually("it gets on", async || steps().await > before + 120).await;
        replicas[kill as usize % 3].kill().await;
        replicas[kill as usize % 3] = launch();
    }

    let unbalanced = "(
        SELECT FROM books GROUP BY order_id
        HAVING coalesce(sum(amount) FILTER (WHERE book = 'money'), 0) <> count(*) FILTER (WHERE book = 'parcels')
            OR coalesce(sum(amount) FILTER (WHERE book = 'stock'), 0) <> count(*) FILTER (WHERE book = 'parcels')
            OR count(*) FILTER (WHERE book = 'parcels') > 1) AS orders";
    // One order in ten is never charged, and another never reserved.
    let is_done = async || {
        count(&pool, "tower_rabbitmq_sagas WHERE is_ended").await == i64::from(ORDERS)
            && count(&pool, "books WHERE amount = 1 AND book <> 'parcels'").await >= 1800
            && count(&pool, unbalanced).await == 0
    };
    within(secs(60), "the books are in balance", is_done).await;
    eventually("all replicas consume", all_consume).await;
    for replica in &mut replicas {
        replica.terminate().await;
    }
    assert_eq!(count(&pool, unbalanced).await, 0);
    assert_eq!(count(&pool, "books WHERE amount = 1 AND book <> 'parcels'").await, 1800);
    assert_eq!(count(&pool, "tower_rabbitmq_schedules").await, 0);
    let (parcels, refunds) = (
        count(&pool, "books WHERE book = 'parcels'").await,
        count(&pool, "books WHERE book = 'money' AND amount < 0").await,
    );
    assert!(parcels > 0 && refunds >= 300, "{parcels} parcels, {refunds} refunds");
    for queue in ["checkout.dlq", "checkout.parked", "payments.dlq", "stock.dlq"] {
        assert_eq!(world.depth(queue).await, 0, "{queue}");
    }
    println!("{ORDERS} orders, {parcels} parcels, {refunds} refunds, {} steps", steps().await);
}
