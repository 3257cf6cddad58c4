//! What release 0.1 stores. The fixtures never change: a new format gets new ones beside them.

use std::io::Cursor;

use tower_rabbitmq::{replay::Failures, *};

use crate::support::*;

on_both!(
    an_export_opens_whole_also_when_edited_by_hand,
    stored_messages_open_and_are_still_written_so
);

const EXPORT: &str = include_str!("../fixtures/v1/export.jsonl");

fn stored(name: &str) -> Properties {
    let all: serde_json::Value =
        serde_json::from_str(include_str!("../fixtures/v1/messages.json")).unwrap();
    serde_json::from_value(all[name].clone()).unwrap()
}

#[test]
fn queue_arguments_are_unchanged() {
    let policy = RetryPolicy::exponential(3, secs(30));
    let plan =
        Topology::new().work_queue("orders", &policy).replicated_work_queue("billing", &policy);
    assert!(
        plan.to_string().lines().eq(include_str!("../fixtures/v1/topology.txt").lines()),
        "{plan}"
    );
}

async fn an_export_opens_whole_also_when_edited_by_hand(world: &World) {
    let failures = Failures::of(&world.with_queue(&once()).await, "q");
    for file in [
        EXPORT.to_owned(),
        format!("\u{feff}{}", EXPORT.replace('\n', " \r\n\t\r\n")),
        EXPORT.trim_end().to_owned(),
    ] {
        assert_eq!(failures.import(Cursor::new(file)).await.unwrap().matched, 3);
        let mut exported = Vec::new();
        failures.export(&mut exported).await.unwrap();
        assert_eq!(String::from_utf8(exported).unwrap(), EXPORT);
        failures.discard().await.unwrap();
    }
}

async fn stored_messages_open_and_are_still_written_so(world: &World) {
    let (policy, (service, mut calls)) = (RetryPolicy::fixed(2, secs(3600)), scripted());
    let broker =
        world.with(Topology::new().work_queue("q", &policy).bind("q", "amq.topic", "#")).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    for (before, (exchange, key), outcome, queue, after) in [
        ("fresh", ("amq.topic", "order.placed"), Outcome::retry("no"), "q.retry.1h", "retried"),
        ("retried", ("", "q"), Outcome::retry("no"), "q.dlq", "dead_lettered"),
        ("fresh", ("amq.topic", "order.placed"), Outcome::park("what"), "q.parked", "parked"),
    ] {
        world.send([Outgoing::raw(exchange, key, stored(before), "7")]).await;
        let seen = calls.next().await.answer(outcome);
        assert_eq!(
            (seen.envelope().id(), seen.envelope().routing_key()),
            ("order-7", "order.placed")
        );
        assert_eq!(world.take_one(queue).await.properties(), &stored(after));
    }

    world
        .send([
            Outgoing::raw("", "q.dlq", stored("dead_lettered"), "7"),
            Outgoing::raw("", "q.parked", stored("parked"), "7"),
        ])
        .await;
    Failures::of(&broker, "q").replay().await.unwrap();
    for _ in 0..2 {
        let replayed = calls.next().await.ack();
        assert_eq!(
            (replayed.envelope().attempt(), replayed.envelope().routing_key()),
            (1, "order.placed")
        );
    }
    consumer.stop().await;
}
