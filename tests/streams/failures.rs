//! Retries in place, and what follows the last one.

use std::error::Error as _;

use tokio::time::Instant;
use tower::ServiceBuilder;
use tower_rabbitmq::{memory::Version, stream::*, *};

use crate::*;

on_both!(
    what_would_come_back_runs_again_in_place,
    a_failure_stops_the_reader_before_its_offset,
    a_stop_drains_the_others_only_if_asked,
    a_failure_is_set_aside_if_that_was_chosen,
    a_dead_letter_that_cannot_be_stored_holds_the_reader,
    a_publish_that_cannot_succeed_stops_the_reader,
    a_drain_ends_a_wait_in_place,
    a_panic_is_retried_in_place,
    a_stopped_reader_leaves_the_rest_of_its_supervisor_running,
    a_key_keeps_its_order_while_others_go_on,
    nothing_of_its_key_overtakes_the_message_that_stops_a_reader,
    a_key_keeps_its_order_when_work_before_the_ack_fails,
);

async fn what_would_come_back_runs_again_in_place(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(RetryPolicy::fixed(3, ms(10)), 4, service);
    let running = read(&broker, from_first(&broker), stack);

    for (attempt, answer) in [
        (1, Outcome::retry("no")),
        (2, Outcome::defer()),
        (2, Outcome::requeue()),
        (2, Outcome::retry("no").with_destination(Destination::Rung(ms(20)))),
        (3, Outcome::ack()),
    ] {
        let call = expect(&mut calls, 0).await;
        assert_eq!(call.attempt(), attempt);
        call.answer(answer);
    }
    assert_eq!(expect(&mut calls, 1).await.ack().envelope().attempt(), 1);
    running.stop().await;
    assert_length(world, 2).await;
    assert_eq!(world.status("s.retry.20ms").await, None);
}

async fn a_failure_stops_the_reader_before_its_offset(world: &World) {
    with_stream(world).await;
    world.send_numbers("s", 3).await;
    let name = world.unique("r");
    let store = MemoryCheckpoints::new();
    let with_a_publish = Outcome::reject("card 4242").and_publish(Outgoing::to_queue("out", "a"));
    for (first, failure) in
        [(0, Outcome::retry("card 4242")), (1, with_a_publish), (1, Outcome::park("card 4242"))]
    {
        let broker = world.with(Topology::new().queue("out")).await;
        let (service, mut calls) = scripted();
        let hide = |reason: &str| reason.replace("4242", "####");
        let stack = ServiceBuilder::new()
            .layer(DeadLetterLayer::new().redact(hide))
            .layer(ParkLayer::new().redact(hide))
            .service(service);
        let running = read(&broker, from_first(&broker).checkpoint(&name, store.clone()), stack);
        ack_all(&mut calls, first..1).await;
        expect(&mut calls, 1).await.answer(failure);

        let error = running.task.await.unwrap().unwrap_err();
        let stopped = error.source().unwrap().downcast_ref::<Stopped>().unwrap();
        assert_eq!((error.kind(), stopped.offset), (ErrorKind::Service, 1));
        for words in [&name, "stopped", "offset 1", "card ####"] {
            down_with(&Health::new(&broker), words).await;
        }
        assert_eq!(metric("acemq_stream_stopped", &[&name]), 1.0);
        assert!(metric("acemq_stream_lag", &[&name]) >= 1.0);
        assert_eq!(store.get("s", &name).unwrap().next_offset, 1);
        assert!(!broker.shutdown().is_triggered());
        calls.assert_none();
    }
    assert_eq!((world.status("s.dlq").await, world.depth("out").await), (None, 0));
    assert_length(world, 3).await;
}

async fn a_stop_drains_the_others_only_if_asked(world: &World) {
    let broker = with_stream(world).await;
    append(world, "not a number").await;
    let reader = from_first(&broker).shutdown_on_failure(true);
    let error = reader.run(handler(async |Json(_): Json<u32>| {})).await.unwrap_err();
    assert!(error.to_string().contains("offset 0 failed: could not be decoded"), "{error}");
    assert!(broker.shutdown().is_triggered());
}

