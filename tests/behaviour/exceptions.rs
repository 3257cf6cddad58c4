//! Each exception that the guarantees list does happen, and no more than it says.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tower::{
    ServiceBuilder, ServiceExt,
    limit::{ConcurrencyLimit, GlobalConcurrencyLimitLayer},
};
use tower_rabbitmq::{
    memory::{BrokerEvent, CloseCause, Entry},
    *,
};

use crate::support::*;

on_both!(
    a_deleted_queue_takes_its_messages_and_what_expires_meanwhile,
    a_rung_drops_what_expires_while_its_way_back_is_gone,
    a_worker_that_may_not_declare_cannot_see_that_the_return_binding_is_missing,
    crashes_past_the_delivery_limit_drop_a_message_that_has_no_dead_letter_exchange,
    a_clean_stop_drops_what_waits_under_a_delivery_limit_of_zero,
    an_ordered_consumer_uses_up_a_low_delivery_limit,
    a_stranded_handler_uses_up_a_low_delivery_limit,
    a_pause_deletes_an_auto_delete_queue_that_another_declared,
    a_message_that_kills_the_process_is_never_parked_from_a_classic_queue,
    a_message_that_is_running_at_every_crash_is_parked_too,
    a_stuck_forward_takes_a_slot_of_an_ordered_consumer,
);

fn on_a_rung() -> RetryPolicy {
    RetryPolicy::fixed(2, secs(2)).rung_threshold(secs(1))
}

/// Fails one message, and waits until it has come to its rung.
async fn put_on_a_rung(world: &World, broker: &Broker, consumer: Consumer) {
    world.send_numbers("q", 1).await;
    let (service, mut calls) = scripted();
    let consumer = start(broker, consumer, full_stack(on_a_rung(), 1, service));
    assert_eq!(calls.next().await.fail("no").settlement().await, settle::Settlement::Forwarded);
    consumer.stop().await;
}

async fn a_deleted_queue_takes_its_messages_and_what_expires_meanwhile(world: &World) {
    let broker = world.with_queue(&on_a_rung()).await;
    put_on_a_rung(world, &broker, Consumer::new(&broker, "q")).await;
    world.send_numbers("q", 1).await;
    world.delete_queue("q").await;
    world.wait_for_depth("q.retry.2s", 0).await;
    world.with_queue(&on_a_rung()).await;
    assert_eq!(world.depth("q").await + world.depth("q.dlq").await, 0);
}

async fn a_rung_drops_what_expires_while_its_way_back_is_gone(world: &World) {
    let broker = world.with_queue(&on_a_rung()).await;
    put_on_a_rung(world, &broker, Consumer::new(&broker, "q")).await;
    world.delete_exchange("acemq.retry").await;
    world.wait_for_depth("q.retry.2s", 0).await;
    assert_eq!(world.depth("q").await + world.depth("q.dlq").await, 0);
}

async fn a_worker_that_may_not_declare_cannot_see_that_the_return_binding_is_missing(
    world: &World,
) {
    world.with_queue(&on_a_rung()).await.close().await.unwrap();
    world.delete_queue("q").await;
    let broker = world.with(Topology::new().queue("q")).await;
    put_on_a_rung(world, &broker, Consumer::new(&broker, "q").declare(false)).await;
    world.wait_for_depth("q.retry.2s", 0).await;
    assert_eq!(world.depth("q").await + world.depth("q.dlq").await, 0);
}

/// The queue `q` with one message and this limit. It dead-letters to `q.dlq`, so that a test can
/// wait for the moment at which the message is given up.
async fn limit_deliveries(world: &World, limit: i32) {
    let queue = Queue::quorum("q").argument("x-delivery-limit", limit);
    world.with(Topology::new().work_queue(queue, &once())).await;
    world.send_numbers("q", 1).await;
}

async fn assert_given_up(world: &World) {
    let dead = world.take_one("q.dlq").await;
    assert_eq!((dead.envelope().error(), dead.header("x-death").is_some()), (None, true));
}

fn never_ready() -> impl Stack {
    ConcurrencyLimit::new(handler(|| async {}), 0)
}

async fn crashes_past_the_delivery_limit_drop_a_message_that_has_no_dead_letter_exchange(
    world: &World,
) {
    let broker =
        world.with(Topology::new().queue(Queue::quorum("q").argument("x-delivery-limit", 2))).await;
    world.send_numbers("q", 1).await;
    world.crash_with("q", 1, 2).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    calls.next().await;
    consumer.task.abort();
    assert_eq!(world.resting_depth("q").await + world.depth("q.dlq").await, 0);
}

async fn a_clean_stop_drops_what_waits_under_a_delivery_limit_of_zero(world: &World) {
    limit_deliveries(world, 0).await;
    let consumer = consume(&world.connect(Shutdown::new()).await, never_ready());
    world.wait_for_depth("q", 0).await;
    consumer.stop().await;
    assert_given_up(world).await;
}

async fn an_ordered_consumer_uses_up_a_low_delivery_limit(world: &World) {
    limit_deliveries(world, 1).await;
    for _ in 0..2 {
        let (service, mut calls) = scripted();
        let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(service);
        let consumer = consume(&world.connect(Shutdown::new()).await, stack);
        calls.next().await.answer(Outcome::defer().with_delay(secs(600)));
        consumer.stop().await;
    }
    assert_given_up(world).await;
}

async fn a_stranded_handler_uses_up_a_low_delivery_limit(world: &World) {
    limit_deliveries(world, 1).await;
    for _ in 0..2 {
        let (service, mut calls) = scripted();
        let broker = world.connect(Shutdown::builder().bound(Duration::ZERO).build()).await;
        let consumer = consume(&broker, service);
        calls.next().await;
        broker.shutdown().trigger();
        assert_eq!(consumer.task.await.unwrap().unwrap_err().kind(), ErrorKind::DrainCutShort);
    }
    assert_given_up(world).await;
}

