//! The guarantee holds on a broker that someone else set up.

use tokio::sync::Semaphore;
use tower::{ServiceBuilder, limit::ConcurrencyLimit};
use tower_rabbitmq::{
    memory::{BrokerEvent, Version},
    *,
};

use crate::{stalls::always_requeue_the_first, support::*};

on_both!(
    clean_restarts_lose_nothing_under_a_delivery_limit_of_one,
    the_way_back_is_restored_before_a_rung_is_used,
    a_rung_with_no_way_back_is_not_used_by_a_worker_that_may_not_declare,
    a_pause_keeps_an_auto_delete_queue,
    a_count_that_a_publisher_set_parks_nothing_on_a_classic_queue,
    a_dead_letter_that_is_moved_back_as_it_is_starts_its_attempts_over,
);

async fn clean_restarts_lose_nothing_under_a_delivery_limit_of_one(world: &World) {
    world.with(Topology::new().queue(Queue::quorum("q").argument("x-delivery-limit", 1))).await;
    world.send_numbers("q", 20).await;
    for _ in 0..5 {
        let broker = world.connect(Shutdown::new()).await;
        let consumer = consume(&broker, ConcurrencyLimit::new(handler(|| async {}), 0));
        world.wait_for_depth("q", 0).await;
        consumer.stop().await;
        assert_eq!(world.resting_depth("q").await, 20);
    }
}

fn on_a_rung() -> RetryPolicy {
    RetryPolicy::fixed(3, ms(200)).rung_threshold(ms(100))
}

async fn the_way_back_is_restored_before_a_rung_is_used(world: &World) {
    let broker = world.with_queue(&on_a_rung()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(on_a_rung(), 1, service));
    world.send_numbers("q", 1).await;
    for _ in 0..2 {
        let call = calls.next().await;
        world.delete_exchange("acemq.retry").await;
        call.fail("no");
    }
    assert!(calls.next().await.ack().header("x-death").is_some());
    consumer.stop().await;
}

async fn a_rung_with_no_way_back_is_not_used_by_a_worker_that_may_not_declare(world: &World) {
    let broker = world.with_queue(&on_a_rung()).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").declare(false);
    let consumer = start(&broker, consumer, full_stack(on_a_rung(), 1, service));
    world.send_numbers("q", 1).await;
    let call = calls.next().await;
    world.delete_exchange("acemq.retry").await;
    call.fail("no");

    let second = calls.next().await.ack();
    assert_eq!((second.envelope().attempt(), second.header("x-death")), (2, None));
    degraded_with(&Health::new(&broker), &["acemq.retry"]).await;
    consumer.stop().await;
}

async fn a_pause_keeps_an_auto_delete_queue(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    world.send_numbers("q", 5).await;
    let permits = std::sync::Arc::new(Semaphore::new(0));
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").prefetch(2).pause_when_unready(ms(10));
    let consumer =
        start(&broker, consumer, ConcurrencyLimit::with_semaphore(service, permits.clone()));
    degraded_with(&Health::new(&broker), &["paused"]).await;
    assert_eq!(world.depth("q").await, 3);

    permits.add_permits(1);
    for number in 0..5 {
        assert_eq!(text(&calls.next().await.ack()), number.to_string());
    }
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
    consumer.stop().await;
}

async fn a_count_that_a_publisher_set_parks_nothing_on_a_classic_queue(world: &World) {
    let declaring = world.with(Topology::new().queue(Queue::classic("q"))).await;
    for broker in [declaring, world.connect(Shutdown::new()).await] {
        let mut properties = Properties::default();
        properties.headers.insert("x-delivery-count", 12_i64);
        properties.headers.insert("x-acquired-count", 12_i64);
        world.send([Outgoing::raw("", "q", properties, "body")]).await;
        world.crash_with("q", 1, 1).await;

        let (service, mut calls) = scripted();
        let consumer = consume(&broker, full_stack(once(), 1, service));
        tokio::select! {
            call = calls.next() => assert_eq!(call.ack().delivery_count(), 1),
            () = world.wait_for_depth("q.parked", 1) => panic!("it was parked unrun"),
        }
        consumer.stop().await;
    }
}

