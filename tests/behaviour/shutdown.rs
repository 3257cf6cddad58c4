use tokio::time::Instant;
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_running_handler_finishes_and_is_acked,
    a_hundred_handlers_that_finish_together_are_not_redelivered,
    what_never_started_goes_back_at_the_same_attempt,
    a_short_backoff_is_handed_back_at_once,
    a_short_backoff_can_be_waited_out,
    what_goes_back_in_the_instant_of_the_trigger_is_reported,
    a_long_wait_is_on_a_rung_and_holds_nothing,
    ten_stuck_consumers_take_one_bound,
    one_consumer_can_have_a_shorter_bound,
    a_reject_within_the_grace_is_filed_and_a_plain_error_is_not,
    a_consumer_that_fails_drains_the_others,
    a_consumer_can_fail_alone,
    a_failed_task_drains_a_group_and_its_error_is_returned,
    the_guard_can_interrupt,
    a_guard_holds_the_broker_open,
    dropping_run_aborts_handlers_and_returns_their_messages,
);

async fn a_running_handler_finishes_and_is_acked(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let slow = handler(|State(shutdown): State<Shutdown>| async move {
        tokio::time::sleep(ms(200)).await;
        shutdown.trigger();
        tokio::time::sleep(ms(700)).await;
    });
    let consumer = consume(&broker, slow.with_state(broker.shutdown().clone()));

    broker.shutdown().draining().await;
    let start = Instant::now();
    let report = consumer.stop().await;

    assert_eq!((report.finished(), report.requeued(), report.stranded()), (true, 0, 0));
    assert!(!world.is_paused() || start.elapsed() == ms(700), "{:?}", start.elapsed());
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn a_hundred_handlers_that_finish_together_are_not_redelivered(world: &World) {
    world.with(Topology::new().queue("q").queue("noise")).await;
    for round in 0..4 {
        let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
        world.send_numbers("q", 100).await;
        let consumer = consume(&broker, service);
        let mut running = calls.take(100).await;
        broker.shutdown().trigger();

        // Every other round, requeues lie between the acks, so that no frame can settle two.
        let requeued = if round % 2 == 0 { 0 } else { 50 };
        let finish = async {
            running.reverse();
            for (index, call) in running.into_iter().enumerate() {
                call.answer(if requeued > 0 && index % 2 == 0 {
                    Outcome::requeue()
                } else {
                    Outcome::ack()
                });
            }
            consumer.stop().await
        };
        let noise = world.send((0..100).map(|_| Outgoing::to_queue("noise", vec![0; 60_000])));
        tokio::join!(biased; noise, finish);

        assert_eq!(world.resting_depth("q").await, requeued);
        world.take("q", requeued).await;
    }
}

async fn what_never_started_goes_back_at_the_same_attempt(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 10).await;
    let consumer =
        start(&broker, Consumer::new(&broker, "q").prefetch(10), full_stack(once(), 1, service));
    let first = calls.next().await;
    world.wait_for_depth("q", 0).await;

    broker.shutdown().trigger();
    world.wait_for_depth("q", 9).await;
    first.ack();
    let report = consumer.stop().await;

    calls.assert_none();
    assert_eq!((report.requeued(), report.stranded()), (9, 0));
    let back: Vec<_> = world
        .take("q", 9)
        .await
        .iter()
        .map(|it| (text(it).to_owned(), it.envelope().attempt()))
        .collect();
    assert_eq!(back, (1..10).map(|number| (number.to_string(), 1)).collect::<Vec<_>>());
    assert_eq!(world.depth("q.dlq").await, 0);
}

/// The attempt of a message that fails once and meets the shutdown in its wait.
async fn attempt_after_shutdown_in(
    world: &World,
    policy: RetryPolicy,
    wait_out: bool,
) -> (u32, std::time::Duration) {
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 1).await;
    let (decided, mut decision) = tokio::sync::mpsc::unbounded_channel();
    let announce = move |outcome: Outcome| {
        decided.send(()).unwrap();
        outcome
    };
    let stack = ServiceBuilder::new()
        .map_response(announce)
        .layer(RetryRungLayer::new(policy))
        .service(service);
    let consumer = start(&broker, Consumer::new(&broker, "q").wait_out_backoff(wait_out), stack);
    calls.next().await.fail("later");
    decision.recv().await;

    let start = Instant::now();
    consumer.stop().await;
    let took = start.elapsed();
    calls.assert_none();
    (world.take_one("q").await.envelope().attempt(), took)
}

