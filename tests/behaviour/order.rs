//! An order that was promised is kept through deploys, pauses and retries.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{ServiceBuilder, util::BoxCloneService};
use tower_rabbitmq::{control::ConsumerState, *};

use crate::support::*;

on_both!(
    clean_restarts_with_a_backlog_reorder_park_and_drop_nothing,
    clean_restarts_keep_order_on_a_queue_with_the_default_limit,
    a_message_that_crashes_is_still_parked_after_clean_restarts,
    a_single_active_consumer_hands_over_in_order_with_no_layer,
    a_single_active_consumer_that_is_unready_keeps_what_it_holds,
    a_second_replica_stands_by_on_a_queue_that_would_share,
    replicas_that_start_together_take_turns,
    a_replica_that_cannot_see_its_queue_stands_by,
    replicas_that_cannot_see_their_single_active_consumer_start_together,
    a_boxed_ordered_stack_is_refused_beside_another_consumer_and_works_alone,
    nothing_overtakes_a_retry_whose_layer_is_outside,
    nothing_overtakes_a_message_that_a_timeout_outside_has_dropped,
    a_timeout_outside_that_strikes_in_the_waits_does_not_begin_the_attempts_again,
    a_replica_that_starts_paused_keeps_no_other_waiting,
    a_replica_that_stands_by_outlasts_a_queue_that_is_made_again,
    a_second_replica_is_refused_where_standing_by_would_delete_the_queue,
    an_ordered_group_goes_on_after_a_lost_connection,
);

fn number(message: &Message) -> usize {
    text(message).parse().unwrap()
}

fn in_order(
    policy: RetryPolicy,
    service: Scripted,
) -> impl Stack<Response = Outcome, Error = BoxError> + Clone {
    ServiceBuilder::new()
        .layer(OrderByKeyLayer::new(|_: &Message| ()))
        .service(full_stack(policy, 10, service))
}

fn single() -> Topology {
    Topology::new().queue(Queue::quorum("q").single_active_consumer())
}

async fn ack_all(calls: &mut Calls, numbers: std::ops::Range<usize>) {
    for expected in numbers {
        assert_eq!(number(&calls.next().await.ack()), expected);
    }
}

/// Each life finishes one message, and hands back the rest of its prefetch.
async fn live_briefly(world: &World, lives: std::ops::Range<usize>, backlog: usize) {
    for life in lives {
        let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
        let consumer = consume(&broker, in_order(once(), service));
        let call = calls.next().await;
        world.wait_for_depth("q", (backlog - life).saturating_sub(100)).await;
        broker.shutdown().trigger();
        assert_eq!(number(&call.ack()), life);
        consumer.stop().await;
        world.resting_depth("q").await;
    }
}

async fn restart_and_finish(world: &World, restarts: usize) {
    world.send_numbers("q", 150).await;
    live_briefly(world, 0..restarts, 150).await;
    let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
    let consumer = consume(&broker, in_order(once(), service));
    ack_all(&mut calls, restarts..150).await;
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
    assert_eq!((world.depth("q.dlq").await, world.depth("q.parked").await), (0, 0));
}

async fn clean_restarts_with_a_backlog_reorder_park_and_drop_nothing(world: &World) {
    world.with(single()).await;
    restart_and_finish(world, 25).await;
}

async fn clean_restarts_keep_order_on_a_queue_with_the_default_limit(world: &World) {
    world.with_foreign(Queue::quorum("q").single_active_consumer()).await;
    restart_and_finish(world, 17).await;
}

async fn a_message_that_crashes_is_still_parked_after_clean_restarts(world: &World) {
    world.with(single()).await;
    world.send_numbers("q", 15).await;
    live_briefly(world, 0..12, 15).await;
    for crashes in 0.. {
        let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
        let consumer = consume(&broker, in_order(once(), service));
        let call = calls.next().await;
        if number(&call) != 12 {
            assert_eq!((crashes, number(&call.ack())), (10, 13));
            ack_all(&mut calls, 14..15).await;
            consumer.stop().await;
            break;
        }
        consumer.task.abort();
        world.resting_depth("q").await;
    }
    assert_eq!(number(&world.take_one("q.parked").await), 12);
}

