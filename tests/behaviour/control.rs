//! A handle pauses, resizes and stops a consumer, and a consumer can stop by itself.

use std::sync::Arc;

use tokio::{sync::Semaphore, time::Instant};
use tower::{ServiceBuilder, ServiceExt, limit::GlobalConcurrencyLimitLayer};
use tower_rabbitmq::{
    control::{ConsumerHandle, ConsumerState},
    *,
};

use crate::support::*;

on_both!(
    a_pause_lets_handlers_finish_and_hands_back_what_waits,
    nothing_that_waits_inside_the_stack_starts_in_a_pause,
    a_consumer_that_starts_paused_is_ready_and_stays_paused_through_a_reconnect,
    where_a_cancel_would_do_harm_a_pause_only_starts_nothing,
    a_pause_keeps_the_order_of_what_waited_inside_the_stack,
    a_pause_shows_in_health_right_after_a_resize,
    a_stop_right_after_a_resize_closes_no_connection,
    a_stop_after_a_pause_leaves_no_ack_in_doubt,
    a_consumer_that_starts_paused_declares_its_deleted_queue_again,
    the_prefetch_changes_with_nothing_handed_back,
    a_stop_drains_the_whole_group_and_nothing_else,
    a_job_stops_when_nothing_is_prefetched_running_or_in_a_backoff,
    a_concurrency_limit_grows_and_shrinks,
);

fn steered(broker: &Broker, consumer: Consumer, stack: impl Stack) -> (ConsumerHandle, Running) {
    (consumer.handle(), start(broker, consumer, stack))
}

async fn wait_for_counts(handle: &ConsumerHandle, waiting: usize, running: usize) {
    let has_counts =
        async || (handle.status().waiting, handle.status().running) == (waiting, running);
    eventually(&format!("{waiting} wait and {running} run"), has_counts).await;
}

async fn a_pause_lets_handlers_finish_and_hands_back_what_waits(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 5).await;
    let (service, mut calls) = scripted();
    let (handle, consumer) =
        steered(&broker, Consumer::new(&broker, "q"), full_stack(once(), 1, service));
    let running = calls.next().await;
    wait_for_counts(&handle, 4, 1).await;
    assert_eq!(handle.status().state, ConsumerState::Consuming);

    handle.pause();
    world.wait_for_depth("q", 4).await;
    running.ack().settlement().await;
    let health = Health::new(&broker);
    degraded_with(&health, &[r#""q": paused by the application"#]).await;
    assert!(health.is_ready().await);
    assert_eq!((handle.status().state, world.resting_depth("q").await), (ConsumerState::Paused, 4));
    calls.assert_none();

    handle.resume();
    for _ in 0..4 {
        assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    }
    assert_eq!(health.report().await.status(), HealthStatus::Up);
    consumer.stop().await;
    assert_eq!(handle.status().state, ConsumerState::Stopped);
}

async fn nothing_that_waits_inside_the_stack_starts_in_a_pause(world: &World) {
    for is_buffered in [true, false] {
        let broker = world.with_queue(&once()).await;
        world.send_numbers("q", 3).await;
        let (service, mut calls) = scripted();
        let limited = ServiceBuilder::new().concurrency_limit(1).service(service);
        let stack = match is_buffered {
            true => ServiceBuilder::new().buffer(10).service(limited).boxed(),
            false => Router::new().fallback(limited).boxed(),
        };
        let (handle, consumer) = steered(&broker, Consumer::new(&broker, "q"), stack);
        let running = calls.next().await;
        wait_for_counts(&handle, 0, 3).await;

        handle.pause();
        running.ack();
        world.wait_for_depth("q", 2).await;
        calls.assert_none();
        consumer.stop().await;
        world.delete_queue("q").await;
    }
}

async fn a_consumer_that_starts_paused_is_ready_and_stays_paused_through_a_reconnect(
    world: &World,
) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q");
    consumer.handle().pause();
    let (handle, consumer) = steered(&broker, consumer, service);
    broker.subscribed().await.unwrap();
    let health = Health::new(&broker);
    assert!(health.is_ready().await);

    let mut events = broker.events();
    let cutting = async {
        loop {
            world.cut_connections().await;
            tokio::time::sleep(secs(1)).await;
        }
    };
    let is_cut = next_event(&mut events, |event| {
        matches!(event, Event::Disconnected { role: ConnectionRole::Consuming, .. })
    });
    tokio::select! { biased; _ = is_cut => {}, () = cutting => {} }
    degraded_with(&health, &["paused by the application"]).await;
    assert_eq!(world.status("q").await.map(|it| (it.messages, it.consumers)), Some((1, 0)));

    handle.resume();
    calls.next().await.ack();
    consumer.stop().await;
}

