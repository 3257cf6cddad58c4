//! What a delayed message keeps, and the mistakes in making one.

use tokio::time::sleep;
use tower_rabbitmq::replay::Failures;

use crate::*;

on_both!(
    a_message_arrives_as_it_would_have_without_the_delay,
    one_that_was_handed_back_on_its_way_keeps_its_route_and_type,
    missing_delay_queues_are_an_error_that_says_what_to_declare,
    its_age_starts_when_it_is_due_behind_an_envelope_layer_too,
    a_follow_up_keeps_its_cause_and_is_not_delayed_again_by_a_retry_or_a_replay,
);
on_rabbitmq!(@logins a_user_id_is_checked_when_it_is_published_and_arrives_in_a_header);

async fn a_message_arrives_as_it_would_have_without_the_delay(world: &World) {
    let queues = ["q", "cc", "bcc"];
    let topology = queues.into_iter().fold(topology(), |all, queue| {
        all.queue(Queue::classic(queue)).bind(queue, "amq.direct", queue)
    });
    let broker = world.with(topology).await;
    let mut arrivals = Vec::new();
    for queue in queues {
        arrivals.push(Arrivals::at(world, queue).await);
        // Only a consumer that has subscribed is sure to be in time for a short time to live.
        eventually("it subscribes", async || world.status(queue).await.unwrap().consumers == 1)
            .await;
    }
    let plain = Outgoing::to_exchange("amq.direct", "q", Json(7));
    let finish = |message: Outgoing| {
        message
            .header("traceparent", TRACE)
            .header("CC", vec!["cc".into()])
            .header("BCC", vec!["bcc".into()])
            .priority(3)
            .time_to_live(secs(2))
    };
    world.send([finish(plain.clone())]).await;
    let due = schedule(world, finish(plain.delay(ms(4500)))).await;
    // Its time to live would end while it waits for the relay.
    sleep(ms(2200)).await;
    let _relay = start_relay(&broker);

    for mut arrivals in arrivals {
        let (_, at_once) = arrivals.next().await;
        let delayed = arrivals.expect(world, due, ON_TIME).await;
        let first_seen = delayed.envelope().first_seen();
        assert!(first_seen.duration_since(due).unwrap() < ms(1));
        let mut expected = at_once.properties().clone();
        expected
            .headers
            .insert("x-acemq-first-seen", tower_rabbitmq_layers::format::epoch_millis(first_seen));
        assert_eq!((delayed.properties(), delayed.body()), (&expected, at_once.body()));
        let envelope = delayed.envelope();
        assert_eq!((envelope.exchange(), envelope.routing_key()), ("amq.direct", "q"));
    }
}

async fn one_that_was_handed_back_on_its_way_keeps_its_route_and_type(world: &World) {
    let broker = world.with(topology()).await;
    world.send([Outgoing::raw("", "q", Properties::default(), "raw").delay(ms(100))]).await;
    let (service, mut calls) = scripted();
    let other = start(&broker, Relay::new(&broker).consumer(), service);
    calls.next().await.answer(Outcome::defer());
    let copy = calls.next().await;
    assert_eq!(copy.properties().headers.get("x-acemq-type"), Some(&delay::QUEUE.into()));
    other.task.abort();

    let _relay = start_relay(&broker);
    let mut arrivals = Arrivals::at(world, "q").await;
    // The abort may have lost the original's ack, and then that arrives too, with no id.
    let arrived = loop {
        let (_, message) = arrivals.next().await;
        if message.properties().message_id.is_some() {
            break message;
        }
    };
    assert_eq!((arrived.envelope().routing_key(), arrived.envelope().message_type()), ("q", "q"));
}

async fn a_follow_up_keeps_its_cause_and_is_not_delayed_again_by_a_retry_or_a_replay(
    world: &World,
) {
    let policy = RetryPolicy::fixed(2, secs(1)).rung_threshold(secs(1));
    let topology = Topology::new().delay_queues().queue(Queue::classic("in"));
    let broker = world.with(topology.work_queue("q", &policy)).await;
    let relay = start_relay(&broker);
    let follow_up = handler(|| async { Outcome::ack().and_publish(to_q("later", secs(1))) });
    let other = world.connect(Shutdown::new()).await;
    let _first = start(&other, Consumer::new(&other, "in"), follow_up);
    let (service, mut calls) = scripted();
    let _second = consume(&other, full_stack(policy, 1, service));
    let began = now();
    world.send([Outgoing::to_queue("in", "now").id("cause").header("traceparent", TRACE)]).await;

    let first = calls.next().await;
    assert_on_time(world, began + secs(1), now(), ON_TIME);
    // What follows would never arrive if it went back to the delay queues.
    relay.stop().await;
    let id = first.fail("not yet").envelope().id().to_owned();
    calls.next().await.fail("not yet");
    world.wait_for_depth("q.dlq", 1).await;
    Failures::of(&other, "q").replay().await.unwrap();

    let replayed = calls.next().await.ack();
    let envelope = replayed.envelope();
    assert_eq!((envelope.id(), envelope.causation_id()), (&*id, Some("cause")));
    let headers = &replayed.properties().headers;
    assert_eq!(headers.get("traceparent"), Some(&TRACE.into()));
    assert!(headers.keys().all(|name| !name.starts_with("tower-rabbitmq-delay-")), "{headers:?}");
}

