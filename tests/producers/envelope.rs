//! The envelope layer, on a first delivery and on every later one.

use std::time::{SystemTime, UNIX_EPOCH};

use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{replay::Failures, *};
use tower_rabbitmq_layers::format::epoch_millis;

use crate::support::*;

on_both!(
    every_delivery_and_the_dead_letter_have_the_producers_envelope,
    a_message_that_failed_before_the_layer_was_added_is_read_on_replay,
    an_age_limit_counts_from_the_timestamp,
    what_an_outcome_publishes_has_the_same_id_in_every_run,
);

const SENT: u64 = 1_700_000_000;

fn foreign() -> Properties {
    let mut properties = Properties::default();
    properties.kind = Some("refund".into());
    properties.correlation_id = Some("cart".into());
    properties.timestamp = Some(SENT);
    properties.headers.insert("event-id", 7);
    properties
}

fn layer() -> EnvelopeLayer {
    EnvelopeLayer::new().id_header("event-id")
}

fn values(message: &Message) -> (&str, &str, &str, SystemTime) {
    let envelope = message.envelope();
    (envelope.id(), envelope.message_type(), envelope.correlation_id(), envelope.first_seen())
}

#[track_caller]
fn assert_is_the_producers(message: &Message) {
    assert_eq!(values(message), ("7", "refund", "cart", UNIX_EPOCH + secs(SENT)));
}

async fn read(layer: EnvelopeLayer, message: Message) -> Message {
    layer
        .layer(tower::service_fn(async |message| Ok::<_, ()>(message)))
        .oneshot(message)
        .await
        .unwrap()
}

fn with(properties: Properties) -> Message {
    Message::builder().route("", "key").properties(properties).build()
}

async fn every_delivery_and_the_dead_letter_have_the_producers_envelope(world: &World) {
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let broker = world.with_queue(&policy).await;
    let (service, mut calls) = scripted();
    let stack = full_stack(policy, 1, Router::new().by_type("refund", service));
    let consumer = consume(&broker, layer().layer(stack));
    world.send([Outgoing::raw("", "q", foreign(), "body")]).await;

    assert_is_the_producers(&calls.next().await.answer(Outcome::defer()));
    for _ in 0..3 {
        assert_is_the_producers(&calls.next().await.fail("no"));
    }
    world.wait_for_depth("q.dlq", 1).await;
    Failures::of(&broker, "q").replay().await.unwrap();
    assert_is_the_producers(&calls.next().await.answer(Outcome::reject("no")));

    let dead = world.take_one("q.dlq").await;
    assert_is_the_producers(&dead);
    assert_eq!(dead.properties().message_id.as_deref(), Some("7"));
    consumer.stop().await;
}

async fn a_message_that_failed_before_the_layer_was_added_is_read_on_replay(world: &World) {
    for (outcome, queue) in [(Outcome::reject("no"), "q.dlq"), (Outcome::park("no"), "q.parked")] {
        let (service, mut calls) = scripted();
        let before = consume(&world.with_queue(&once()).await, service.clone());
        world.send([Outgoing::raw("", "q", foreign(), "body")]).await;
        assert_eq!(calls.next().await.answer(outcome).envelope().message_type(), "q");
        world.wait_for_depth(queue, 1).await;
        before.stop().await;

        let broker = world.connect(Shutdown::new()).await;
        let after = consume(&broker, layer().layer(service));
        Failures::of(&broker, "q").replay().await.unwrap();
        assert_is_the_producers(&calls.next().await.answer(Outcome::reject("no")));
        assert_is_the_producers(&world.take_one("q.dlq").await);
        after.stop().await;
    }
}

