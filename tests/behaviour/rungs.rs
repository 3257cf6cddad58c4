//! A message that waits is as safe as one in its queue, holds up no other, and comes back on time.

use std::collections::BTreeSet;

use tokio::time::Instant;
use tower_rabbitmq::{memory::Access, settle::Settlement, slip::Pipeline, *};

use crate::support::*;

on_both!(
    retries_wait_beside_a_rung_that_would_drop_them,
    a_consumer_that_may_not_declare_refuses_rungs_that_would_drop_retries,
    a_copy_keeps_its_routing_key_for_an_operators_dead_letter_exchange,
    long_waits_hold_up_no_other_message,
    a_wait_that_the_handler_asked_for_outlasts_a_restart,
    a_header_makes_the_consumer_declare_nothing,
    a_priority_is_back_after_its_rung,
    urgent_retries_hold_up_no_ordinary_ones,
);

fn on_a_rung(wait: u64) -> RetryPolicy {
    RetryPolicy::fixed(2, secs(wait)).rung_threshold(secs(1))
}

fn classic_rung(name: &str, millis: i32) -> Queue {
    Queue::classic(name)
        .argument("x-message-ttl", millis)
        .argument("x-dead-letter-exchange", "acemq.retry")
        .argument("x-dead-letter-routing-key", "q")
}