async fn a_failure_is_set_aside_if_that_was_chosen(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 3).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let reader = from_first(&broker).on_failure(OnFailure::SetAside).checkpoint("r", store.clone());
    let running = read(&broker, reader, full_stack(RetryPolicy::fixed(2, ms(10)), 1, service));

    expect(&mut calls, 0).await.fail("no");
    expect(&mut calls, 0).await.fail("no");
    expect(&mut calls, 1).await.answer(Outcome::park("garbled"));
    expect(&mut calls, 2).await.ack();
    running.stop().await;
    assert_eq!(store.get("s", "r").unwrap().next_offset, 3);

    let dead = world.take_one("s.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 2 attempts: no"));
    assert_eq!((offset(&dead), dead.envelope().attempt()), (0, 2));
    assert_eq!(dead.properties().headers.get("tower-rabbitmq-reader"), Some(&"s/r".into()));
    assert_eq!(offset(&world.take_one("s.parked").await), 1);
    assert_length(world, 3).await;
}

async fn a_dead_letter_that_cannot_be_stored_holds_the_reader(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let (service, mut calls) = scripted();
    world.with(Topology::new().queue("s.dlq").queue("s.parked")).await;
    let reader = from_first(&broker).on_failure(OnFailure::SetAside).declare(false);
    let running = read(&broker, reader, service);

    let first = expect(&mut calls, 0).await;
    world.delete_queue("s.dlq").await;
    first.fail("no");
    degraded_with(&Health::new(&broker), &[r#"held for the queue "s.dlq""#]).await;
    calls.assert_none();
    broker.declare(Topology::new().queue("s.dlq")).await.unwrap();
    expect(&mut calls, 1).await.ack();
    running.stop().await;
    assert_eq!(offset(&world.take_one("s.dlq").await), 0);
}

async fn a_publish_that_cannot_succeed_stops_the_reader(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(RetryPolicy::fixed(2, ms(10)), 1, service);
    let running = read(&broker, from_first(&broker), stack);
    let invalid = Outgoing::to_queue("out", "a").header("x-acemq-id", 1);
    expect(&mut calls, 0).await.answer(Outcome::ack().and_publish(invalid));
    let error = running.task.await.unwrap().unwrap_err();
    assert!(error.to_string().contains("offset 0 failed: it was handled, but"), "{error}");
}

async fn a_drain_ends_a_wait_in_place(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let stack = full_stack(RetryPolicy::fixed(2, secs(3600)), 1, service);
    let running = read(&broker, from_first(&broker).checkpoint("r", store.clone()), stack);
    expect(&mut calls, 0).await.fail("no");
    degraded_with(&Health::new(&broker), &["offset 0 waits 3600s after attempt 1"]).await;

    let report = running.stop().await;
    assert_eq!((report.requeued(), report.in_doubt()), (1, false));
    assert_eq!(store.get("s", "r").unwrap().next_offset, 0);
}

async fn a_panic_is_retried_in_place(world: &World) {
    let broker = with_stream(world).await;
    append(world, "a").await;
    let panicking = handler(async |Offset(offset): Offset| assert_ne!(offset, 0, "a bug"));
    let stack = full_stack(RetryPolicy::fixed(2, ms(10)), 1, panicking);
    let error = from_first(&broker).run(stack).await.unwrap_err().to_string();
    assert!(error.contains("exhausted 2 attempts") && error.contains("a bug"), "{error}");
    assert_length(world, 1).await;
}

async fn a_stopped_reader_leaves_the_rest_of_its_supervisor_running(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::stream("s")).queue("q")).await;
    append(world, "bad").await;
    let (service, mut calls) = scripted();
    let supervisor = Supervisor::new(&broker)
        .reader(from_first(&broker), handler(async || Outcome::reject("no")))
        .consumer(Consumer::new(&broker, "q"), service);
    let supervisor = tokio::spawn(supervisor.run());
    down_with(&Health::new(&broker), "offset 0").await;

    world.send_numbers("q", 1).await;
    calls.next().await.ack();
    assert!(!Health::new(&broker).is_ready().await);
    broker.shutdown().trigger();
    let error = supervisor.await.unwrap().unwrap_err();
    assert!(error.source().unwrap().is::<Stopped>(), "{error}");
}