async fn a_short_backoff_is_handed_back_at_once(world: &World) {
    let (attempt, took) =
        attempt_after_shutdown_in(world, RetryPolicy::fixed(3, secs(15)), false).await;
    assert_eq!(attempt, 1);
    assert!(!world.is_paused() || took.is_zero());
}

async fn a_short_backoff_can_be_waited_out(world: &World) {
    let (attempt, took) =
        attempt_after_shutdown_in(world, RetryPolicy::fixed(3, secs(2)), true).await;
    assert_eq!(attempt, 2);
    assert!(!world.is_paused() || took == secs(2));
}

async fn a_long_wait_is_on_a_rung_and_holds_nothing(world: &World) {
    let policy = RetryPolicy::fixed(3, secs(3600));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 2).await;
    let consumer =
        start(&broker, Consumer::new(&broker, "q").prefetch(1), full_stack(policy, 1, service));
    calls.next().await.fail("much later");
    assert_eq!(text(&calls.next().await.ack()), "1");

    assert_eq!(consumer.stop().await.requeued(), 0);
    assert_eq!(world.resting_depth("q").await, 0);
    assert_eq!(world.take_one("q.retry.1h.safe").await.envelope().attempt(), 2);
}

async fn ten_stuck_consumers_take_one_bound(world: &World) {
    let broker = world.connect(Shutdown::builder().bound(secs(1)).build()).await;
    let (queues, (service, mut calls)) =
        ((0..10).map(|index| format!("q{index}")).collect::<Vec<_>>(), scripted());
    let mut supervisor = Supervisor::new(&broker);
    for queue in &queues {
        broker.declare(Topology::new().queue(Queue::classic(queue))).await.unwrap();
        world.send_numbers(queue, 2).await;
        supervisor = supervisor.consumer(Consumer::new(&broker, queue), service.clone());
    }
    let supervisor = tokio::spawn(supervisor.run());
    let mut stuck = calls.take(20).await;

    let start = Instant::now();
    broker.shutdown().trigger();
    let error = supervisor.await.unwrap().unwrap_err();

    assert!(!world.is_paused() || start.elapsed() == ms(1500));
    assert_eq!((error.kind(), error.report().unwrap().stranded()), (ErrorKind::DrainCutShort, 20));
    assert!(error.to_string().contains(r#""q7" cut short, 0 requeued, 2 stranded"#), "{error}");
    stuck[0].aborted().await;
    assert!(
        world
            .take("q7", 2)
            .await
            .iter()
            .all(|message| message.redelivered() && message.envelope().attempt() == 1)
    );
    assert_eq!(broker.blocked(), Blocked::Unknown);
    assert!(
        world.memory.iter().all(|memory| memory.connections() == 2),
        "only the observer's are left"
    );
}

async fn one_consumer_can_have_a_shorter_bound(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = start(&broker, Consumer::new(&broker, "q").drain_bound(ms(100)), service);
    let _stuck = calls.next().await;
    assert_eq!(consumer.end().await.unwrap_err().report().unwrap().stranded(), 1);
    assert!(!broker.shutdown().is_cancelled());
}

async fn what_goes_back_in_the_instant_of_the_trigger_is_reported(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(25));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    // The consumer itself calls this layer, so it is in the middle of its work at the trigger.
    let shutdown = broker.shutdown().clone();
    let stops = ServiceBuilder::new().map_request(move |message: Message| {
        if text(&message) == "stop" {
            shutdown.trigger();
        }
        message
    });
    let consumer = Consumer::new(&broker, "q");
    let handle = consumer.handle();
    let consumer = start(&broker, consumer, stops.service(full_stack(policy, 2, service)));
    world.send_numbers("q", 1).await;
    calls.next().await.fail("later");
    eventually("the first waits", async || handle.status().settling == 1).await;

    world.send([Outgoing::to_queue("q", "stop")]).await;
    broker.shutdown().draining().await;
    assert_eq!(consumer.stop().await.requeued(), 2);
    assert_eq!(world.resting_depth("q").await, 2);
}

async fn a_reject_within_the_grace_is_filed_and_a_plain_error_is_not(world: &World) {
    world.with_queue(&once()).await;
    let (broker, (service, mut calls)) =
        (world.connect(Shutdown::builder().bound(ms(100)).build()).await, scripted());
    world.send_numbers("q", 2).await;
    let consumer = consume(&broker, full_stack(once(), 2, service));
    let (first, second) = (calls.next().await, calls.next().await);

    broker.shutdown().trigger();
    broker.shutdown().cancelled().await;
    first.answer(Outcome::reject("half done"));
    second.fail("interrupted");

    assert_eq!(consumer.stop().await.requeued(), 1);
    assert_eq!(
        world.take_one("q.dlq").await.envelope().error(),
        Some("the handler rejected it: half done")
    );
    assert_eq!(world.take_one("q").await.envelope().attempt(), 1);
}

async fn a_consumer_that_fails_drains_the_others(world: &World) {
    let (broker, (service, mut calls)) =
        (world.with(Topology::new().queue("q").queue("broken")).await, scripted());
    world.send_numbers("q", 1).await;
    let supervisor = Supervisor::new(&broker).consumer(Consumer::new(&broker, "q"), service);
    let supervisor =
        tokio::spawn(supervisor.consumer(Consumer::new(&broker, "broken"), POOL_CLOSED).run());
    let running = calls.next().await;

    world.send_numbers("broken", 1).await;
    broker.shutdown().draining().await;
    running.ack();

    let error = supervisor.await.unwrap().unwrap_err();
    assert_eq!(error.to_string(), r#"the service of "broken" failed: the pool is closed"#);
    assert!(error.report().unwrap().finished());
    assert_eq!((world.resting_depth("q").await, world.resting_depth("broken").await), (0, 1));
}

async fn a_consumer_can_fail_alone(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let error =
        Consumer::new(&broker, "q").shutdown_on_failure(false).run(POOL_CLOSED).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Service);
    assert!(!broker.shutdown().is_triggered());
    assert!(Health::new(&broker).report().await.detail().contains("stopped: the service"));
}

async fn a_failed_task_drains_a_group_and_its_error_is_returned(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 10).await;
    let (fail, failure) = tokio::sync::oneshot::channel::<&str>();
    let supervisor = Supervisor::new(&broker)
        .group(Consumer::new(&broker, "q").prefetch(2), 3, service)
        .task("early", async { Ok::<_, BoxError>(()) })
        .task("http", async { Err(failure.await.unwrap()) });
    let supervisor = tokio::spawn(supervisor.run());
    let running = calls.take(6).await;
    assert_eq!(world.status("q").await.map(|it| (it.consumers, it.messages)), Some((3, 4)));

    fail.send("address in use").unwrap();
    broker.shutdown().draining().await;
    running.into_iter().for_each(|call| drop(call.ack()));

    let error = supervisor.await.unwrap().unwrap_err();
    assert_eq!(error.to_string(), r#"the task "http" failed: address in use"#);
    assert_eq!(error.report().unwrap().queues().len(), 1);
    assert_eq!(world.resting_depth("q").await, 4);
}

async fn the_guard_can_interrupt(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(
        &broker,
        ServiceBuilder::new().layer(DrainGuardLayer::new().interrupt(true)).service(service),
    );
    let mut long = calls.next().await;
    assert_eq!(consumer.stop().await.requeued(), 1);
    long.aborted().await;
    assert_eq!(world.resting_depth("q").await, 1);
}

async fn a_guard_holds_the_broker_open(world: &World) {
    let broker = world.with_queue(&once()).await;
    let guard = broker.shutdown().hold();
    let last_words = async {
        broker.shutdown().draining().await;
        for _ in 0..20 {
            broker.publisher().send(Outgoing::to_queue("q", "bye")).await.unwrap();
            tokio::task::yield_now().await;
        }
        drop(guard);
    };
    tokio::join!(broker.close(), last_words).0.unwrap();
    let late = broker.publisher().send(Outgoing::to_queue("q", "late")).await;
    assert_eq!(late.unwrap_err().kind(), PublishErrorKind::NotSent);
    assert_eq!(world.depth("q").await, 20);
}

async fn dropping_run_aborts_handlers_and_returns_their_messages(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 3).await;
    let consumer = consume(&broker, service);
    let mut running = calls.take(3).await;
    consumer.task.abort();
    running[2].aborted().await;
    world.wait_for_depth("q", 3).await;
}

#[test]
fn the_drain_has_begun_for_each_of_two_callers_that_trigger_at_once() {
    let tokens: Vec<_> = (0..2000).map(|_| Shutdown::new()).collect();
    let trigger_all = || {
        let has_not_begun = |token: &&Shutdown| {
            token.trigger();
            !token.is_draining()
        };
        tokens.iter().filter(has_not_begun).count()
    };
    std::thread::scope(|threads| {
        let callers = [threads.spawn(trigger_all), threads.spawn(trigger_all)];
        assert_eq!(callers.map(|caller| caller.join().unwrap()), [0, 0]);
    });
}
