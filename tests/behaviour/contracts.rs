//! Typed messages, and the event that a dead letter announces.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_value_names_its_type_and_finds_its_handler_and_old_versions_are_upgraded,
    what_does_not_fit_a_type_is_set_aside_without_its_values,
    a_dead_letter_is_announced_from_its_decoded_body_and_a_retry_is_not,
);

#[derive(Debug, Deserialize, PartialEq, Serialize)]
struct Paid {
    cents: u64,
}

impl Contract for Paid {
    const TYPE: &str = "order.paid";
    const VERSION: u16 = 3;

    fn upgrade(from_version: u16, body: Value) -> Result<Self, BoxError> {
        match from_version {
            1 => Ok(Self { cents: 100 * serde_json::from_value::<u64>(body)? }),
            _ => Ok(serde_json::from_value(body)?),
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Refunded {
    cents: u64,
}

impl Contract for Refunded {
    const TYPE: &str = "order.refunded";
}

fn paid_in_version(version: u16, body: Value) -> Outgoing {
    Outgoing::to_queue("q", Json(body)).message_type(Paid::TYPE).version(version)
}

async fn a_value_names_its_type_and_finds_its_handler_and_old_versions_are_upgraded(world: &World) {
    let broker = world.with(Topology::new().queue("q").bind("q", "amq.topic", Paid::TYPE)).await;
    let (sender, mut seen) = mpsc::unbounded_channel();
    let paid =
        async |State(seen): State<mpsc::UnboundedSender<_>>, envelope: Envelope, paid: Paid| {
            seen.send(format!("paid {} in {}", paid.cents, envelope.version()))
        };
    let refunds = sender.clone();
    let refunded = async move |it: Refunded| refunds.send(format!("refunded {}", it.cents));
    let consumer =
        consume(&broker, Router::new().on(handler(paid).with_state(sender)).on(handler(refunded)));
    for (message, expected) in [
        (Outgoing::event("amq.topic", Paid { cents: 1 }), "paid 1 in 3"),
        (Outgoing::to_queue("q", Refunded { cents: 2 }), "refunded 2"),
        (paid_in_version(1, json!(3)), "paid 300 in 1"),
        (paid_in_version(2, json!({"cents": 4})), "paid 4 in 2"),
    ] {
        world.send([message]).await;
        assert_eq!(seen.recv().await.unwrap(), expected);
    }
    consumer.stop().await;
}

async fn what_does_not_fit_a_type_is_set_aside_without_its_values(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer =
        consume(&broker, full_stack(RetryPolicy::fixed(2, ms(1)), 1, handler(async |_: Paid| {})));
    for (message, place, words) in [
        (
            Outgoing::to_queue("q", Refunded { cents: 2 }),
            "q.parked",
            r#"its handler takes "order.paid""#,
        ),
        (paid_in_version(1, json!("s3cr3t")), "q.parked", "expected u64"),
        (paid_in_version(4, json!({"cents": 4})), "q.dlq", "2 attempts: its version is 4"),
    ] {
        world.send([message]).await;
        let set_aside = world.take_one(place).await;
        let reason = set_aside.envelope().error().unwrap();
        assert!(reason.contains(words) && !reason.contains("s3cr3t"), "{reason}");
    }
    consumer.stop().await;
}

async fn a_dead_letter_is_announced_from_its_decoded_body_and_a_retry_is_not(world: &World) {
    let (broker, (service, mut calls)) =
        (world.with(Topology::new().queue("events")).await, scripted());
    let folder = tempfile::tempdir().unwrap();
    let store = body::FileStore::open(folder.path()).unwrap();
    let bodies = body::BodyLayer::new().claim_check(body::ClaimCheckLayer::new(store));
    let worker = Worker::new("q", service)
        .layer(dead_letter::announce(|Paid { cents }| {
            Outgoing::to_queue("events", Refunded { cents })
        }))
        .retry(RetryPolicy::fixed(2, ms(1)))
        .bodies(bodies.clone());
    let task = tokio::spawn(worker.run(&broker));
    broker.subscribed().await.unwrap();
    world.send([Outgoing::to_queue("q", Refunded { cents: 1 })]).await;
    calls.next().await.answer(Outcome::reject("it is of another type"));

    world
        .send([bodies
            .encode(Outgoing::to_queue("q", Paid { cents: 2 }).id("failing"))
            .await
            .unwrap()])
        .await;
    for _ in 0..2 {
        calls.next().await.fail("no");
    }
    world.wait_for_depth("q.dlq", 2).await;
    let event = world.take_one("events").await;
    assert_eq!(
        (text(&event), event.envelope().causation_id()),
        (r#"{"cents":2}"#, Some("failing"))
    );
    Running { broker, task }.stop().await;
}