async fn nothing_of_its_key_overtakes_the_message_that_stops_a_reader(world: &World) {
    with_stream(world).await;
    world.send_numbers("s", 3).await;
    let fails_late = Outcome::ack().and_publish(Outgoing::to_queue("x".repeat(256), "a"));
    for failure in [Outcome::reject("no"), Outcome::park("no"), fails_late] {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let (sender, mut begun) = tokio::sync::mpsc::unbounded_channel();
        let one_key = OrderByKeyLayer::new(move |_| sender.send(()).is_ok());
        let stack = ServiceBuilder::new().layer(one_key).service(service);
        let running = read(&broker, from_first(&broker).window(3).drain_bound(secs(2)), stack);
        for _ in 0..3 {
            begun.recv().await;
        }
        expect(&mut calls, 0).await.answer(failure);
        let error = running.task.await.unwrap().unwrap_err();
        assert!(error.to_string().contains("offset 0 failed"), "{error}");
        calls.assert_none();
    }
}

fn by_parity() -> OrderByKeyLayer<u64> {
    OrderByKeyLayer::new(|message| offset(message) % 2)
}

async fn a_key_keeps_its_order_while_others_go_on(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 4).await;
    let (service, mut calls) = scripted();
    let inner = full_stack(RetryPolicy::fixed(2, ms(10)), 4, service);
    let stack = ServiceBuilder::new().layer(by_parity()).service(inner);
    let running = read(&broker, from_first(&broker).window(4), stack);

    let mut first_two = calls.take(2).await;
    first_two.sort_by_key(|call| offset(call));
    first_two.pop().unwrap().ack();
    expect(&mut calls, 3).await.ack();
    first_two.pop().unwrap().fail("no");
    ack_all(&mut calls, [0, 2]).await;
    running.stop().await;
}

async fn a_key_keeps_its_order_when_work_before_the_ack_fails(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::stream("s")).queue("out")).await;
    world.send_numbers("s", 3).await;
    let (service, mut calls) = scripted();
    let inner = full_stack(RetryPolicy::fixed(2, ms(10)), 4, service);
    let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(inner);
    let running = read(&broker, from_first(&broker).window(4), stack);

    expect(&mut calls, 0).await.ack();
    let publishing = Outcome::ack().and_publish(Outgoing::to_queue("out", "a"));
    expect(&mut calls, 1).await.answer(publishing.before_ack(async { Err("no".into()) }));
    ack_all(&mut calls, [1, 2]).await;
    running.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_retry_keeps_its_time_and_its_attempts_through_the_consumer_timeout() {
    for version in [Version::V4_2, Version::V4_3] {
        let world = World::memory();
        let memory = world.memory.as_ref().unwrap();
        memory.behave_as(version);
        memory.set_consumer_timeout(secs(1800));
        let broker = with_stream(&world).await;
        world.send_numbers("s", 30).await;
        let mut events = broker.events();
        let (service, mut calls) = scripted();
        let stack = full_stack(RetryPolicy::fixed(3, secs(7200)), 1, service);
        let running = read(&broker, from_first(&broker).prefetch(10), stack);

        let start = Instant::now();
        expect(&mut calls, 0).await.fail("no");
        expect(&mut calls, 0).await.fail("no");
        let last = expect(&mut calls, 0).await;
        assert_eq!((last.attempt(), start.elapsed().as_secs()), (3, 2 * 7200));
        last.ack();
        ack_all(&mut calls, 1..30).await;
        // From 4.3 on, a stream has no consumer timeout.
        if version == Version::V4_2 {
            next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. })).await;
        }
        running.stop().await;
        assert_eq!(memory.protocol_errors(), 0);
    }
}