async fn an_age_limit_counts_from_the_timestamp(world: &World) {
    let policy = RetryPolicy::fixed(5, ms(1)).max_age(secs(3600));
    let broker = world.with_queue(&policy).await;
    // Inside the retry layer, which must go by what it finds all the same.
    let failing = layer().layer(handler(|| async { Outcome::retry("no") }));
    let consumer = consume(&broker, full_stack(policy, 1, failing));
    let now = epoch_millis(format::now()).unsigned_abs();

    for (timestamp, reason) in [
        (SENT, "exceeded the maximum message age"),
        (SENT * 1000, "exceeded the maximum message age"),
        (now / 1000, "exhausted 5 attempts"),
        (now, "exhausted 5 attempts"),
        (0, "exhausted 5 attempts"),
    ] {
        let mut properties = foreign();
        properties.timestamp = Some(timestamp);
        world.send([Outgoing::raw("", "q", properties, "body")]).await;
        let dead = world.take_one("q.dlq").await;
        assert!(dead.envelope().error().unwrap().starts_with(reason), "{timestamp}");
    }
    consumer.stop().await;
}

async fn what_an_outcome_publishes_has_the_same_id_in_every_run(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    let hop = handler(|| async { Outcome::ack().and_publish(Outgoing::to_queue("next", "hop")) });
    let consumer = consume(&broker, ServiceBuilder::new().layer(layer()).service(hop));
    world.send([(); 2].map(|()| Outgoing::raw("", "q", foreign(), "body"))).await;

    let hops = world.take("next", 2).await;
    assert_eq!(hops[0].envelope().id(), hops[1].envelope().id());
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_timestamp_is_read_in_any_unit_and_nonsense_is_ignored() {
    let sent = UNIX_EPOCH + secs(SENT);
    let dotnet_ticks = 638_355_968_000_000_000;
    for (timestamp, expected) in [
        (SENT, Some(sent)),
        (SENT * 1000 + 5, Some(sent + ms(5))),
        (SENT * 1_000_000, Some(sent)),
        (SENT * 1_000_000_000, Some(sent)),
        (0, None),
        (86_400, None),
        (dotnet_ticks, None),
        (u64::MAX, None),
    ] {
        let mut properties = Properties::default();
        properties.timestamp = Some(timestamp);
        let message = read(layer(), with(properties)).await;
        assert_eq!(
            message.envelope().first_seen(),
            expected.unwrap_or(format::now()),
            "{timestamp}"
        );
    }
}

#[tokio::test]
async fn our_own_message_reads_the_same_also_when_the_broker_has_stamped_it_anew() {
    let mut properties =
        Outgoing::to_queue("q", "body").correlation_id("cart").properties().clone();
    let plain = with(properties.clone());
    assert_eq!(values(&read(layer(), with(properties.clone())).await), values(&plain));

    properties.timestamp = properties.timestamp.map(|seconds| seconds + 60);
    assert_eq!(values(&read(layer(), with(properties)).await), values(&plain));
}

#[tokio::test]
async fn places_are_tried_in_order_and_what_cannot_be_used_is_ignored() {
    let mut properties = foreign();
    properties.headers.extend([("empty", ""), ("first", "a"), ("second", "b")]);
    let type_by = async |layer| {
        read(layer, with(properties.clone())).await.envelope().message_type().to_owned()
    };

    let unusable = || layer().type_header("missing").type_header("empty").type_from(|_| panic!());
    assert_eq!(type_by(unusable().type_header("first").type_header("second")).await, "a");
    assert_eq!(type_by(unusable()).await, "refund");

    for (length, has_id) in [(4096, true), (4097, false)] {
        let long = EnvelopeLayer::new().id_from(move |_| Some("x".repeat(length)));
        assert_eq!(read(long, with(foreign())).await.envelope().has_id(), has_id);
    }
}

#[tokio::test]
async fn a_stand_in_decides_nothing_and_a_layer_further_in_can_still_change_the_envelope() {
    let by_body = layer().type_from(|message| Some(text(message).to_owned()));
    let message = Message::builder().properties(foreign()).body("placed").build();
    release_readiness(&mut tower::Layer::layer(&by_body, handler(|| async {})), &message);
    let mut inner = read(by_body, message.clone()).await;

    inner.properties_mut().headers.insert("x-acemq-type", "renamed");
    assert_eq!((inner.envelope().id(), inner.envelope().message_type()), ("7", "renamed"));
    assert_eq!(message.envelope().message_type(), "placed");
}