async fn a_pause_deletes_an_auto_delete_queue_that_another_declared(world: &World) {
    world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    world.send_numbers("q", 5).await;
    let broker = world.connect(Shutdown::new()).await;
    let consumer =
        start(&broker, Consumer::new(&broker, "q").pause_when_unready(ms(10)), never_ready());
    eventually("the queue is gone", async || world.status("q").await.is_none()).await;
    consumer.stop().await;
}

async fn a_message_that_kills_the_process_is_never_parked_from_a_classic_queue(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::classic("q"))).await;
    world.send_numbers("q", 1).await;
    world.crash_with("q", 1, 12).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(once(), 1, service));
    assert_eq!(calls.next().await.ack().delivery_count(), 0);
    consumer.stop().await;
}

async fn a_message_that_is_running_at_every_crash_is_parked_too(world: &World) {
    let queues = ["q", "slow"];
    for queue in queues {
        world.with(Topology::new().work_queue(queue, &once())).await;
        world.send_numbers(queue, 1).await;
    }
    for crashes in 0..=3 {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let stack =
            ServiceBuilder::new().layer(ParkLayer::new().max_deliveries(3)).service(service);
        let consumers =
            queues.map(|queue| start(&broker, Consumer::new(&broker, queue), stack.clone()));
        if crashes == 3 {
            return world.wait_for_depth("slow.parked", 1).await;
        }
        calls.take(2).await;
        consumers.iter().for_each(|consumer| consumer.task.abort());
    }
}

async fn a_stuck_forward_takes_a_slot_of_an_ordered_consumer(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new()
        .layer(OrderByKeyLayer::new(|message| message.body().clone()))
        .service(handler(|| async { Outcome::reject("no") }));
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1).declare(false), stack);
    degraded_with(&Health::new(&broker), &["1 message is held", "no slot is left"]).await;
    assert_eq!(world.depth("q").await, 1);
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn what_waits_inside_the_stack_can_outlast_the_consumer_timeout() {
    let slow = handler(|| tokio::time::sleep(secs(20)));
    let ordered = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(slow.clone());
    let buffered = ServiceBuilder::new().buffer(100).concurrency_limit(1).service(slow);
    for stack in [ordered.boxed(), buffered.boxed()] {
        let world = World::memory();
        let memory = world.memory.clone().unwrap();
        memory.set_consumer_timeout(secs(1800));
        let broker = world.with_queue(&once()).await;
        world.send_numbers("q", 100).await;
        memory.start_recording();
        let _consumer = consume(&broker, stack);
        memory.settled().await;

        let timed_out = |entry: &Entry| {
            matches!(
                entry.event,
                BrokerEvent::ChannelClosed { cause: CloseCause::ConsumerTimeout, .. }
            )
        };
        assert!(memory.take_record().iter().any(timed_out));
        assert!(memory.messages("q.dlq").is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn load_shedding_keeps_a_shared_permit_that_is_inside_it() {
    let permits = Arc::new(Semaphore::new(1));
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q").queue("other")).await;
    let (service, mut calls) = scripted();
    let limited = ServiceBuilder::new()
        .layer(GlobalConcurrencyLimitLayer::with_semaphore(permits.clone()))
        .service(service);
    let _other = start(&broker, Consumer::new(&broker, "other"), limited.clone());
    world.send_numbers("other", 1).await;
    let running = calls.next().await;

    // What it sheds goes elsewhere, as it would if another replica took the deferred message.
    let sheds =
        ServiceBuilder::new().map_err(|error: BoxError| fatal(error)).load_shed().service(limited);
    let _consumer = consume(&broker, sheds);
    world.send_numbers("q", 1).await;
    world.wait_for_depth("q.dlq", 1).await;
    running.ack().settled().await;

    world.send_numbers("other", 1).await;
    assert!(tokio::time::timeout(secs(600), calls.next()).await.is_err());
    assert_eq!(permits.available_permits(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_drain_guard_keeps_a_shared_permit_that_is_inside_it() {
    let permits = Arc::new(Semaphore::new(1));
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    let stack = ServiceBuilder::new()
        .layer(ParkLayer::new().max_body_size(0))
        .layer(DrainGuardLayer::new())
        .layer(GlobalConcurrencyLimitLayer::with_semaphore(permits.clone()))
        .service(handler(|| async {}));
    let _consumer = consume(&broker, stack);
    world.send_numbers("q", 1).await;
    world.wait_for_depth("q.parked", 1).await;
    assert_eq!(permits.available_permits(), 0);
}

#[tokio::test(start_paused = true)]
async fn consumer_timeouts_use_up_the_delivery_limit_of_a_message_that_stays_stuck() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    memory.set_consumer_timeout(secs(1800));
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    memory.set_max_message_size(0);
    let _consumer = consume(&broker, handler(|| async { Outcome::reject("no") }));

    let began = tokio::time::Instant::now();
    memory.settled().await;
    assert_eq!(began.elapsed().as_secs() / 1800, 21);
    assert_eq!(memory.messages("q.dlq").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn narrowing_for_large_suspects_costs_them_a_return() {
    let world = World::memory();
    let queue = Queue::quorum("q").argument("x-delivery-limit", 3);
    world.with(Topology::new().work_queue(queue, &once())).await;
    world.send((0..24).map(|_| Outgoing::to_queue("q", vec![0_u8; 2 << 20]))).await;
    world.crash_with("q", 24, 3).await;
    let _consumer = consume(&world.connect(Shutdown::new()).await, never_ready());
    world.wait_for_depth("q.dlq", 24).await;
}
