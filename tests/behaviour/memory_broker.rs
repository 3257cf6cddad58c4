//! What the memory broker claims of RabbitMQ, held against RabbitMQ.

use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    exchanges_route,
    expired_and_overflowing_messages_are_dead_lettered,
    a_quorum_queue_gives_up_after_its_delivery_limit,
    a_single_active_consumer_gets_everything,
    a_single_active_consumer_makes_way_for_a_higher_priority_once_it_has_acked,
    a_stream_drops_nested_headers_unless_their_names_begin_with_x,
);

#[tokio::test]
async fn each_memory_broker_is_its_own() {
    let (one, other) =
        (World::memory(), Broker::connect("memory://", &Shutdown::new()).await.unwrap());
    one.with_queue(&once()).await;
    assert!(one.status("q").await.is_some() && other.memory().unwrap().queues().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stalled_queue_holds_up_only_the_publishes_that_are_routed_to_it() {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    let topology = Topology::new()
        .exchange(Exchange::fanout("both"))
        .queue("stalled")
        .queue("healthy")
        .bind("stalled", "both", "")
        .bind("healthy", "both", "");
    broker.declare(topology).await.unwrap();
    let publisher = broker.publisher();
    let bodies = |queue| memory.messages(queue).iter().map(text).collect::<Vec<_>>().join(" ");

    memory.stall_queue("stalled", true);
    let mut held_up = std::pin::pin!(publisher.send_all([
        Outgoing::to_queue("stalled", "first"),
        Outgoing::to_exchange("both", "", "second"),
    ]));
    assert!(tokio::time::timeout(secs(1), &mut held_up).await.is_err());
    publisher.send(Outgoing::to_queue("healthy", "third")).await.unwrap();
    assert_eq!(bodies("stalled"), "");
    assert_eq!(bodies("healthy"), "second third");

    memory.stall_queue("stalled", false);
    assert!(held_up.await.iter().all(Result::is_ok));
    assert_eq!(bodies("stalled"), "first second");
    assert_eq!(bodies("healthy"), "second third");
}

#[tokio::test(start_paused = true)]
async fn a_publish_to_a_stalled_queue_outlives_its_caller_but_not_its_connection() {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();
    let publisher = broker.publisher();

    memory.stall_queue("q", true);
    let cut_off = publisher.send(Outgoing::to_queue("q", "cut off")).await.unwrap_err();
    memory.cut_connections();
    let late = publisher.send(Outgoing::to_queue("q", "late")).await.unwrap_err();
    assert_eq!([cut_off.kind(), late.kind()], [PublishErrorKind::Unknown; 2]);

    memory.stall_queue("q", false);
    assert_eq!(memory.messages("q").iter().map(text).collect::<Vec<_>>(), ["late"]);
}

#[tokio::test(start_paused = true)]
async fn a_body_over_the_brokers_limit_is_refused_and_its_neighbours_are_not() {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();

    memory.set_max_message_size(4);
    let messages = ["four", "five!", "two"].map(|body| Outgoing::to_queue("q", body));
    let results = broker.publisher().send_all(messages).await;
    let refusal = results[1].as_ref().unwrap_err();
    assert_eq!(refusal.kind(), PublishErrorKind::TooLarge);
    assert!(refusal.to_string().ends_with("the limit is 4"), "{refusal}");
    assert!(results[0].is_ok() && results[2].is_ok());
    assert_eq!(memory.messages("q").iter().map(text).collect::<Vec<_>>(), ["four", "two"]);
}

#[tokio::test(start_paused = true)]
async fn the_record_is_kept_only_on_request_and_tells_what_the_broker_dropped() {
    use tower_rabbitmq::memory::{BrokerEvent, GiveUpCause};

    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    let queue = Queue::classic("q").argument("x-max-length", 1).as_written();
    broker.declare(Topology::new().queue(queue)).await.unwrap();
    let publisher = broker.publisher();
    publisher.send(Outgoing::to_queue("q", "pushed out")).await.unwrap();
    assert!(memory.take_record().is_empty());

    memory.start_recording();
    publisher.send(Outgoing::to_queue("q", "expired").time_to_live(secs(1))).await.unwrap();
    tokio::time::sleep(secs(2)).await;
    publisher.send(Outgoing::to_queue("q", "deleted")).await.unwrap();
    memory.delete_queue("q");

    let record = memory.take_record();
    let causes = record.windows(2).filter_map(|pair| match (&pair[0].event, &pair[1].event) {
        (BrokerEvent::GivenUp { cause, .. }, BrokerEvent::Dropped { .. }) => Some(*cause),
        _ => None,
    });
    let expected = [GiveUpCause::LengthLimit, GiveUpCause::Expired, GiveUpCause::QueueDeleted];
    assert_eq!(causes.collect::<Vec<_>>(), expected);
    assert!(memory.take_record().is_empty());
}

async fn exchanges_route(world: &World) {
    let patterns =
        [("a.*", 1), ("a.#", 3), ("#", 5), ("*.*.c", 1), ("#.c.#", 2), ("*", 2), ("", 1)];
    let mut topology =
        Topology::new().exchange(Exchange::topic("topic")).exchange(Exchange::fanout("fanout"));
    for (index, (pattern, _)) in patterns.iter().enumerate() {
        topology = topology.queue(Queue::classic(index.to_string())).bind(
            index.to_string(),
            "topic",
            *pattern,
        );
    }
    let direct = Exchange::direct("direct").argument("alternate-exchange", "fanout");
    world
        .with(
            topology
                .exchange(direct)
                .queue("exact")
                .queue("rest")
                .bind("exact", "direct", "a.*")
                .bind("rest", "fanout", "x"),
        )
        .await;

    world
        .send(["a", "a.b", "a.b.c", "c", ""].map(|key| Outgoing::to_exchange("topic", key, "body")))
        .await;
    world.send(["a.*", "a.b", "b"].map(|key| Outgoing::to_exchange("direct", key, "body"))).await;
    for (index, (pattern, expected)) in patterns.into_iter().enumerate() {
        assert_eq!(world.depth(&index.to_string()).await, expected, "{pattern}");
    }
    assert_eq!((world.depth("exact").await, world.depth("rest").await), (1, 2));
}

async fn expired_and_overflowing_messages_are_dead_lettered(world: &World) {
    let queue = Queue::classic("q")
        .argument("x-max-length", 1)
        .argument("x-overflow", "drop-head")
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", "out");
    world.with(Topology::new().queue(queue).queue("out")).await;
    world
        .send([
            Outgoing::to_queue("q", "pushed out"),
            Outgoing::to_queue("q", "expired").time_to_live(ms(50)),
        ])
        .await;
    let out = world.take("out", 2).await;
    assert_eq!(out.iter().map(text).collect::<Vec<_>>(), ["pushed out", "expired"]);
    assert!(out[1].header("x-death").is_some() && out[1].properties().expiration.is_none());
}

async fn a_quorum_queue_gives_up_after_its_delivery_limit(world: &World) {
    world
        .with(
            Topology::new().work_queue(Queue::quorum("q").argument("x-delivery-limit", 2), &once()),
        )
        .await;
    world.send_numbers("q", 1).await;
    world.crash_with("q", 1, 2).await;
    world.look_at("q").await;
    assert_eq!(text(&world.take_one("q.dlq").await), "0");
}

async fn a_single_active_consumer_gets_everything(world: &World) {
    let first =
        world.with(Topology::new().queue(Queue::quorum("q").single_active_consumer())).await;
    let (second, (active, mut active_calls), (standby, mut standby_calls)) =
        (world.connect(Shutdown::new()).await, scripted(), scripted());
    let active = consume(&first, active);
    first.subscribed().await.unwrap();
    let standby = consume(&second, standby);
    second.subscribed().await.unwrap();

    assert_eq!(world.status("q").await.unwrap().consumers, 1);

    world.send_numbers("q", 6).await;
    active_calls.take(6).await.into_iter().for_each(|call| drop(call.ack()));
    active.stop().await;
    world.send([Outgoing::to_queue("q", "next")]).await;
    assert_eq!(text(&standby_calls.next().await.ack()), "next");
    standby.stop().await;
}

async fn a_single_active_consumer_makes_way_for_a_higher_priority_once_it_has_acked(world: &World) {
    let queue = Queue::quorum("q").single_active_consumer();
    let (first, second) =
        (world.with_foreign(queue.clone()).await, world.with_foreign(queue).await);
    let ((low, mut low_calls), (high, mut high_calls)) = (scripted(), scripted());
    let low = consume(&first, low);
    world.send_numbers("q", 1).await;
    let running = low_calls.next().await;
    let high = start(&second, Consumer::new(&second, "q").priority(5), high);
    second.subscribed().await.unwrap();

    world.send_numbers("q", 1).await;
    if world.is_before_4().await {
        low_calls.next().await.ack();
        running.ack();
    } else {
        assert_eq!(world.depth("q").await, 1);
        running.ack();
        high_calls.next().await.ack();
    }
    low.stop().await;
    high.stop().await;
}

async fn a_stream_drops_nested_headers_unless_their_names_begin_with_x(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::stream("q"))).await;
    let list = || vec![HeaderValue::from(1)];
    world
        .send([Outgoing::to_queue("q", "body").header("list", list()).header("x-list", list())])
        .await;
    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").argument("x-stream-offset", "first");
    let consumer = start(&broker, consumer, service);
    let read = calls.next().await.ack();
    assert_eq!((read.header("list").is_some(), read.header("x-list").is_some()), (false, true));
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_channel_too_many_closes_the_connection() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q")).await;
    let mut events = broker.events();
    world.memory.as_ref().unwrap().limit_channels(1);
    let _consumers = [(); 2].map(|()| consume(&broker, handler(|| async {})));
    let lost = next_event(&mut events, |it| matches!(it, Event::Disconnected { .. })).await;
    assert!(matches!(lost, Event::Disconnected { role: ConnectionRole::Consuming, .. }));
}

