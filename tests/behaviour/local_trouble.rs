//! One queue's or one message's trouble stays its own.

use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{topology::Binding, *};

use crate::support::*;

on_both!(
    only_what_is_missing_is_declared_again,
    an_exchange_that_went_with_a_queue_gets_all_its_bindings_back,
    a_remade_dead_letter_exchange_ends_no_consumer,
    a_decimal_for_a_stream_fails_alone,
    a_handlers_decimal_for_a_stream_is_dead_lettered,
);
on_rabbitmq!(@logins
    a_requester_that_may_have_no_reply_queue_shows_in_health,
    a_login_with_few_channels_declares_many_queues,
);

fn two_queues_on(exchange: &str) -> Topology {
    let bound = |topology: Topology, queue| topology.queue(queue).bind(queue, exchange, queue);
    ["q", "other"].into_iter().fold(Topology::new().exchange(Exchange::direct(exchange)), bound)
}

async fn delete_and_await_its_consumer(world: &World, broker: &Broker) {
    let mut events = broker.events();
    world.delete_queue("q").await;
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
}

async fn only_what_is_missing_is_declared_again(world: &World) {
    let (broker, (service, mut calls)) = (world.with(two_queues_on("shop")).await, scripted());
    let consumer = consume(&broker, service);
    broker.subscribed().await.unwrap();
    // Declaring everything would bring this back.
    world.observer().await.unbind(Binding::queue("other", "shop").key("other")).await.unwrap();
    delete_and_await_its_consumer(world, &broker).await;

    let send = async |key| broker.publisher().send(Outgoing::to_exchange("shop", key, "")).await;
    assert_eq!(send("other").await.unwrap_err().kind(), PublishErrorKind::Unroutable);
    send("q").await.unwrap();
    calls.next().await.ack();
    consumer.stop().await;
}

async fn an_exchange_that_went_with_a_queue_gets_all_its_bindings_back(world: &World) {
    let broker = world.with(two_queues_on("shop").queue("unread")).await;
    let consumer = consume(&broker, handler(|| async {}));
    broker.subscribed().await.unwrap();
    world.delete_exchange("shop").await;
    world.delete_queue("unread").await;
    delete_and_await_its_consumer(world, &broker).await;

    world
        .send([Outgoing::to_exchange("shop", "other", ""), Outgoing::to_queue("unread", "")])
        .await;
    world.wait_for_depth("other", 1).await;
    consumer.stop().await;
}

async fn a_remade_dead_letter_exchange_ends_no_consumer(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, handler(|| async { Outcome::reject("no") }));
    broker.subscribed().await.unwrap();
    world.delete_exchange("acemq.dlx").await;
    let operator = world.with(Topology::new().exchange(Exchange::topic("acemq.dlx"))).await;
    operator.close().await.unwrap();

    world.cut_connections().await;
    degraded_with(&Health::new(&broker), &["acemq.dlx", "PRECONDITION_FAILED"]).await;
    world.send_numbers("q", 1).await;
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;
}

async fn a_requester_that_may_have_no_reply_queue_shows_in_health(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let (requester, health) =
        (reply::Requester::start(&broker).await.unwrap(), Health::new(&broker));
    world.permit_configuring("^$").await;
    world.cut_connections().await;
    degraded_with(&health, &["a requester has no reply queue", "ACCESS_REFUSED"]).await;
    drop(requester);
    eventually("health is up", async || health.report().await.status() == HealthStatus::Up).await;
}

async fn a_login_with_few_channels_declares_many_queues(world: &World) {
    let limit = serde_json::json!({"value": 6});
    world.manage(reqwest::Method::PUT, "user-limits/$/max-channels", limit).await;
    let queues = (0..40).map(|number| Queue::classic(format!("q{number}")));
    let topology = queues.fold(Topology::new(), Topology::queue);
    world.with(topology.clone()).await.verify(topology).await.unwrap();
}

fn priced(message: Outgoing) -> Outgoing {
    message.header("price", HeaderValue::Decimal { scale: 2, value: 995 })
}

async fn with_a_stream(world: &World) -> Broker {
    let queues = Topology::new().queue(Queue::stream("log")).queue("q");
    world.with(queues.bind("log", "amq.direct", "log").bind("q", "amq.direct", "q")).await
}

