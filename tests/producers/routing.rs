use tower_rabbitmq::*;

use crate::support::*;

on_both!(a_function_routes_in_its_place_among_the_routes_and_its_panic_loses_nothing);

async fn a_function_routes_in_its_place_among_the_routes_and_its_panic_loses_nothing(
    world: &World,
) {
    let broker = world.with_queue(&once()).await;
    let (typed, mut typed_calls) = scripted();
    let (large, mut large_calls) = scripted();
    let router = Router::new()
        .by_type("refund", typed)
        .by_fn(|message| text(message).parse::<u32>().unwrap() > 100, large)
        .by_fn(|_| true, handler(|| async { Outcome::park("small") }));
    let consumer = consume(&broker, full_stack(RetryPolicy::fixed(2, ms(1)), 1, router));

    world.send([Outgoing::to_queue("q", "500").message_type("refund")]).await;
    typed_calls.next().await.ack();
    world.send([Outgoing::to_queue("q", "500")]).await;
    large_calls.next().await.fail("no");
    assert_eq!(large_calls.next().await.ack().envelope().attempt(), 2);

    world.send([Outgoing::to_queue("q", "5"), Outgoing::to_queue("q", "no number")]).await;
    let parked = world.take_one("q.parked").await;
    assert_eq!(parked.envelope().error(), Some("the handler parked it: small"));
    assert_eq!(text(&world.take_one("q.dlq").await), "no number");
    consumer.stop().await;
}
