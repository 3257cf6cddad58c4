//! What the broker refuses to one caller does not reach another.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;
use tokio::time::timeout;
use tower_rabbitmq::{PublishErrorKind::*, *};

use crate::support::{results::publish_failure, *};

on_both!(
    a_publish_that_is_not_mandatory_may_go_nowhere,
    publishes_work_after_any_number_to_a_missing_exchange,
    a_queues_status_is_right_after_any_number_of_refused_calls,
    more_exchanges_than_channels_all_work_and_health_is_up,
    a_return_goes_to_its_own_publish_among_lookalikes,
);

on_rabbitmq!(@only_rabbitmq
    a_forbidden_exchange_fails_only_its_own_publishes,
    another_logins_user_id_fails_alone,
    bodies_that_outgrow_the_socket_arrive_whole_between_other_channels_frames,
    a_connection_with_one_channel_takes_turns,
    consumers_never_take_the_last_channel,
    a_logins_limit_on_channels_is_learnt,
    acks_go_out_while_a_handler_blocks_the_only_worker,
);

/// RabbitMQ's default in a long run.
fn channel_max() -> usize {
    size(16, 2047)
}

async fn connect_with_channels(world: &World, channel_max: usize) -> Broker {
    let url = match world.memory {
        Some(_) => world.url.clone(),
        None => format!("{}?channel_max={channel_max}", world.url),
    };
    Broker::connect(&url, &Shutdown::new()).await.unwrap()
}

async fn assert_healthy(broker: &Broker) {
    let report = Health::new(broker).report().await;
    assert_eq!(report.status(), HealthStatus::Up, "{report:?}");
}

/// `count` fanout exchanges, named `0`, `1` and so on, that lead to the queue `q`.
fn exchanges_to_one_queue(count: usize) -> Topology {
    (0..count).fold(Topology::new().queue(Queue::classic("q")), |topology, number| {
        topology.exchange(Exchange::fanout(number.to_string())).bind("q", number.to_string(), "")
    })
}

async fn publishes_work_after_any_number_to_a_missing_exchange(world: &World) {
    let broker = connect_with_channels(world, channel_max()).await;
    let publisher = broker.publisher();
    for _ in 0..2 * channel_max() + 400 {
        let result = publisher.send(Outgoing::to_exchange("0", "", "early")).await;
        assert_eq!(publish_failure(result), Some(Unroutable));
    }

    broker.declare(exchanges_to_one_queue(1)).await.unwrap();
    for _ in 0..300 {
        publisher.send(Outgoing::to_exchange("0", "", "in time")).await.unwrap();
    }
    publisher.send(Outgoing::to_queue("q", "direct")).await.unwrap();
    assert_eq!(world.depth("q").await, 301);
    assert_healthy(&broker).await;
}

