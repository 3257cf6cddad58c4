//! Each exception that the guarantees list does happen, and no more than it says.

use tower::{ServiceBuilder, ServiceExt, limit::ConcurrencyLimit};
use tower_rabbitmq::{
    memory::{BrokerEvent, CloseCause, Entry},
    *,
};

use crate::support::*;

on_both!(
    a_deleted_queue_takes_its_messages,
    a_rung_that_was_accepted_as_lossy_drops_what_has_no_way_back,
    a_crash_dead_letters_what_is_held_under_a_delivery_limit_of_zero,
    an_ordered_consumer_never_parks_what_crashes_it_on_a_classic_queue,
    a_message_that_is_running_at_every_crash_is_parked_too,
    a_stuck_forward_takes_a_slot_of_an_ordered_consumer,
);

async fn a_deleted_queue_takes_its_messages(world: &World) {
    world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    world.delete_queue("q").await;
    world.with_queue(&once()).await;
    assert_eq!(world.depth("q").await + world.depth("q.dlq").await, 0);
}

async fn a_rung_that_was_accepted_as_lossy_drops_what_has_no_way_back(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(2)).rung_threshold(secs(1));
    let broker = world.with_queue(&policy).await;
    world.send_numbers("q", 1).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").accept_lossy_rungs(true);
    let consumer = start(&broker, consumer, full_stack(policy, 1, service));
    assert_eq!(calls.next().await.fail("no").settlement().await, settle::Settlement::Forwarded);
    consumer.stop().await;
    world.delete_exchange("acemq.retry").await;
    assert_eq!(world.depth("q.retry.2s.safe").await, 0);
    world.wait_for_depth("q.retry.2s", 0).await;
    assert_eq!(world.depth("q").await + world.depth("q.dlq").await, 0);
}

async fn a_crash_dead_letters_what_is_held_under_a_delivery_limit_of_zero(world: &World) {
    let queue = Queue::quorum("q").argument("x-delivery-limit", 0);
    let broker = world.with(Topology::new().work_queue(queue, &once())).await;
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, ConcurrencyLimit::new(handler(|| async {}), 0));
    world.wait_for_depth("q", 0).await;
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 1);

    let (service, mut calls) = scripted();
    let consumer = consume(&world.connect(Shutdown::new()).await, service);
    calls.next().await;
    consumer.task.abort();
    let dead = world.take_one("q.dlq").await;
    assert_eq!((dead.envelope().error(), dead.header("x-death").is_some()), (None, true));
}

async fn an_ordered_consumer_never_parks_what_crashes_it_on_a_classic_queue(world: &World) {
    world.with(Topology::new().queue(Queue::classic("q"))).await;
    world.send_numbers("q", 2).await;
    for _ in 0..20 {
        let (service, mut calls) = scripted();
        let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(service);
        let consumer = consume(&world.connect(Shutdown::new()).await, stack);
        assert_eq!(text(&calls.next().await.message), "0");
        consumer.task.abort();
        assert_eq!(world.resting_depth("q").await, 2);
    }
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
    let broker = world.with_foreign(Queue::quorum("q")).await;
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new()
        .layer(OrderByKeyLayer::new(|message| message.body().clone()))
        .service(handler(|| async { Outcome::reject("no") }));
    let consumer = start(&broker, unchecked(&broker, "q").prefetch(1), stack);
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
async fn consumer_timeouts_use_up_the_delivery_limit_of_a_message_that_no_queue_takes_a_copy_of() {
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