async fn a_user_id_is_checked_when_it_is_published_and_arrives_in_a_header(world: &World) {
    let broker = world.with(topology()).await;
    let _relay = start_relay(&broker);
    let from = |login: &str| {
        let mut message = to_q("body", ms(100));
        message.properties_mut().user_id = Some(login.to_owned());
        message
    };
    let refusal = broker.publisher().send(from("another")).await.unwrap_err();
    assert_eq!(refusal.kind(), PublishErrorKind::Invalid);
    world.send([from(&world.name)]).await;
    let arrived = world.take_one("q").await;
    assert_eq!(arrived.properties().user_id, None);
    assert_eq!(
        arrived.properties().headers.get("tower-rabbitmq-user-id"),
        Some(&world.name.as_str().into())
    );
}

async fn missing_delay_queues_are_an_error_that_says_what_to_declare(world: &World) {
    let publisher = world.with(Topology::new().queue(Queue::classic("q"))).await.publisher();
    for is_mandatory in [true, false] {
        let error = publisher.send(to_q("body", HOUR).mandatory(is_mandatory)).await.unwrap_err();
        assert_eq!(error.kind(), PublishErrorKind::Unroutable);
        assert!(error.to_string().contains("Topology::delay_queues"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_could_never_be_delivered_is_refused_at_once() {
    use PublishErrorKind::{Invalid, TooLarge};
    let publisher = World::memory().with(topology()).await.publisher();
    let plain = || Outgoing::to_queue("q", "body");
    for (message, kind, words) in [
        (plain().delay(366 * DAY + ms(1)), Invalid, "about 367 days, and must not be over 366"),
        (plain().delay(Duration::MAX), Invalid, "over 366 days"),
        (plain().deliver_at(now() + 400 * DAY), Invalid, "400 days"),
        (Outgoing::to_queue("q".repeat(256), "body").delay(HOUR), Invalid, "256 bytes"),
        (plain().delay(HOUR).time_to_live(Duration::MAX), Invalid, "expiration"),
        (plain().delay(HOUR).header("CC", "not a list"), Invalid, "arrays"),
        (plain().delay(HOUR).header("large", "x".repeat(127 << 10)), TooLarge, "headers"),
        (Outgoing::unaddressed("value").delay(HOUR), Invalid, "nowhere to go"),
    ] {
        let stored = message.clone().into_parts().unwrap_err();
        for error in [stored, publisher.send(message).await.unwrap_err()] {
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_delay_and_the_last_address_count() {
    let world = World::memory();
    let _relay = start_relay(&world.with(topology()).await);
    let mut arrivals = Arrivals::at(&world, "q").await;

    let due = schedule(&world, to_q("twice", DAY).delay(HOUR)).await;
    arrivals.expect(&world, due, ON_TIME).await;

    let mut value = Outgoing::unaddressed("a handler's value").delay(HOUR);
    value.set_address("", "q");
    let due = schedule(&world, value).await;
    arrivals.expect(&world, due, ON_TIME).await;

    let (exchange, routing_key, properties, body) = to_q("stored", DAY).into_parts().unwrap();
    let stored = Outgoing::raw(exchange, routing_key, properties, body);
    let due = schedule(&world, stored.delay(HOUR)).await;
    arrivals.expect(&world, due, ON_TIME).await;

    let due = schedule(&world, Outgoing::raw("", "q", Properties::default(), "").delay(HOUR)).await;
    assert_eq!(arrivals.expect(&world, due, ON_TIME).await.properties(), &Properties::default());
}

#[tokio::test(start_paused = true)]
async fn a_rerun_derives_the_same_id_for_each_target() {
    let world = World::memory();
    let broker = world.with(topology().queue("in").queue("other")).await;
    let _relay = start_relay(&broker);
    let (service, mut calls) = scripted();
    let _consumer = start(&broker, Consumer::new(&broker, "in"), service);
    let cause = Outgoing::to_queue("in", "cause");
    world.send([cause.clone(), cause]).await;

    let first = Outcome::ack()
        .and_publish(Outgoing::to_queue("other", "body").delay(HOUR))
        .and_publish(to_q("body", HOUR));
    calls.next().await.answer(first);
    calls.next().await.answer(Outcome::ack().and_publish(to_q("body", secs(5))));

    let memory = world.memory.as_ref().unwrap();
    memory.settled().await;
    let id = |queue, place: usize| memory.messages(queue)[place].envelope().id().to_owned();
    assert_eq!(id("q", 0), id("q", 1));
    assert_ne!(id("q", 0), id("other", 0));
}

async fn its_age_starts_when_it_is_due_behind_an_envelope_layer_too(world: &World) {
    let (broker, (service, mut calls)) = (world.with(topology()).await, scripted());
    let _relay = start_relay(&broker);
    let stack = tower::ServiceBuilder::new()
        .layer(EnvelopeLayer::new())
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(1)).max_age(secs(5))));
    let _consumer = consume(&broker, stack.service(service));
    let mut stamped = Properties::default();
    stamped.timestamp = Some(now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs());
    world
        .send([to_q("ours", secs(8)), Outgoing::raw("", "q", stamped, "raw").delay(secs(8))])
        .await;

    calls.take(2).await.into_iter().for_each(|call| drop(call.fail("no")));
    assert_eq!(calls.take(2).await.iter().map(Call::attempt).collect::<Vec<_>>(), [2, 2]);
}
