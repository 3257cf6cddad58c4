//! What the broker can do to a drain, and what the report then says.

use tokio::time::{Instant, sleep};
use tower::ServiceBuilder;
use tower_rabbitmq::{memory::Version, *};

use crate::support::*;

on_both!(
    a_drain_that_nothing_disturbs_is_not_in_doubt,
    a_drain_whose_connection_is_cut_is_in_doubt,
    a_drain_whose_queue_is_deleted_ends_with_its_handlers,
);

/// A consumer in its drain, whose one handler is still running.
async fn draining(world: &World, is_ordered: bool) -> (Running, Call) {
    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new().concurrency_limit(1).service(service);
    let consumer = if is_ordered {
        consume(&broker, tower::Layer::layer(&OrderByKeyLayer::new(|_: &Message| ()), stack))
    } else {
        consume(&broker, stack)
    };
    let running = calls.next().await;
    world.wait_for_depth("q", 0).await;
    broker.shutdown().trigger();
    if !is_ordered {
        world.wait_for_depth("q", 1).await;
    }
    (consumer, running)
}

/// Stops the consumer, which must have nothing left to wait for.
async fn stop_at_once(world: &World, consumer: Running) -> Report {
    let start = Instant::now();
    let report = consumer.stop().await;
    assert!(!world.is_paused() || start.elapsed().is_zero(), "{:?}", start.elapsed());
    report
}

async fn a_drain_that_nothing_disturbs_is_not_in_doubt(world: &World) {
    for is_ordered in [false, true] {
        let (consumer, running) = draining(world, is_ordered).await;
        running.ack();
        let report = stop_at_once(world, consumer).await;
        assert!(!report.in_doubt() && report.to_string().ends_with("0 stranded"), "{report}");
        world.take_one("q").await;
    }
}

async fn a_drain_whose_connection_is_cut_is_in_doubt(world: &World) {
    for is_ordered in [false, true] {
        let (consumer, running) = draining(world, is_ordered).await;
        world.cut_connections().await;
        world.wait_for_depth("q", 2).await;
        running.ack();
        let report = stop_at_once(world, consumer).await;
        assert!(report.in_doubt() && report.to_string().ends_with("acks in doubt"), "{report}");
        world.take("q", 2).await;
    }
}

async fn a_drain_whose_queue_is_deleted_ends_with_its_handlers(world: &World) {
    for is_ordered in [false, true] {
        let (consumer, running) = draining(world, is_ordered).await;
        world.delete_queue("q").await;
        running.ack();
        assert!(stop_at_once(world, consumer).await.finished());
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_still_acked_when_the_broker_cancels_its_consumer_in_the_drain() {
    let world = World::memory();
    let (consumer, running) = draining(&world, true).await;
    world.memory.as_ref().unwrap().cancel_consumers("q");
    sleep(secs(1)).await;
    running.ack();
    stop_at_once(&world, consumer).await;
    assert_eq!(text(&world.take_one("q").await), "1");
}

#[tokio::test(start_paused = true)]
async fn a_drain_does_not_wait_to_copy_deliveries_back_to_a_deleted_queue() {
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 2).await;
    world.crash_with("q", 2, 2).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, ServiceBuilder::new().concurrency_limit(1).service(service));
    let running = calls.next().await;

    broker.shutdown().trigger();
    world.delete_queue("q").await;
    running.answer(Outcome::requeue());
    assert!(stop_at_once(&world, consumer).await.finished());
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_meets_the_consumer_timeout_is_in_doubt() {
    for version in [Version::V4_2, Version::V4_3] {
        let world = World::memory();
        let memory = world.memory.as_ref().unwrap();
        memory.behave_as(version);
        memory.set_consumer_timeout(secs(5));
        let (consumer, running) = draining(&world, false).await;
        sleep(secs(6)).await;
        running.ack();
        assert!(stop_at_once(&world, consumer).await.in_doubt(), "{version:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_channel_that_dies_ends_the_wait_for_its_forwards() {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let (consumer, running) = draining(&world, false).await;
    memory.stall_queue("q.dlq", true);
    running.answer(Outcome::reject("no"));
    sleep(secs(1)).await;
    memory.cut_connections();
    assert!(stop_at_once(&world, consumer).await.in_doubt());
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_finishes_in_an_outage_leaves_the_drain_in_doubt() {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, service);
    let running = calls.next().await;
    memory.set_reachable(false);
    memory.cut_connections();
    sleep(secs(1)).await;

    broker.shutdown().trigger();
    running.ack();
    assert!(stop_at_once(&world, consumer).await.in_doubt());
}

#[tokio::test(start_paused = true)]
async fn a_consumers_own_bound_starts_after_the_lead_time_and_ends_with_the_shared_one() {
    for (own_bound, cancelled_after) in [(secs(2), secs(7)), (secs(18), secs(20))] {
        let world = World::memory();
        world.with_queue(&once()).await;
        world.send_numbers("q", 1).await;
        let broker = world.connect(Shutdown::builder().lead_time(secs(5)).build()).await;
        let (service, mut calls) = scripted();
        let _consumer = start(&broker, Consumer::new(&broker, "q").drain_bound(own_bound), service);
        let mut stuck = calls.next().await;

        let triggered = Instant::now();
        broker.shutdown().trigger();
        stuck.source().shutdown().cancelled().await;
        assert_eq!(triggered.elapsed(), cancelled_after);
        stuck.aborted().await;
        assert_eq!(triggered.elapsed(), cancelled_after + ms(500));
    }
}
