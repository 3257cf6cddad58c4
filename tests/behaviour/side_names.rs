//! Side queues under other names, dead-lettering left to the queue, and temporary queues.

use reqwest::Method;
use serde_json::json;
use tower_rabbitmq::{topology::SideNames, *};

use crate::support::*;

on_both!(
    every_side_queue_and_exchange_can_be_named,
    a_queue_cannot_be_its_own_side_queue,
    a_rung_of_another_queue_is_not_used,
    a_retried_message_is_rejected_under_its_own_key_if_the_consumer_may_declare,
    rejected_failures_go_where_the_queue_sends_them,
    a_rejected_failure_is_dropped_by_a_queue_with_no_dead_letter_exchange,
    each_process_gets_a_broadcast_on_a_queue_that_goes_with_it,
    a_temporary_queue_keeps_its_messages_through_a_reconnect,
    a_temporary_queue_can_share_a_dead_letter_queue,
);

fn on_a_rung() -> RetryPolicy {
    RetryPolicy::fixed(2, ms(200)).rung_threshold(ms(100))
}

async fn queues_of(world: &World) -> Vec<String> {
    if let Some(memory) = &world.memory {
        return memory.queues();
    }
    let listed =
        world.manage(Method::GET, "queues/$?columns=name&disable_stats=true", json!({})).await;
    let mut names: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap().to_owned())
        .collect();
    names.sort();
    names
}

async fn every_side_queue_and_exchange_can_be_named(world: &World) {
    for (exchange, is_declared_here) in [("ours", true), ("", true), ("ours", false)] {
        let names = SideNames::new()
            .dead_letter_queue("failed")
            .parked_queue("skipped")
            .rung_prefix("wait-")
            .dead_letter_exchange(exchange)
            .retry_exchange(exchange);
        let queue = Queue::quorum("q").side_names(names.clone());
        let mut broker = world.with(Topology::new().work_queue(queue, &on_a_rung())).await;
        let mut consumer = Consumer::new(&broker, "q");
        if !is_declared_here {
            broker = world.connect(Shutdown::new()).await;
            consumer =
                Consumer::new(&broker, "q").side_names(names).declare(false).rungs(&on_a_rung());
        }
        consumer.check().await.unwrap();
        let (service, mut calls) = scripted();
        let consumer = start(&broker, consumer, full_stack(on_a_rung(), 1, service));

        world.send_numbers("q", 1).await;
        calls.next().await.fail("no");
        assert!(calls.next().await.fail("no").header("x-death").is_some());
        assert_eq!(
            world.take_one("failed").await.envelope().error(),
            Some("exhausted 2 attempts: no")
        );
        world.send_numbers("q", 1).await;
        calls.next().await.answer(Outcome::park("unreadable"));
        world.take_one("skipped").await;
        consumer.stop().await;

        let queues = queues_of(world).await;
        assert_eq!(queues, ["failed", "q", "skipped", "wait-200ms", "wait-200ms.safe"]);
        for usual in ["acemq.dlx", "acemq.retry"] {
            world
                .observer()
                .await
                .verify(Topology::new().exchange(Exchange::direct(usual)))
                .await
                .unwrap_err();
        }
        for queue in queues {
            world.delete_queue(&queue).await;
        }
    }
}

async fn a_queue_cannot_be_its_own_side_queue(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    let names = SideNames::new().parked_queue("q");
    let topology =
        Topology::new().work_queue(Queue::quorum("q").side_names(names.clone()), &once());
    assert_eq!(broker.declare(topology).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    let refusal = Consumer::new(&broker, "q").side_names(names).run(handler(|| async {})).await;
    assert!(refusal.unwrap_err().to_string().contains("its own side queue"));
}

async fn rejected_failures_go_where_the_queue_sends_them(world: &World) {
    let queue = world.unique("q");
    let source = Queue::quorum(&queue).argument("x-dead-letter-exchange", "dlx");
    let topology = Topology::new()
        .queue(source)
        .exchange(Exchange::fanout("dlx"))
        .queue(Queue::classic("dead"))
        .bind("dead", "dlx", "");
    let broker = world.with(topology).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, &queue).reject_failures(true);
    let consumer = start(&broker, consumer, full_stack(RetryPolicy::fixed(2, ms(1)), 1, service));

    world.send_numbers(&queue, 1).await;
    for _ in 0..2 {
        for attempt in 1..=2 {
            assert_eq!(calls.next().await.fail("no").envelope().attempt(), attempt);
        }
        // It is moved back as it is, and starts its attempts over.
        let dead = world.take_one("dead").await;
        world
            .send([Outgoing::raw("", &queue, dead.properties().clone(), dead.body().clone())])
            .await;
    }
    calls.next().await.answer(Outcome::park("unreadable"));
    world.wait_for_depth("dead", 1).await;
    consumer.stop().await;

    assert_eq!(queues_of(world).await, ["dead", &queue]);
    let set_aside = |outcome| metric("acemq_messages_dead_lettered_total", &[&queue, outcome]);
    assert_eq!((set_aside("dead_lettered"), set_aside("parked")), (2.0, 1.0));
}

async fn a_rejected_failure_is_dropped_by_a_queue_with_no_dead_letter_exchange(world: &World) {
    let broker = world.with_foreign(Queue::quorum("q")).await;
    world.send_numbers("q", 1).await;
    let job = Consumer::new(&broker, "q").reject_failures(true).stop_when_empty();
    job.run(handler(|| async { Outcome::reject("no") })).await.unwrap();
    assert_eq!((world.resting_depth("q").await, queues_of(world).await), (0, vec!["q".to_owned()]));
}

