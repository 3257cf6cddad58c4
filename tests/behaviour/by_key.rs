use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    keys_run_side_by_side_and_nothing_overtakes_a_retry,
    order_holds_through_a_drain_and_across_replicas,
    order_holds_through_a_lost_connection,
    a_slow_key_starves_no_other,
);

/// The first letter of the body.
fn key(message: &Message) -> u8 {
    message.body()[0]
}

async fn send(world: &World, bodies: &[&str]) {
    world.send(bodies.iter().map(|&body| Outgoing::to_queue("q", body))).await;
}

fn ordered(policy: RetryPolicy, service: Scripted) -> impl Stack {
    ServiceBuilder::new().layer(OrderByKeyLayer::new(key)).service(full_stack(policy, 10, service))
}

async fn keys_run_side_by_side_and_nothing_overtakes_a_retry(world: &World) {
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let consumer = consume(&broker, ordered(policy, service));
    send(world, &["a1"]).await;
    let first = calls.next().await;
    send(world, &["a2", "b1"]).await;
    assert_eq!(text(&calls.next().await.ack()), "b1");

    first.answer(Outcome::defer());
    for attempt in 1..=3 {
        let again = calls.next().await.fail("no");
        assert_eq!((text(&again), again.envelope().attempt()), ("a1", attempt));
    }
    assert_eq!(text(&calls.next().await.ack()), "a2");
    assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 3);
    consumer.stop().await;
}

async fn order_holds_through_a_drain_and_across_replicas(world: &World) {
    let (policy, (service, mut calls)) = (RetryPolicy::fixed(5, secs(25)), scripted());
    let old = world.with(Topology::new().queue(Queue::quorum("q").single_active_consumer())).await;
    let new = world.connect(Shutdown::new()).await;
    let leaving =
        start(&old, Consumer::new(&old, "q").prefetch(4), ordered(policy.clone(), service.clone()));
    old.subscribed().await.unwrap();
    let arriving = consume(&new, ordered(policy, service));
    new.subscribed().await.unwrap();

    send(world, &["a1", "b1", "a2", "b2", "a3", "b3"]).await;
    let mut running = calls.take(2).await;
    running.sort_by_key(|call| key(call));
    let (b1, a1) = (running.remove(1), running.remove(0));
    a1.fail("in a backoff at the drain");
    old.shutdown().trigger();
    world.wait_for_depth("q", 2).await;
    calls.assert_none();
    b1.ack();
    leaving.stop().await;

    let mut rest = Vec::new();
    while rest.len() < 5 {
        rest.push(calls.next().await.ack());
    }
    rest.sort_by_key(key);
    assert_eq!(rest.iter().map(text).collect::<Vec<_>>(), ["a1", "a2", "a3", "b2", "b3"]);
    arriving.stop().await;
}

async fn order_holds_through_a_lost_connection(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    send(world, &["a1", "a2", "a3"]).await;
    let (consumer, mut events) = (consume(&broker, ordered(once(), service)), broker.events());
    let stale = calls.next().await;
    world.cut_connections().await;
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
    world.wait_for_depth("q", 0).await;
    calls.assert_none();

    stale.ack();
    for expected in ["a1", "a2", "a3"] {
        assert_eq!(text(&calls.next().await.ack()), expected);
    }
    consumer.stop().await;
}

async fn a_slow_key_starves_no_other(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    send(world, &[vec!["a"; 12], vec!["b"]].concat()).await;
    let stack =
        ServiceBuilder::new().layer(ConcurrencyLimitByKeyLayer::new(2, key)).service(service);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(5), stack);

    let slow = calls.take(2).await;
    assert_eq!(text(&calls.next().await.ack()), "b");
    slow.into_iter().for_each(|call| drop(call.ack()));
    for _ in 2..12 {
        assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    }
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_throttled_key_is_deferred_at_no_cost_and_starves_no_other() {
    let (world, (service, mut calls)) = (World::memory(), scripted());
    let broker = world.with_queue(&once()).await;
    send(&world, &[vec!["a"; 12], vec!["b"]].concat()).await;
    let stack =
        ServiceBuilder::new().layer(RateLimitByKeyLayer::new(2, secs(10), key)).service(service);
    let (_consumer, start) = (
        start(&broker, Consumer::new(&broker, "q").prefetch(5), stack),
        tokio::time::Instant::now(),
    );

    let mut seen = Vec::new();
    while seen.len() < 13 {
        let message = calls.next().await.ack();
        seen.push((key(&message), message.envelope().attempt(), start.elapsed().as_secs()));
    }
    let spaced = (1..=10).map(|turn| (b'a', 1, turn * 5));
    assert_eq!(
        seen,
        [(b'a', 1, 0), (b'a', 1, 0), (b'b', 1, 0)].into_iter().chain(spaced).collect::<Vec<_>>()
    );
}