async fn fail_all(calls: &mut Calls, count: usize) {
    for call in calls.take(count).await {
        assert_eq!(call.fail("no").settlement().await, Settlement::Forwarded);
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_lost_when_its_wait_ends_while_the_broker_is_down() {
    let policy = on_a_rung(60);
    let settings = Settings::from_vars([
        ("ACEMQ_TOPOLOGY__QUEUES", r#"[{"name": "q", "dead_letter": true}]"#),
        ("ACEMQ_CONSUMER__RETRY__ENABLED", "true"),
        ("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "60"),
    ]);
    for (topology, queue) in [
        (Topology::new().work_queue("q", &policy), "q"),
        (Topology::new().pipeline(&Pipeline::new("p", ["a"]).unwrap(), &policy), "p.a"),
        (settings.unwrap().topology(), "q"),
        (Topology::new().queue("q"), "q"),
        (Topology::new().queue(Queue::quorum("q").as_written()), "q"),
    ] {
        for is_own in [true, false] {
            let world = World::memory();
            let memory = world.memory.clone().unwrap();
            let declaring = world.with(topology.clone()).await;
            let broker = if is_own { declaring } else { world.connect(Shutdown::new()).await };
            world.send_numbers(queue, 50).await;
            let (service, mut calls) = scripted();
            let stack = full_stack(policy.clone(), 50, service);
            let _consumer = start(&broker, Consumer::new(&broker, queue), stack);
            fail_all(&mut calls, 50).await;

            memory.stop();
            tokio::time::advance(secs(90)).await;
            memory.start();
            let back = tokio::time::timeout(secs(60), calls.take(50)).await;
            assert!(back.is_ok(), "{topology}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_lost_to_a_full_classic_queue() {
    let world = World::memory();
    let broker = world.with(Topology::new().work_queue(capped("q", 5), &on_a_rung(60))).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(on_a_rung(60), 10, service));
    broker.subscribed().await.unwrap();
    world.send_numbers("q", 10).await;
    fail_all(&mut calls, 10).await;
    consumer.stop().await;
    world.wait_for_depth_within(secs(61), "q", 5).await;

    let (service, mut calls) = scripted();
    let _consumer = consume(&world.connect(Shutdown::new()).await, service);
    tokio::time::timeout(secs(600), calls.take(10)).await.expect("some were dropped");
}

async fn retries_wait_beside_a_rung_that_would_drop_them(world: &World) {
    let at_most_once = classic_rung("q.retry.1h", 3_600_000).argument("x-queue-type", "quorum");
    for rung in [classic_rung("q.retry.1h", 3_600_000), at_most_once] {
        world.with_foreign(rung).await;
        let broker = world.with(Topology::new().queue("q")).await;
        world.send_numbers("q", 1).await;
        let (service, mut calls) = scripted();
        let consumer = consume(&broker, full_stack(on_a_rung(3600), 1, service));
        fail_all(&mut calls, 1).await;
        consumer.stop().await;
        assert_eq!((world.depth("q.retry.1h").await, world.depth("q.retry.1h.safe").await), (0, 1));
        world.delete_queue("q.retry.1h").await;
        world.delete_queue("q.retry.1h.safe").await;
    }
}

async fn a_consumer_that_may_not_declare_refuses_rungs_that_would_drop_retries(world: &World) {
    let policy = on_a_rung(3600);
    world
        .with(Topology::new().work_queue("q", &once()).exchange(Exchange::direct("acemq.retry")))
        .await;
    world.with_foreign(classic_rung("q.retry.1h", 3_600_000)).await;
    for may_look in [true, false] {
        if !may_look {
            world.refuse_access(Access::Configure, "q.retry.1h").await;
        }
        let broker = world.connect(Shutdown::new()).await;
        let consumer = Consumer::new(&broker, "q").declare(false).rungs(&policy);
        let refusal = tokio::select! {
            biased;
            ended = consumer.run(handler(|| async {})) => ended.unwrap_err().to_string(),
            Ok(()) = broker.subscribed() => panic!("it has started"),
        };
        assert!(refusal.contains("accept_lossy_rungs"), "{refusal}");
    }

    // One that was not told of its rungs finds out at the first retry.
    world.send_numbers("q", 1).await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(policy, 1, service);
    let consumer = start(&broker, Consumer::new(&broker, "q").declare(false), stack.clone());
    calls.next().await.fail("no");
    degraded_with(&Health::new(&broker), &["accept_lossy_rungs"]).await;
    consumer.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.retry.1h").await), (1, 0));

    let broker = world.connect(Shutdown::new()).await;
    let consumer =
        start(&broker, Consumer::new(&broker, "q").declare(false).accept_lossy_rungs(true), stack);
    fail_all(&mut calls, 1).await;
    consumer.stop().await;
    assert_eq!(world.depth("q.retry.1h").await, 1);
}

async fn a_copy_keeps_its_routing_key_for_an_operators_dead_letter_exchange(world: &World) {
    let operators = Topology::new()
        .exchange(Exchange::topic("dead"))
        .queue(Queue::classic("expired"))
        .bind("expired", "dead", "order.*");
    world.with(operators).await;
    let queue = Queue::quorum("q")
        .argument("x-dead-letter-exchange", "dead")
        .argument("x-message-ttl", 2000);
    world.with(Topology::new().queue(queue.as_written()).bind("q", "amq.topic", "#")).await;

    for policy in [on_a_rung(1), RetryPolicy::fixed(2, ms(1))] {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let consumer = Consumer::new(&broker, "q");
        let handle = consumer.handle();
        let consumer = start(&broker, consumer, full_stack(policy, 1, service));
        broker.subscribed().await.unwrap();
        world.send([Outgoing::to_exchange("amq.topic", "order.placed", "body")]).await;
        let call = calls.next().await;
        handle.pause();
        call.fail("no").settlement().await;
        assert_eq!(world.take_one("expired").await.envelope().attempt(), 2);
        consumer.stop().await;
    }

    let broker = world.connect(Shutdown::new()).await;
    let consumer = consume(&broker, handler(|| async { Outcome::park("what") }));
    broker.subscribed().await.unwrap();
    world.send([Outgoing::to_exchange("amq.topic", "order.placed", "body")]).await;
    world.wait_for_depth("q.parked", 1).await;
    consumer.stop().await;
    replay::Failures::of(world.observer().await, "q")
        .risk_delivery_limit(true)
        .replay()
        .await
        .unwrap();
    assert_eq!(world.take_one("expired").await.envelope().replay_count(), 1);
}

async fn long_waits_hold_up_no_other_message(world: &World) {
    let policy = RetryPolicy::exponential(3, secs(1));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    world.send_numbers("q", 100).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 100, service));
    let asked = Instant::now();
    for (number, call) in calls.take(100).await.into_iter().enumerate() {
        match number % 2 {
            0 => call.fail(retry_after("busy", secs(3600))),
            _ => call.answer(Outcome::defer().with_delay(secs(3600))),
        };
    }
    world.wait_for_depth("q.retry.1h", 100).await;
    world.send([Outgoing::to_queue("q", "good")]).await;
    assert_eq!(text(&calls.next().await.ack()), "good");

    if world.is_paused() {
        calls.take(100).await.into_iter().for_each(|call| drop(call.ack()));
        assert_eq!(asked.elapsed().as_secs(), 3600);
    }
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn any_long_wait_leaves_the_process_and_ends_within_a_tenth_of_its_time() {
    for wait in [30, 45, 100, 17 * 60, 5000, 86_399, 40 * 86_400].map(secs) {
        let world = World::memory();
        let broker = world.with(Topology::new().queue("q")).await;
        world.send_numbers("q", 1).await;
        let (service, mut calls) = scripted();
        let _consumer = consume(&broker, service);
        calls.next().await.answer(Outcome::defer().with_delay(wait));
        let asked = Instant::now();
        world.memory.as_ref().unwrap().idle().await;
        assert!(asked.elapsed() < secs(1), "{wait:?} was spent in the process");
        calls.next().await.ack();
        assert!(
            (wait..=wait + wait / 10).contains(&asked.elapsed()),
            "{wait:?}: {:?}",
            asked.elapsed()
        );
    }
}

async fn a_wait_that_the_handler_asked_for_outlasts_a_restart(world: &World) {
    let policy = RetryPolicy::fixed(5, secs(20));
    let wait = secs(3);
    let asks = [
        (Some(Outcome::retry("busy").with_delay(wait)), 2),
        (Some(Outcome::defer().with_delay(wait)), 1),
        (None, 1),
    ];
    for (asked, attempt) in asks {
        let broker = world.with_queue(&policy).await;
        world.send_numbers("q", 1).await;
        let (service, mut calls) = scripted();
        let stack = full_stack(policy.clone(), 1, service);
        let consumer = consume(&broker, stack.clone());
        let call = calls.next().await;
        let since = Instant::now();
        call.answer(asked.clone().unwrap_or(Outcome::retry("the policy's own wait")));
        consumer.stop().await;

        let consumer = consume(&world.connect(Shutdown::new()).await, stack);
        assert_eq!(calls.next().await.ack().envelope().attempt(), attempt);
        // The time in a header is in whole milliseconds.
        assert!(asked.is_none() || since.elapsed() + ms(1) >= wait, "{:?}", since.elapsed());
        consumer.stop().await;
    }
}

async fn a_header_makes_the_consumer_declare_nothing(world: &World) {
    let broker = world.with_queue(&once()).await;
    let due = tower_rabbitmq_layers::format::epoch_millis(format::now() + secs(7200));
    let early = |rung: Option<i32>| {
        let mut properties = Properties::default();
        properties.headers.insert("tower-rabbitmq-not-before", due);
        properties.headers.insert("tower-rabbitmq-due-on", "q");
        rung.map(|seconds| properties.headers.insert("tower-rabbitmq-rung", seconds * 1000));
        Outgoing::raw("", "q", properties, "body")
    };
    world.send((31..=35).map(Some).chain([None]).map(early)).await;
    let consumer = consume(&broker, handler(|| async { panic!("it is not due") as () }));
    let status = Health::new(&broker);
    tokio::select! {
        _ = degraded_with(&status, &["1 message is held"]) => {}
        () = world.wait_for_depth("q.retry.31s", 1) => {}
    }
    consumer.stop().await;
    for rung in ["31s", "32s", "33s", "34s", "35s", "1h", "10m"] {
        for name in [format!("q.retry.{rung}"), format!("q.retry.{rung}.safe")] {
            assert_eq!(world.status(&name).await, None, "{name}");
        }
    }
}

async fn a_priority_is_back_after_its_rung(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    world.send([Outgoing::to_queue("q", "urgent").priority(9)]).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 1, service));
    calls.next().await.fail("no");
    assert_eq!(calls.next().await.fail("no").properties().priority, Some(9));
    assert_eq!(world.take_one("q.dlq").await.properties().priority, Some(9));
    consumer.stop().await;
}

/// An ordinary retry must be back before an urgent one that began its wait later.
async fn urgent_retries_hold_up_no_ordinary_ones(world: &World) {
    let policy = on_a_rung(2);
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q");
    let consumer = start(&broker, consumer, full_stack(policy, 100, service));
    world.send_numbers("q", 10).await;
    fail_all(&mut calls, 10).await;
    let mut ordinary = BTreeSet::new();
    let mut next_urgent = tokio::time::interval_at(Instant::now() + ms(700), ms(700));
    while ordinary.len() < 10 {
        tokio::select! {
            call = calls.next() => match (text(&call), call.attempt()) {
                ("urgent", 1) => drop(call.fail("no")),
                ("urgent", _) => panic!("only {} ordinary retries came before it", ordinary.len()),
                _ => drop(ordinary.insert(text(&call.ack()).to_owned())),
            },
            _ = next_urgent.tick() => world.send([Outgoing::to_queue("q", "urgent").priority(9)]).await,
        }
    }
    consumer.task.abort();
}

#[tokio::test(start_paused = true)]
async fn retries_go_on_while_the_brokers_metadata_cannot_be_written() {
    let world = World::memory();
    let broker = world.with(Topology::new().replicated_work_queue("q", &on_a_rung(1))).await;
    let (service, mut calls) = scripted();
    let mut events = broker.events();
    let _consumer = consume(&broker, full_stack(on_a_rung(1), 1, service));
    broker.subscribed().await.unwrap();
    world.memory.as_ref().unwrap().stall_metadata(true);
    let retrying = async {
        for _ in 0..200 {
            world.send_numbers("q", 1).await;
            calls.next().await.fail("no");
            assert_eq!(calls.next().await.ack().envelope().attempt(), 2);
        }
    };
    let is_consuming = |event: &Event| {
        matches!(event, Event::Disconnected { role: ConnectionRole::Consuming, .. })
    };
    tokio::select! {
        biased;
        lost = next_event(&mut events, is_consuming) => panic!("{lost:?}"),
        () = retrying => {}
    }
}