async fn listen(world: &World, queue: Queue) -> (Broker, Running, Calls) {
    let topology =
        Topology::new().exchange(Exchange::fanout("news")).bind(queue.name(), "news", "");
    let broker = world.with(topology.queue(queue.clone())).await;
    let (service, calls) = scripted();
    let consumer = Consumer::new(&broker, queue.name()).rungs(&on_a_rung());
    let running = start(&broker, consumer, full_stack(on_a_rung(), 1, service));
    broker.subscribed().await.unwrap();
    (broker, running, calls)
}

const SHARED: [&str; 2] = ["cache.dlq", "cache.parked"];

fn news() -> [Outgoing; 1] {
    [Outgoing::to_exchange("news", "", "news")]
}

async fn each_process_gets_a_broadcast_on_a_queue_that_goes_with_it(world: &World) {
    let (_, first, mut first_calls) = listen(world, Queue::temporary("cache")).await;
    let (broker, second, mut second_calls) = listen(world, Queue::temporary("cache")).await;
    world.send(news()).await;
    first_calls.next().await.ack();
    second_calls.next().await.fail("no");
    let dead = second_calls.next().await.fail("no");
    dead.settlement().await;

    assert_eq!(metric("acemq_messages_dead_lettered_total", &[dead.source().queue()]), 1.0);
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
    assert_eq!(queues_of(world).await.len(), 4);
    first.stop().await;
    second.stop().await;
    eventually("both are gone", async || queues_of(world).await == SHARED).await;
}

async fn a_temporary_queue_keeps_its_messages_through_a_reconnect(world: &World) {
    let (broker, running, mut calls) =
        listen(world, Queue::temporary("cache").argument("x-expires", 15_000)).await;
    world.send(news()).await;
    let first = calls.next().await;
    let cutting = async {
        loop {
            world.cut_connections().await;
            tokio::time::sleep(secs(1)).await;
        }
    };
    tokio::select! { biased; _ = first.settlement() => {}, () = cutting => {} }
    first.ack();
    assert!(calls.next().await.ack().redelivered());

    // A process that dies deletes nothing, so the broker must.
    running.task.abort();
    drop(broker);
    within(secs(20), "it expires", async || queues_of(world).await == SHARED).await;
}

async fn a_temporary_queue_can_share_a_dead_letter_queue(world: &World) {
    let names = SideNames::new().dead_letter_queue("failed").parked_queue("failed");
    let (_, running, mut calls) = listen(world, Queue::temporary("cache").side_names(names)).await;
    world.send(news()).await;
    calls.next().await.answer(Outcome::reject("no"));
    assert_eq!(text(&world.take_one("failed").await), "news");
    running.stop().await;
    eventually("only it stays", async || queues_of(world).await == ["failed"]).await;
}

async fn a_rung_of_another_queue_is_not_used(world: &World) {
    let names = SideNames::new().rung_prefix("wait-");
    let first = Queue::quorum("first").side_names(names.clone());
    let broker = world.with(Topology::new().work_queue(first, &on_a_rung()).queue("q")).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").side_names(names);
    let consumer = start(&broker, consumer, full_stack(on_a_rung(), 1, service));
    world.send_numbers("q", 1).await;
    calls.next().await.fail("no");
    assert_eq!(calls.next().await.ack().envelope().attempt(), 2);
    degraded_with(&Health::new(&broker), &["wait-200ms", "would not bring its messages back"])
        .await;
    consumer.stop().await;
}

async fn a_retried_message_is_rejected_under_its_own_key_if_the_consumer_may_declare(
    world: &World,
) {
    let topology = Topology::new()
        .exchange(Exchange::topic("shop"))
        .exchange(Exchange::topic("dlx"))
        .queue(Queue::quorum("q").argument("x-dead-letter-exchange", "dlx"))
        .bind("q", "shop", "order.*");
    let topology = [("by-key", "order.*"), ("by-name", "q")]
        .into_iter()
        .fold(topology, |all, (queue, key)| all.queue(queue).bind(queue, "dlx", key));
    world.with(topology).await;
    for (may_declare, queue) in [(true, "by-key"), (false, "by-name")] {
        world.send([Outgoing::to_exchange("shop", "order.placed", "body")]).await;
        let fails =
            full_stack(RetryPolicy::fixed(2, ms(1)), 1, handler(|| async { Err::<(), _>("no") }));
        let broker = world.connect(Shutdown::new()).await;
        let consumer = Consumer::new(&broker, "q").reject_failures(true).declare(may_declare);
        let consumer = start(&broker, consumer, fails);
        world.take_one(queue).await;
        consumer.stop().await;
        assert_eq!(world.depth("by-key").await + world.depth("by-name").await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_temporary_queue_outlasts_a_late_start_and_a_reconnect_in_a_pause() {
    let world = World::memory();
    let queue = Queue::temporary("cache");
    let broker = world.with(Topology::new().queue(queue.clone())).await;
    tokio::time::sleep(secs(600)).await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, queue.name());
    let handle = consumer.handle();
    let _consumer = start(&broker, consumer, service);
    broker.subscribed().await.unwrap();

    handle.pause();
    world.send_numbers(queue.name(), 1).await;
    world.cut_connections().await;
    tokio::time::sleep(secs(3600)).await;
    calls.assert_none();
    handle.resume();
    tokio::time::timeout(secs(60), calls.next()).await.expect("the queue has expired").ack();
}