async fn a_dead_letter_that_is_moved_back_as_it_is_starts_its_attempts_over(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let broker = world.with_queue(&policy).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 1, service));
    world.send_numbers("q", 1).await;

    // The second time as AceMQ writes a dead letter, which does not name the queue.
    for dropped_header in ["", "tower-rabbitmq-failed-on", ""] {
        for attempt in 1..=3 {
            assert_eq!(calls.next().await.fail("no").envelope().attempt(), attempt);
        }
        let dead = world.take_one("q.dlq").await;
        assert_eq!(dead.envelope().attempt(), 3);
        let mut properties = dead.properties().clone();
        properties.headers.remove(dropped_header);
        world.send([Outgoing::raw("", "q", properties, dead.body().clone())]).await;
    }
    calls.next().await.answer(Outcome::defer());
    assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    consumer.stop().await;
}

/// A memory broker with RabbitMQ's default consumer timeout.
fn with_consumer_timeout(version: Version) -> (World, MemoryBroker) {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    memory.behave_as(version);
    memory.set_consumer_timeout(secs(1800));
    (world, memory)
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_outlasts_the_consumer_timeout_is_parked_on_every_version() {
    for version in [Version::V4_2, Version::V4_3] {
        let (world, memory) = with_consumer_timeout(version);
        let broker = world.with_queue(&once()).await;
        world.send_numbers("q", 1).await;
        let _consumer =
            consume(&broker, full_stack(once(), 100, handler(std::future::pending::<()>)));
        tokio::time::timeout(secs(24 * 3600), memory.settled()).await.expect("it is never parked");
        assert_eq!(memory.messages("q.parked").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_is_always_requeued_moves_to_the_back_on_the_newest_version() {
    let (world, _) = with_consumer_timeout(Version::V4_3);
    always_requeue_the_first(&world, &world.with_queue(&once()).await, true).await;
}

#[tokio::test(start_paused = true)]
async fn what_waits_behind_slow_handlers_goes_back_before_the_consumer_timeout() {
    for queue in [Queue::quorum("q"), Queue::classic("q"), Queue::classic("q").auto_delete()] {
        let (world, memory) = with_consumer_timeout(Version::V4_2);
        let broker = world.with(Topology::new().queue(queue)).await;
        world.send_numbers("q", 500).await;
        memory.start_recording();
        let (ran, mut runs) = tokio::sync::mpsc::unbounded_channel();
        let slow = handler(move || async move {
            tokio::time::sleep(secs(20)).await;
            ran.send(())
        });
        let _consumer = consume(&broker, ServiceBuilder::new().concurrency_limit(1).service(slow));
        memory.settled().await;

        let record = memory.take_record();
        assert!(!record.iter().any(|it| matches!(it.event, BrokerEvent::ChannelClosed { .. })));
        runs.close();
        assert_eq!(runs.len(), 500);
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_active_consumer_with_a_backlog_does_not_hand_over() {
    let world = World::memory();
    let topology = Topology::new().queue(Queue::quorum("q").single_active_consumer());
    let (ran, mut runs) = tokio::sync::mpsc::unbounded_channel();
    let mut replicas = Vec::new();
    for replica in 0..2 {
        let broker = world.with(topology.clone()).await;
        let ran = ran.clone();
        let slow = handler(move |Json(number): Json<u32>| async move {
            tokio::time::sleep(secs(20)).await;
            ran.send((replica, number))
        });
        replicas.push(consume(&broker, ConcurrencyLimit::new(slow, 1)));
        broker.subscribed().await.unwrap();
    }
    world.send_numbers("q", 80).await;
    for number in 0..80 {
        assert_eq!(runs.recv().await, Some((0, number)));
    }
}
