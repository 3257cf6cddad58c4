use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(routes_go_by_type_or_first_key_and_the_rest_is_parked, a_busy_route_stalls_no_other);

async fn routes_go_by_type_or_first_key_and_the_rest_is_parked(world: &World) {
    let broker = world.with(Topology::new().queue("q").bind("q", "amq.topic", "#")).await;
    let ((typed, mut typed_calls), (keyed, mut keyed_calls)) = (scripted(), scripted());
    let retrying = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(1))))
        .service(keyed);
    let consumer = consume(
        &broker,
        Router::new().by_type("refund", typed).by_routing_key("order.*", retrying),
    );

    let to = |key| Outgoing::to_exchange("amq.topic", key, "body");
    world
        .send([
            to("order.placed"),
            to("order.placed").message_type("refund"),
            to("order.placed.late"),
        ])
        .await;
    typed_calls.next().await.ack();
    keyed_calls.next().await.fail("no");
    assert_eq!(keyed_calls.next().await.ack().envelope().attempt(), 2);
    assert!(
        world
            .take_one("q.parked")
            .await
            .envelope()
            .error()
            .unwrap()
            .starts_with(r#"no route for type "order.placed.late""#)
    );
    consumer.stop().await;
}

async fn a_busy_route_stalls_no_other(world: &World) {
    let (broker, (slow, mut slow_calls), (other, mut other_calls)) =
        (world.with_queue(&once()).await, scripted(), scripted());
    world
        .send((0..20).map(|number| {
            Outgoing::to_queue("q", Json(number)).message_type(if number < 19 {
                "slow"
            } else {
                "other"
            })
        }))
        .await;
    let router = Router::new()
        .by_type("slow", ServiceBuilder::new().concurrency_limit(1).service(slow))
        .fallback(other);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(6), router);

    let stuck = slow_calls.next().await;
    other_calls.next().await.ack();
    stuck.ack();
    for _ in 1..19 {
        assert_eq!(slow_calls.next().await.ack().envelope().attempt(), 1);
    }
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}