#[tokio::test(start_paused = true)]
async fn a_classic_queue_on_a_dead_node_takes_nothing_and_is_slow_to_refuse_a_question() {
    let world = World::memory();
    let topology = Topology::new().queue(Queue::classic("q"));
    let broker = world.with(topology.clone()).await;
    world.memory.as_ref().unwrap().set_node_down("q", true);
    assert!(broker.publisher().send(Outgoing::to_queue("q", "body")).await.is_err());
    let asked = tokio::time::Instant::now();
    broker.declare(topology).await.unwrap();
    assert_eq!(broker.queue_status("q").await.unwrap(), None);
    assert_eq!(asked.elapsed(), secs(63));
}

#[tokio::test(start_paused = true)]
async fn a_restart_drops_what_a_classic_rung_had_for_a_quorum_queue() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let policy = RetryPolicy::fixed(2, secs(60));
    world
        .with(Topology::new().work_queue("q", &policy).work_queue(Queue::classic("c"), &policy))
        .await;
    world.send_numbers("q.retry.1m", 3).await;
    world.send_numbers("c.retry.1m", 3).await;
    memory.stop();
    tokio::time::advance(secs(90)).await;
    memory.start();
    let depths = ["q", "q.retry.1m", "c"].map(|queue| memory.messages(queue).len());
    assert_eq!(depths, [0, 0, 3]);
}
