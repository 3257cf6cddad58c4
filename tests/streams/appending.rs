//! Nothing is copied to a stream: not by a reader, not by a plain consumer, and not by a replay.

use tower_rabbitmq::{replay::Failures, stream::*, topology::SideNames, *};

use crate::*;

on_both!(
    no_destination_leads_a_reader_back_to_its_stream,
    a_binding_that_others_made_is_taken_only_once,
    a_plain_consumer_retries_in_place,
    a_plain_consumer_sets_aside_what_it_cannot_wait_for,
    a_dead_letter_of_a_stream_is_retried_as_usual_on_its_queue,
    a_replay_to_a_stream_is_refused,
);

fn exchange(name: &str, key: Option<&str>) -> Destination {
    Destination::Exchange { name: name.into(), routing_key: key.map(str::to_owned) }
}

async fn no_destination_leads_a_reader_back_to_its_stream(world: &World) {
    let topology = Topology::new()
        .queue(Queue::stream("s"))
        .exchange(Exchange::topic("topic"))
        .exchange(Exchange::fanout("fanout"))
        .bind("s", "topic", "order.*")
        .bind("s", "fanout", "any");
    let broker = world.with(topology).await;
    let destinations = [
        Destination::Source,
        Destination::Rung(ms(10)),
        Destination::Queue("s".into()),
        exchange("", None),
        exchange("", Some("s")),
        exchange("topic", Some("order.failed")),
        exchange("fanout", Some("other")),
    ];
    let count = destinations.len();
    world.send_numbers("s", 2 * count).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).on_failure(OnFailure::SetAside), service);

    for (first, destination) in (0..).step_by(2).zip(destinations) {
        let there = |outcome: Outcome| outcome.with_destination(destination.clone());
        expect(&mut calls, first).await.answer(there(Outcome::defer()));
        expect(&mut calls, first).await.answer(there(Outcome::ack()));
        expect(&mut calls, first + 1).await.answer(there(Outcome::reject("no")));
    }
    world.wait_for_depth("s.dlq", count).await;
    running.stop().await;
    assert_length(world, 2 * count as u64).await;
}

async fn a_binding_that_others_made_is_taken_only_once(world: &World) {
    let theirs = Topology::new().queue(Queue::stream("s")).exchange(Exchange::fanout("errors"));
    world.with(theirs.bind("s", "errors", "")).await;
    append(world, "bad").await;
    let broker = world.connect(Shutdown::new()).await;
    let reject = async || Outcome::reject("no").with_destination(exchange("errors", Some("key")));
    let running =
        read(&broker, from_first(&broker).on_failure(OnFailure::SetAside), handler(reject));
    assert_eq!(offset(&world.take_one("s.dlq").await), 1);
    running.stop().await;
    assert_length(world, 2).await;
}

/// A consumer that has not been told that its queue is a stream.
async fn plain_consumer(world: &World, policy: RetryPolicy) -> (Running, Calls) {
    with_stream(world).await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, calls) = scripted();
    let consumer = Consumer::new(&broker, "s").argument("x-stream-offset", "next");
    let running = start(&broker, consumer, full_stack(policy, 1, service));
    broker.subscribed().await.unwrap();
    (running, calls)
}

async fn a_plain_consumer_retries_in_place(world: &World) {
    let (running, mut calls) = plain_consumer(world, RetryPolicy::fixed(3, ms(10))).await;
    append(world, "a").await;
    expect(&mut calls, 0).await.answer(Outcome::requeue());
    expect(&mut calls, 0).await.fail("no");
    expect(&mut calls, 0)
        .await
        .answer(Outcome::retry("no").with_destination(Destination::Rung(ms(20))));
    expect(&mut calls, 0).await.fail("no");
    let dead = world.take_one("s.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 3 attempts: no"));
    running.stop().await;
    assert_length(world, 1).await;
}

async fn a_plain_consumer_sets_aside_what_it_cannot_wait_for(world: &World) {
    let (running, mut calls) = plain_consumer(world, RetryPolicy::fixed(2, secs(600))).await;
    world.send_numbers("s", 2).await;
    expect(&mut calls, 0).await.fail(retry_after("past the consumer timeout", secs(3600)));
    expect(&mut calls, 1).await.fail("cut short by the drain");
    degraded_with(&Health::new(&running.broker), &["offset 1 waits"]).await;
    running.stop().await;

    for dead in world.take("s.dlq", 2).await {
        assert!(dead.envelope().error().unwrap().contains("could not wait to run it again"));
    }
    assert_length(world, 2).await;
}

async fn set_one_aside(world: &World) {
    let broker = with_stream(world).await;
    append(world, "bad").await;
    let reader = from_first(&broker).on_failure(OnFailure::SetAside);
    let running = read(&broker, reader, handler(async || Outcome::reject("no")));
    world.wait_for_depth("s.dlq", 1).await;
    running.stop().await;
}

async fn a_dead_letter_of_a_stream_is_retried_as_usual_on_its_queue(world: &World) {
    set_one_aside(world).await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(RetryPolicy::fixed(2, secs(3600)), 1, service);
    let running = start(&broker, Consumer::new(&broker, "s.dlq"), stack);
    expect(&mut calls, 0).await.fail("no");
    world.wait_for_depth("s.dlq.retry.1h", 1).await;
    running.stop().await;

    // That it has an offset does not keep it from being replayed to a queue either.
    let broker = world.with_queue(&once()).await;
    world.send([Outgoing::to_queue("q", "moved").header("x-stream-offset", 7)]).await;
    let running = consume(&broker, handler(async || Outcome::reject("no")));
    world.wait_for_depth("q.dlq", 1).await;
    running.stop().await;
    assert_eq!(Failures::of(world.observer().await, "q").replay().await.unwrap().matched, 1);
}

async fn a_replay_to_a_stream_is_refused(world: &World) {
    set_one_aside(world).await;
    let broker = world.observer().await;
    let failures = Failures::of(broker, "s");
    for refusal in [failures.dry_run().await.unwrap_err(), failures.replay().await.unwrap_err()] {
        assert!(refusal.to_string().contains("append its messages for every reader"), "{refusal}");
    }
    let of_any = Failures::of_any_queue(broker, SideNames::new().dead_letter_queue("s.dlq"));
    let progress = of_any.replay().await.unwrap();
    assert_eq!((progress.matched, progress.of_streams), (0, 1));

    assert_eq!(failures.for_each(|_| Ok(())).await.unwrap().matched, 1);
    assert_length(world, 1).await;
}