async fn where_a_cancel_would_do_harm_a_pause_only_starts_nothing(world: &World) {
    let cases = [
        (Queue::quorum("ordered"), "ordered", Some("ordered")),
        (Queue::quorum("single").single_active_consumer(), "single", Some("single active")),
        (Queue::classic("passing").auto_delete(), "passing", None),
        (Queue::classic("expiring").argument("x-expires", 60_000), "expiring", None),
        (Queue::classic("own").exclusive(), "own", None),
    ];
    for (queue, name, obstacle) in cases {
        let broker = world.with(Topology::new().queue(queue)).await;
        world.send_numbers(name, 3).await;
        let (service, mut calls) = scripted();
        let stack = match name {
            "ordered" => {
                ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(service).boxed()
            }
            _ => ServiceBuilder::new().concurrency_limit(1).service(service).boxed(),
        };
        let (handle, consumer) = steered(&broker, Consumer::new(&broker, name), stack);
        let running = calls.next().await;

        if let Some(obstacle) = obstacle {
            let refusal = handle.set_prefetch(5).unwrap_err();
            assert_eq!((refusal.kind(), handle.status().prefetch), (ErrorKind::Conflict, 100));
            assert!(refusal.to_string().contains(obstacle), "{refusal}");
        }
        handle.pause();
        running.ack().settlement().await;
        let health = Health::new(&broker);
        degraded_with(&health, &["paused by the application"]).await;
        let status = broker.queue_status(name).await.unwrap().unwrap();
        assert_eq!((status.messages, status.consumers), (0, 1));
        calls.assert_none();

        handle.resume();
        for number in ["1", "2"] {
            let message = calls.next().await.ack();
            assert_eq!((text(&message), message.redelivered()), (number, false));
        }
        assert_eq!(health.report().await.status(), HealthStatus::Up);
        consumer.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_of_a_week_uses_up_no_delivery_limit_of_an_ordered_consumer() {
    let world = World::memory();
    world.memory.as_ref().unwrap().set_consumer_timeout(secs(1800));
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 3).await;
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(service);
    let (handle, _consumer) = steered(&broker, Consumer::new(&broker, "q"), stack);
    let running = calls.next().await;
    handle.pause();
    running.ack();

    tokio::time::sleep(secs(7 * 24 * 3600)).await;
    handle.resume();
    for number in ["1", "2"] {
        let message = calls.next().await.ack();
        assert_eq!((text(&message), message.delivery_count()), (number, 1));
    }
}

async fn a_pause_keeps_the_order_of_what_waited_inside_the_stack(world: &World) {
    let broker =
        world.with(Topology::new().queue(Queue::quorum("q").single_active_consumer())).await;
    world.send_numbers("q", 8).await;
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let may_finish = Arc::new(Semaphore::new(0));
    let permits = may_finish.clone();
    // It is no `handler`, so only the guard can hold a message back.
    let own_service = tower::service_fn(move |message: Message| {
        let (started, permits) = (started.clone(), permits.clone());
        async move {
            started.send(text(&message).to_owned())?;
            permits.acquire().await?.forget();
            Ok::<_, BoxError>(())
        }
    });
    let stack = ServiceBuilder::new()
        .buffer(2)
        .concurrency_limit(1)
        .layer(DrainGuardLayer::new())
        .service(own_service);
    let (handle, consumer) = steered(&broker, Consumer::new(&broker, "q"), stack);
    assert_eq!(starts.recv().await.unwrap(), "0");
    wait_for_counts(&handle, 4, 4).await;

    handle.pause();
    may_finish.add_permits(8);
    wait_for_counts(&handle, 7, 0).await;
    assert!(starts.is_empty());
    handle.resume();
    for number in 1..8 {
        assert_eq!(starts.recv().await.unwrap(), number.to_string());
    }
    consumer.stop().await;
}

async fn a_stop_after_a_pause_leaves_no_ack_in_doubt(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 51).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(once(), 50, service);
    let (handle, _consumer) = steered(&broker, Consumer::new(&broker, "q"), stack);
    let mut running = calls.take(50).await;
    running.sort_by_key(|call| text(call).parse::<u8>().unwrap());
    wait_for_counts(&handle, 1, 50).await;
    handle.pause();
    world.wait_for_depth("q", 1).await;

    for call in running {
        call.ack().settlement().await;
    }
    assert!(!handle.stop().await.unwrap().in_doubt());
    assert_eq!(world.resting_depth("q").await, 1);
}