async fn a_queues_status_is_right_after_any_number_of_refused_calls(world: &World) {
    let broker = connect_with_channels(world, channel_max()).await;
    broker.declare(Topology::new().queue("q")).await.unwrap();
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    world.send_numbers("q", 1).await;
    let held = calls.next().await;
    let mut events = broker.events();

    for _ in 0..channel_max() + 53 {
        assert!(broker.queue_status("missing").await.unwrap().is_none());
        assert_eq!(broker.queue_status("q").await.unwrap().map(|it| it.consumers), Some(1));
        let conflict = broker.declare(Topology::new().queue(Queue::classic("q"))).await;
        assert_eq!(conflict.unwrap_err().kind(), ErrorKind::Conflict);
    }
    let at_once = (0..200).map(|number| broker.queue_status(["q", "missing"][number % 2]));
    for (number, status) in join_all(at_once).await.into_iter().enumerate() {
        assert_eq!(status.unwrap().is_some(), number % 2 == 0);
    }

    held.ack();
    world.send_numbers("q", 1).await;
    assert!(!calls.next().await.ack().redelivered());
    assert!(timeout(ms(0), events.recv()).await.is_err(), "the consumer was disturbed");
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn more_exchanges_than_channels_all_work_and_health_is_up(world: &World) {
    let broker = connect_with_channels(world, 16).await;
    broker.declare(exchanges_to_one_queue(64)).await.unwrap();
    let publisher = broker.publisher();
    let to_exchange = |number: usize| Outgoing::to_exchange((number % 64).to_string(), "", "body");

    for number in 0..64 {
        publisher.send(to_exchange(number)).await.unwrap();
    }
    publisher.send(Outgoing::to_queue("q", "body")).await.unwrap();
    assert_healthy(&broker).await;

    // With no channel idle, destinations share them, and a missing one still fails alone.
    let is_missing = |number: usize| number % 7 == 3;
    let mixed = (0..700).map(|number| match is_missing(number) {
        true => Outgoing::to_exchange(format!("missing-{number}"), "", "body"),
        false => to_exchange(number),
    });
    let (results, ()) = tokio::join!(publisher.send_all(mixed), assert_healthy(&broker));
    for (number, result) in results.into_iter().enumerate() {
        assert_eq!(publish_failure(result), is_missing(number).then_some(Unroutable), "{number}");
    }
    assert_eq!(world.depth("q").await, 665);
}

async fn a_return_goes_to_its_own_publish_among_lookalikes(world: &World) {
    let publisher = world.with(Topology::new().queue("q")).await.publisher();
    for header in ["CC", "BCC"] {
        let is_routed = |number: usize| number % 3 != 2;
        let lookalikes = (0..300).map(|number| {
            let mut properties = Properties::default();
            let also_to = if is_routed(number) { "q" } else { "missing too" };
            properties.headers.insert(header, vec![also_to.into()]);
            Outgoing::raw("", "missing", properties, "same")
        });
        for (number, result) in publisher.send_all(lookalikes).await.into_iter().enumerate() {
            let expected = (!is_routed(number)).then_some(Unroutable);
            assert_eq!(publish_failure(result), expected, "{header} {number}");
        }
    }
    assert_eq!(world.depth("q").await, 400);
}

async fn a_publish_that_is_not_mandatory_may_go_nowhere(world: &World) {
    let publisher = world.connect(Shutdown::new()).await.publisher();
    let message = Outgoing::to_queue("missing", "same");
    let twins = (0..100).map(|number| message.clone().mandatory(number % 2 == 0));
    for (number, result) in publisher.send_all(twins).await.into_iter().enumerate() {
        assert_eq!(publish_failure(result), (number % 2 == 0).then_some(Unroutable), "{number}");
    }
}

async fn a_forbidden_exchange_fails_only_its_own_publishes(world: &World) {
    world.with(exchanges_to_one_queue(2)).await;
    let only_the_first = json!({"configure": "", "write": "^0$", "read": ""});
    world.manage(Method::PUT, "permissions/$/$", only_the_first).await;
    let broker = connect_with_channels(world, channel_max()).await;
    let publisher = broker.publisher();

    for _ in 0..2 * channel_max() + 10 {
        let both = ["1", "0"].map(|exchange| Outgoing::to_exchange(exchange, "", "body"));
        let [forbidden, allowed] = publisher.send_all(both).await.try_into().unwrap();
        let refusal = forbidden.unwrap_err();
        assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");
        assert_eq!((publish_failure(allowed), refusal.kind()), (None, NotSent));
    }
    assert_healthy(&broker).await;
}

async fn another_logins_user_id_fails_alone(world: &World) {
    let publisher = world.with(Topology::new().queue("q")).await.publisher();
    let logins = [None, Some(&*world.name), None, Some("someone else"), None];
    let messages = logins.map(|login| {
        let mut properties = Properties::default();
        properties.user_id = login.map(str::to_owned);
        Outgoing::raw("", "q", properties, "body")
    });
    let failures = publisher.send_all(messages).await.into_iter().map(publish_failure);
    assert_eq!(failures.collect::<Vec<_>>(), [None, None, None, Some(Invalid), None]);
    assert_eq!(world.depth("q").await, 4);
}

async fn bodies_that_outgrow_the_socket_arrive_whole_between_other_channels_frames(world: &World) {
    let queues = ["0", "1", "2"];
    let topology = queues.into_iter().map(Queue::classic).fold(Topology::new(), Topology::queue);
    let publisher = world.with(topology).await.publisher();
    let large = Bytes::from_iter((0..12 << 20).map(|place: u32| (place % 251) as u8));
    let bodies = [large.clone(), Bytes::new(), large.slice(..131_064), large.slice(..131_065)];

    let to_all = |body: &Bytes| queues.map(|queue| Outgoing::to_queue(queue, body.clone()));
    publisher.send_all(bodies.iter().flat_map(to_all)).await.into_iter().for_each(Result::unwrap);
    for queue in queues {
        assert!(world.take(queue, bodies.len()).await.iter().map(Message::body).eq(&bodies));
    }
}

async fn a_connection_with_one_channel_takes_turns(world: &World) {
    let broker = connect_with_channels(world, 1).await;
    broker.declare(exchanges_to_one_queue(2)).await.unwrap();
    for exchange in ["0", "1", "0"] {
        broker.publisher().send(Outgoing::to_exchange(exchange, "", "body")).await.unwrap();
        assert_healthy(&broker).await;
    }
    assert_eq!(broker.queue_status("q").await.unwrap().unwrap().messages, 3);
}

async fn consumers_never_take_the_last_channel(world: &World) {
    let broker = connect_with_channels(world, 3).await;
    broker.declare(Topology::new().queue("q")).await.unwrap();
    for _ in 0..3 {
        consume(&broker, handler(|| async {}));
    }
    eventually("two consume, and calls go on", async || {
        broker.queue_status("q").await.unwrap().unwrap().consumers == 2
    })
    .await;
    world.send_numbers("q", 10).await;
    world.wait_for_depth("q", 0).await;
    assert_eq!(broker.queue_status("q").await.unwrap().unwrap().consumers, 2);
}

async fn a_logins_limit_on_channels_is_learnt(world: &World) {
    let queues: Vec<_> = (0..40).map(|number| format!("q{number}")).collect();
    let topology = queues.iter().fold(Topology::new(), |it, name| it.queue(Queue::classic(name)));
    let broker = world.with(topology).await;
    world.manage(Method::PUT, "user-limits/$/max-channels", json!({"value": 20})).await;
    let (publisher, mut events) = (broker.publisher(), broker.events());
    let messages = || queues.iter().cycle().take(200).map(|queue| Outgoing::to_queue(queue, ""));

    publisher.send_all(messages()).await;
    let lost = next_event(&mut events, |event| matches!(event, Event::Disconnected { .. })).await;
    assert!(format!("{lost:?}").contains("number of channels"), "{lost:?}");
    assert_eq!(publisher.send_all(messages()).await.iter().flatten().count(), 200);
}

async fn acks_go_out_while_a_handler_blocks_the_only_worker(world: &World) {
    world.with_queue(&once()).await;
    world.send_numbers("q", 40).await;
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Arc::new(parking_lot::Mutex::new(released));
    let blocks_at_the_eighth = handler(move |Json(number): Json<u32>| async move {
        if number == 7 {
            let _ = released.lock().recv();
        }
    });
    let (url, shutdown) = (world.url.clone(), Shutdown::new());
    let stop = shutdown.clone();
    let process = tokio::task::spawn_blocking(move || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(1).enable_all().build().unwrap().block_on(async {
            let broker = Broker::connect(&url, &stop).await?;
            let stack = tower::limit::ConcurrencyLimit::new(blocks_at_the_eighth, 1);
            Consumer::new(&broker, "q").prefetch(20).run(stack).await
        })
    });

    world.wait_for_depth("q", 40 - 20 - 7).await;
    drop(release);
    shutdown.trigger();
    process.await.unwrap().unwrap();
}