async fn a_decimal_for_a_stream_fails_alone(world: &World) {
    let broker = with_a_stream(world).await;
    let to = |key, body: &str| Outgoing::to_exchange("amq.direct", key, body.to_owned());
    let messages = [
        to("q", "0"),
        priced(to("log", "through an exchange")),
        priced(to("q", "1")),
        priced(Outgoing::to_queue("log", "by name")),
        to("log", "plain"),
        priced(to("q", "2")),
        priced(to("log", "again")),
        to("q", "3"),
    ];
    let mut events = broker.events();
    let results = broker.publisher().send_all(messages).await;
    let refused: Vec<_> = (0..).zip(results).filter_map(|(at, it)| Some((at, it.err()?))).collect();
    assert_eq!(refused.iter().map(|(at, _)| *at).collect::<Vec<_>>(), [1, 3, 6], "{refused:?}");
    for (_, error) in refused {
        assert!(error.kind() == PublishErrorKind::Invalid && error.to_string().contains("price"));
    }
    assert!(futures_util::FutureExt::now_or_never(events.recv()).is_none(), "a connection broke");
    assert!(world.take("q", 4).await.iter().map(text).eq(["0", "1", "2", "3"]));
}

async fn a_handlers_decimal_for_a_stream_is_dead_lettered(world: &World) {
    let broker = with_a_stream(world).await;
    let consumer = consume(&broker, handler(async || priced(Outgoing::to_queue("log", ""))));
    world.send_numbers("q", 1).await;
    assert!(world.take_one("q.dlq").await.envelope().error().unwrap().contains("decimal"));
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_decimal_for_a_stalled_queue_is_copied_once_and_holds_up_no_other() {
    let world = World::memory();
    let (memory, broker) = (world.memory.as_ref().unwrap(), world.with_queue(&once()).await);
    memory.stall_queue("q.dlq", true);
    world.send([priced(Outgoing::to_queue("q", ""))]).await;
    let consumer = consume(&broker, handler(|| async { Outcome::reject("no") }));
    tokio::time::sleep(secs(2)).await;

    let began = tokio::time::Instant::now();
    broker.publisher().send(priced(Outgoing::to_queue("q.parked", ""))).await.unwrap();
    assert!(began.elapsed() < secs(1));
    tokio::time::sleep(secs(300)).await;
    memory.stall_queue("q.dlq", false);
    memory.settled().await;
    assert_eq!(memory.messages("q.dlq").len(), 1);
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_cannot_start_yet_says_why_and_starts_when_its_node_is_back() {
    let (world, (service, mut calls)) = (World::memory(), scripted());
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(Queue::classic(&queue))).await;
    world.send_numbers(&queue, 1).await;
    let memory = world.memory.as_ref().unwrap();
    memory.set_node_down(&queue, true);
    let consumer = start(&broker, Consumer::new(&broker, &queue), service);
    degraded_with(&Health::new(&broker), &["not subscribed yet", "is down"]).await;
    assert_eq!(metric("acemq_consume_down", &[&queue]), 1.0);

    memory.set_node_down(&queue, false);
    calls.next().await.ack();
    assert_eq!(metric("acemq_consume_down", &[&queue]), 0.0);
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn classic_side_queues_on_a_dead_node_hold_up_no_consumer_and_no_new_replica() {
    let (world, policy) = (World::memory(), RetryPolicy::fixed(2, secs(60)));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let consumer = consume(&broker, service.clone());
    broker.subscribed().await.unwrap();
    for queue in ["q.dlq", "q.parked", "q.retry.1m"] {
        world.memory.as_ref().unwrap().set_node_down(queue, true);
    }

    let began = tokio::time::Instant::now();
    world.cut_connections().await;
    world.send_numbers("q", 1).await;
    calls.next().await.ack().settlement().await;
    consumer.stop().await;
    for declares in [true, false] {
        let replica = world.with_queue(&policy).await;
        let consumer = Consumer::new(&replica, "q").rungs(&policy).declare(declares);
        let consumer = start(&replica, consumer, service.clone());
        world.send_numbers("q", 1).await;
        calls.next().await.ack().settlement().await;
        consumer.stop().await;
    }
    assert!(began.elapsed() < secs(1), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn nothing_outside_a_shared_limit_can_keep_its_permit() {
    let (service, mut calls) = scripted();
    let limited = SharedLimitLayer::new(1).layer(service);
    // What is given up on goes elsewhere, as it would if another replica took the deferred message.
    let impatient =
        || ServiceBuilder::new().map_err(|error: BoxError| fatal(error)).timeout(secs(1));
    let sheds = impatient().load_shed().service(limited.clone());
    let buffers = impatient().buffer(4).service(limited.clone());
    for gives_up in [sheds.boxed_clone(), buffers.boxed_clone()] {
        let world = World::memory();
        let broker = world.with(Topology::new().queue("q").queue("other")).await;
        let _other = start(&broker, Consumer::new(&broker, "other"), limited.clone());
        world.send_numbers("other", 1).await;
        let running = calls.next().await;
        let _consumer = consume(&broker, gives_up);
        world.send_numbers("q", 1).await;
        world.wait_for_depth("q.dlq", 1).await;
        calls.assert_none();
        running.ack().settlement().await;

        world.send_numbers("other", 1).await;
        tokio::time::timeout(secs(1), calls.next()).await.expect("the permit is kept").ack();
    }
}