async fn a_pause_shows_in_health_right_after_a_resize(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (handle, consumer) = steered(&broker, Consumer::new(&broker, "q"), handler(|| async {}));
    broker.subscribed().await.unwrap();
    for prefetch in 1..10 {
        handle.set_prefetch(prefetch).unwrap();
        tokio::task::yield_now().await;
        handle.pause();
        world.resting_depth("q").await;
        assert!(Health::new(&broker).report().await.detail().contains("paused"));
        handle.resume();
    }
    consumer.stop().await;
}

async fn a_stop_right_after_a_resize_closes_no_connection(world: &World) {
    let broker = world.with_queue(&once()).await;
    let mut events = broker.events();
    for yields in 0..40 {
        let (handle, _consumer) =
            steered(&broker, Consumer::new(&broker, "q"), handler(|| async {}));
        broker.subscribed().await.unwrap();
        handle.set_prefetch(1).unwrap();
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        assert!(!handle.stop().await.unwrap().in_doubt());
    }
    assert!(futures_util::FutureExt::now_or_never(events.recv()).is_none());
}

async fn a_consumer_that_starts_paused_declares_its_deleted_queue_again(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = Consumer::new(&broker, "q");
    consumer.handle().pause();
    let (handle, consumer) = steered(&broker, consumer, handler(|| async {}));
    broker.subscribed().await.unwrap();
    world.delete_queue("q").await;
    handle.resume();
    eventually("it consumes", async || world.status("q").await.is_some_and(|it| it.consumers == 1))
        .await;
    consumer.stop().await;
}

async fn the_prefetch_changes_with_nothing_handed_back(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 30).await;
    let (service, mut calls) = scripted();
    let (handle, consumer) = steered(&broker, Consumer::new(&broker, "q").prefetch(2), service);
    let mut running = calls.take(2).await;

    handle.set_prefetch(5).unwrap();
    running.extend(calls.take(3).await);
    wait_for_counts(&handle, 2, 5).await;
    assert_eq!(running[0].source().prefetch(), 5);

    // A quorum queue takes back what is on its way to a subscription that ends. So the next resize comes
    // while the window is full: these two acks belong to the subscription before.
    running.drain(..2).for_each(|call| drop(call.ack()));
    running.extend(calls.take(2).await);
    handle.set_prefetch(0).unwrap();
    assert_eq!(handle.status().prefetch, 1);
    wait_for_counts(&handle, 1, 5).await;
    running.into_iter().for_each(|call| assert!(!call.ack().redelivered()));
    for left in (0..23).rev() {
        let call = calls.next().await;
        assert_eq!(world.depth("q").await, left);
        calls.assert_none();
        assert!(!call.ack().redelivered());
    }
    consumer.stop().await;
}