async fn a_single_active_consumer_hands_over_in_order_with_no_layer(world: &World) {
    let (old, (service, mut calls)) = (world.with(single()).await, scripted());
    let new = world.connect(Shutdown::new()).await;
    let consumer = Consumer::new(&old, "q");
    let handle = consumer.handle();
    let leaving = start(&old, consumer, full_stack(once(), 1, service.clone()));
    old.subscribed().await.unwrap();
    let arriving = consume(&new, full_stack(once(), 1, service));
    new.subscribed().await.unwrap();
    world.send_numbers("q", 150).await;

    ack_all(&mut calls, 0..1).await;
    let running = calls.next().await;
    eventually("its prefetch is full", async || handle.status().waiting == 99).await;
    old.shutdown().trigger();
    eventually("it gives up what waits", async || handle.status().waiting == 0).await;
    assert_eq!(number(&running.ack()), 1);
    leaving.stop().await;
    ack_all(&mut calls, 2..150).await;
    arriving.stop().await;
}

async fn a_single_active_consumer_that_is_unready_keeps_what_it_holds(world: &World) {
    let (broker, (service, mut calls)) = (world.with(single()).await, scripted());
    world.send_numbers("q", 20).await;
    let permits = Arc::new(tokio::sync::Semaphore::new(0));
    let limit = tower::limit::GlobalConcurrencyLimitLayer::with_semaphore(permits.clone());
    let consumer = Consumer::new(&broker, "q").prefetch(10).pause_when_unready(ms(50));
    let handle = consumer.handle();
    let first =
        start(&broker, consumer, ServiceBuilder::new().layer(limit).service(service.clone()));
    broker.subscribed().await.unwrap();
    let other = world.connect(Shutdown::new()).await;
    let second = consume(&other, full_stack(once(), 1, service));
    other.subscribed().await.unwrap();

    eventually("it pauses", async || handle.status().state == ConsumerState::Unready).await;
    assert_eq!(handle.status().waiting, 10);
    permits.add_permits(1);
    ack_all(&mut calls, 0..20).await;
    first.stop().await;
    second.stop().await;
}

async fn hand_over_to_the_standby(world: &World, leaving: Running, calls: &mut Calls) {
    assert_eq!(world.status("q").await.unwrap().consumers, 1);

    world.send_numbers("q", 150).await;
    ack_all(calls, 0..20).await;
    let running = calls.next().await;
    leaving.broker.shutdown().trigger();
    running.ack();
    leaving.stop().await;
    ack_all(calls, 21..150).await;
}

async fn a_second_replica_stands_by_on_a_queue_that_would_share(world: &World) {
    let (old, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let new = world.connect(Shutdown::new()).await;
    let leaving = consume(&old, in_order(once(), service.clone()));
    old.subscribed().await.unwrap();
    let arriving = consume(&new, in_order(once(), service));
    new.subscribed().await.unwrap();
    assert!(Health::new(&new).is_ready().await);
    hand_over_to_the_standby(world, leaving, &mut calls).await;
    arriving.stop().await;
}

async fn replicas_that_start_together_take_turns(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 250).await;
    let brokers = [broker.clone(), broker, world.connect(Shutdown::new()).await];
    let replicas = brokers.each_ref().map(|it| consume(it, in_order(once(), service.clone())));
    ack_all(&mut calls, 0..250).await;
    assert_eq!(world.status("q").await.unwrap().consumers, 1);
    for replica in replicas {
        replica.stop().await;
    }
}

/// Its login may not ask whether the queue has a single active consumer.
async fn start_blind(world: &World, service: &Scripted) -> (Broker, Running) {
    world.refuse_access(tower_rabbitmq::memory::Access::Configure, "q").await;
    let broker = world.connect(Shutdown::new()).await;
    let consumer = Consumer::new(&broker, "q").declare(false);
    let running = start(&broker, consumer, in_order(once(), service.clone()));
    (broker, running)
}

async fn a_replica_that_cannot_see_its_queue_stands_by(world: &World) {
    let (_, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let (old, leaving) = start_blind(world, &service).await;
    old.subscribed().await.unwrap();
    let (new, arriving) = start_blind(world, &service).await;
    new.subscribed().await.unwrap();
    hand_over_to_the_standby(world, leaving, &mut calls).await;
    arriving.stop().await;
}

async fn replicas_that_cannot_see_their_single_active_consumer_start_together(world: &World) {
    let queue = Queue::quorum("q").single_active_consumer();
    world.with(Topology::new().work_queue(queue, &once())).await;
    world.send_numbers("q", 150).await;
    let (service, mut calls) = scripted();
    let replicas =
        futures_util::future::join_all([(); 3].map(|()| start_blind(world, &service))).await;
    ack_all(&mut calls, 0..150).await;
    eventually("one is left", async || world.status("q").await.unwrap().consumers == 1).await;
    for (_, replica) in replicas {
        replica.stop().await;
    }
}

async fn a_boxed_ordered_stack_is_refused_beside_another_consumer_and_works_alone(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let boxed = || BoxCloneService::new(in_order(once(), service.clone()));
    let alone = start(&broker, Consumer::new(&broker, "q").prefetch(1), boxed());
    world.send_numbers("q", 2).await;
    let running = calls.next().await;

    let other = world.connect(Shutdown::new()).await;
    let refusal = Consumer::new(&other, "q").run(boxed()).await.unwrap_err();
    assert!(refusal.to_string().contains("single active consumer"), "{refusal}");
    calls.assert_none();
    running.ack();
    ack_all(&mut calls, 1..2).await;
    alone.stop().await;
}

async fn nothing_overtakes_a_retry_whose_layer_is_outside(world: &World) {
    let (broker, (service, mut calls)) = (world.with(single()).await, scripted());
    world.send_numbers("q", 5).await;
    let ordered =
        ServiceBuilder::new().layer(OrderByKeyLayer::new(|_: &Message| ())).service(service);
    let consumer = consume(&broker, full_stack(RetryPolicy::fixed(3, ms(20)), 10, ordered));
    for attempt in 1..3 {
        let failed = calls.next().await.fail("not yet");
        assert_eq!((number(&failed), failed.envelope().attempt()), (0, attempt));
    }
    ack_all(&mut calls, 0..5).await;
    consumer.stop().await;
}

async fn nothing_overtakes_a_message_that_a_timeout_outside_has_dropped(world: &World) {
    let broker = world.with(single()).await;
    world.send_numbers("q", 20).await;
    let finished = Arc::new(Mutex::new(Vec::new()));
    let log = finished.clone();
    let slow = handler(move |message: Message| async move {
        tokio::time::sleep(ms(40)).await;
        log.lock().push(number(&message));
    });
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::fixed(20, ms(10))))
        .timeout(ms(150))
        .layer(OrderByKeyLayer::new(|_: &Message| ()))
        .service(slow);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(10), stack);
    eventually("all have run", async || finished.lock().len() == 20).await;
    assert_eq!(*finished.lock(), Vec::from_iter(0..20));
    consumer.stop().await;
}