async fn a_stop_drains_the_whole_group_and_nothing_else(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("other")).await;
    world.send_numbers("q", 4).await;
    let (service, mut calls) = scripted();
    let other = start(&broker, Consumer::new(&broker, "other"), service.clone());
    let group = Consumer::new(&broker, "q").prefetch(1);
    let handle = group.handle();
    let group = tokio::spawn(run_group(&broker, group, 2, service));
    let running = calls.take(2).await;

    let finish = async {
        for call in running {
            call.source().shutdown().draining().await;
            assert_eq!(handle.status().state, ConsumerState::Draining);
            call.ack();
            eventually("it is counted", async || handle.status().running < 2).await;
        }
    };
    let (report, ()) = tokio::join!(handle.stop(), finish);
    assert_eq!(report.unwrap(), group.await.unwrap().unwrap());
    assert_eq!(world.resting_depth("q").await, 2);

    world.send_numbers("other", 1).await;
    calls.next().await.ack();
    assert!(Health::new(&broker).is_ready().await);
    other.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_handle_tells_of_a_consumer_that_failed_was_dropped_or_was_stopped_early() {
    let broker = World::memory().with_queue(&once()).await;
    let dropped = Consumer::new(&broker, "q").handle();
    assert_eq!(dropped.stop().await.unwrap(), Report::default());

    let early = Consumer::new(&broker, "q");
    let handle = early.handle();
    let (stopped, ran) = tokio::join!(handle.stop(), early.run(handler(|| async {})));
    assert_eq!(stopped.unwrap(), ran.unwrap());

    let (handle, _failed) =
        steered(&broker, Consumer::new(&broker, "missing"), handler(|| async {}));
    assert_eq!(handle.stopped().await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(handle.status().state, ConsumerState::Failed);
}

async fn a_job_stops_when_nothing_is_prefetched_running_or_in_a_backoff(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(1));
    for subscriptions in [1, 3] {
        let broker = world.with_queue(&policy).await;
        world.send_numbers("q", 30).await;
        let (acked, acks) = tokio::sync::mpsc::unbounded_channel();
        let service = handler(move |envelope: Envelope, Json(number): Json<u64>| async move {
            tokio::time::sleep(ms(if number == 0 { 1000 } else { 20 })).await;
            if number == 29 && envelope.attempt() == 1 {
                return Err("not yet");
            }
            acked.send(()).map_err(|_| "the test is over")
        });
        let job = Consumer::new(&broker, "q").stop_when_empty();
        let report = run_group(&broker, job, subscriptions, full_stack(policy.clone(), 1, service))
            .await
            .unwrap();
        assert_eq!((acks.len(), report.requeued(), world.resting_depth("q").await), (30, 0, 0));
        assert!(!broker.shutdown().is_triggered());
    }
}

#[tokio::test(start_paused = true)]
async fn idle_time_counts_from_the_last_message_and_not_in_a_pause() {
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    let job = Consumer::new(&broker, "q").stop_when_idle(secs(60));
    let (handle, _job) = steered(&broker, job, handler(|| async {}));
    handle.pause();
    tokio::time::sleep(secs(600)).await;
    handle.resume();
    tokio::time::sleep(secs(59)).await;
    world.send_numbers("q", 1).await;

    let sent = Instant::now();
    handle.stopped().await.unwrap();
    assert!((secs(60)..secs(61)).contains(&sent.elapsed()), "{:?}", sent.elapsed());
    assert_eq!(world.depth("q").await, 0);
}

async fn a_concurrency_limit_grows_and_shrinks(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 10).await;
    let permits = Arc::new(Semaphore::new(1));
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(GlobalConcurrencyLimitLayer::with_semaphore(permits.clone()))
        .service(service);
    let (handle, consumer) = steered(&broker, Consumer::new(&broker, "q"), stack);
    wait_for_counts(&handle, 9, 1).await;
    permits.add_permits(3);
    wait_for_counts(&handle, 6, 4).await;

    let finish = async { calls.take(4).await.into_iter().for_each(|call| drop(call.ack())) };
    let (taken, ()) = tokio::join!(biased; permits.acquire_many(3), finish);
    taken.unwrap().forget();
    for left in (0..6).rev() {
        wait_for_counts(&handle, left, 1).await;
        calls.next().await.ack();
    }
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_pause_shows_in_the_metrics_while_it_lasts() {
    let world = World::memory();
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    let (handle, consumer) = steered(&broker, Consumer::new(&broker, &queue), handler(|| async {}));
    let paused = || metric("acemq_consume_paused", &[&queue, "user"]);
    handle.pause();
    eventually("it shows", async || paused() == 1.0).await;
    consumer.stop().await;
    assert_eq!(paused(), 0.0);
}