async fn a_timeout_outside_that_strikes_in_the_waits_does_not_begin_the_attempts_again(
    world: &World,
) {
    let broker = world.with(single()).await;
    world.send_numbers("q", 2).await;
    let runs = Arc::new(Mutex::new(Vec::new()));
    let log = runs.clone();
    let failing = handler(move |message: Message| async move {
        log.lock().push((number(&message), message.envelope().attempt()));
        if number(&message) == 0 { Err("no") } else { Ok(()) }
    });
    let stack = ServiceBuilder::new()
        .timeout(ms(100))
        .layer(OrderByKeyLayer::new(|_: &Message| ()))
        .service(full_stack(RetryPolicy::fixed(3, ms(400)), 1, failing));
    let consumer = consume(&broker, stack);
    eventually("the second has run", async || runs.lock().len() >= 4).await;
    assert_eq!(*runs.lock(), [(0, 1), (0, 2), (0, 3), (1, 1)]);
    consumer.stop().await;
}

async fn a_replica_that_starts_paused_keeps_no_other_waiting(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let consumer = Consumer::new(&broker, "q");
    let handle = consumer.handle();
    handle.pause();
    let paused = start(&broker, consumer, in_order(once(), service.clone()));
    broker.subscribed().await.unwrap();
    let working = consume(&world.connect(Shutdown::new()).await, in_order(once(), service));
    world.send_numbers("q", 3).await;
    ack_all(&mut calls, 0..3).await;

    handle.resume();
    working.stop().await;
    world.send_numbers("q", 1).await;
    ack_all(&mut calls, 0..1).await;
    paused.stop().await;
}

async fn a_replica_that_stands_by_outlasts_a_queue_that_is_made_again(world: &World) {
    let (new, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let old = world.connect(Shutdown::new()).await;
    let leaving = consume(&old, in_order(once(), service.clone()));
    old.subscribed().await.unwrap();
    let standing_by = consume(&new, in_order(once(), service));
    new.subscribed().await.unwrap();

    world.delete_queue("q").await;
    leaving.stop().await;
    world.wait_for_depth("q", 0).await;
    world.send_numbers("q", 1).await;
    ack_all(&mut calls, 0..1).await;
    standing_by.stop().await;
}

async fn a_second_replica_is_refused_where_standing_by_would_delete_the_queue(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    let (service, _calls) = scripted();
    let first = consume(&broker, in_order(once(), service.clone()));
    broker.subscribed().await.unwrap();
    let other = world.connect(Shutdown::new()).await;
    let refusal = Consumer::new(&other, "q").run(in_order(once(), service)).await.unwrap_err();
    assert!(refusal.to_string().contains("auto-delete"), "{refusal}");
    first.stop().await;
}

async fn an_ordered_group_goes_on_after_a_lost_connection(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let task =
        tokio::spawn(run_group(&broker, Consumer::new(&broker, "q"), 3, in_order(once(), service)));
    let mut events = broker.events();
    for _ in 0..4 {
        world.send_numbers("q", 2).await;
        let orphan = calls.next().await;
        world.cut_connections().await;
        next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
        orphan.ack();
        let finishing = async { while number(&calls.next().await.ack()) == 0 {} };
        tokio::time::timeout(secs(120), finishing).await.expect("it waits for the orphan");
    }
    Running { broker, task }.stop().await;
}

#[tokio::test(start_paused = true)]
async fn waits_that_outlast_the_consumer_timeout_keep_their_attempts_and_their_order() {
    World::memory()
        .run(async |world| {
            let (broker, (service, mut calls)) = (world.with(single()).await, scripted());
            world.memory.as_ref().unwrap().set_consumer_timeout(secs(1800));
            world.send_numbers("q", 120).await;
            let consumer = consume(&broker, in_order(RetryPolicy::fixed(8, secs(5000)), service));
            let mut due = Instant::now();
            for attempt in 1..=8 {
                let failed = calls.next().await.fail("not yet");
                assert_eq!((number(&failed), failed.envelope().attempt()), (0, attempt));
                assert!(Instant::now() >= due);
                due = Instant::now() + secs(2500);
            }
            ack_all(&mut calls, 1..120).await;
            consumer.stop().await;
            assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 8);
            assert_eq!(world.depth("q.parked").await, 0);
        })
        .await;
}
