//! What releases have stored. The fixtures never change: a new format gets new ones beside them.

use std::io::Cursor;

use tower_rabbitmq::{replay::Failures, *};

use crate::support::*;

on_both!(
    an_export_opens_whole_also_when_edited_by_hand,
    stored_messages_open_and_are_written_in_the_latest_format,
    queues_and_waiting_messages_of_earlier_releases_are_taken_over,
    acemq_may_declare_its_layout_before_and_after_a_work_queue,
);

const EXPORT: &str = include_str!("../fixtures/v1/export.jsonl");

/// Oldest first. The second format changed none of these.
const MESSAGES: [&str; 2] =
    [include_str!("../fixtures/v1/messages.json"), include_str!("../fixtures/v3/messages.json")];

fn stored_in(format: &str, name: &str) -> Properties {
    let all: serde_json::Value = serde_json::from_str(format).unwrap();
    serde_json::from_value(all[name].clone()).unwrap()
}

fn stored(name: &str) -> Properties {
    stored_in(MESSAGES[0], name)
}

const FIRST_TOPOLOGY: &str = include_str!("../fixtures/v1/topology.txt");
const SECOND_TOPOLOGY: &str = include_str!("../fixtures/v2/topology.txt");

/// Declares a printed plan word for word, as the program that printed it would.
fn as_printed<'a>(plan: impl Iterator<Item = &'a str>) -> Topology {
    plan.fold(Topology::new(), |topology, line| {
        let words: Vec<_> = line.split(' ').map(|word| word.trim_matches('"')).collect();
        match words[..] {
            ["direct", "exchange", name] => topology.exchange(Exchange::direct(name)),
            ["binding", exchange, "->", queue, "for", "key", key] => {
                topology.bind(queue, exchange, key)
            }
            [kind, "queue", name, ref arguments @ ..] => {
                let queue = Queue::classic(name).argument("x-queue-type", kind).as_written();
                topology.queue(arguments.iter().fold(queue, |queue, argument| {
                    let (name, value) = argument.split_once('=').unwrap();
                    match value.parse::<i64>() {
                        Ok(number) => queue.argument(name, number),
                        Err(_) => queue.argument(name, value.trim_matches('"')),
                    }
                }))
            }
            _ => panic!("{line}"),
        }
    })
}

fn acemq_layout() -> Topology {
    as_printed(FIRST_TOPOLOGY.lines().filter(|line| !line.contains("billing")))
}

async fn acemq_may_declare_its_layout_before_and_after_a_work_queue(world: &World) {
    let policy = RetryPolicy::exponential(3, secs(30));
    for acemq_is_first in [true, false] {
        if acemq_is_first {
            world.with(acemq_layout()).await;
        }
        // Its consumer has a rung more than it has declared, which AceMQ may want too.
        let broker = world
            .with(Topology::new().work_queue("orders", &RetryPolicy::fixed(2, secs(30))))
            .await;
        let consumer =
            start(&broker, Consumer::new(&broker, "orders").rungs(&policy), handler(|| async {}));
        broker.subscribed().await.unwrap();
        world.with(acemq_layout()).await;
        consumer.stop().await;
        for queue in ["", ".dlq", ".parked", ".retry.30s", ".retry.1m"] {
            world.delete_queue(&format!("orders{queue}")).await;
        }
    }
}

async fn queues_and_waiting_messages_of_earlier_releases_are_taken_over(world: &World) {
    let earlier = as_printed(FIRST_TOPOLOGY.lines().chain(SECOND_TOPOLOGY.lines()));
    world.with(earlier.clone()).await;
    let mut not_due = stored("retried");
    not_due.headers.insert(
        "tower-rabbitmq-not-before",
        tower_rabbitmq_layers::format::epoch_millis(format::now() + secs(2)),
    );
    not_due.headers.insert("tower-rabbitmq-due-on", "capped");
    let waiting = [
        "orders.retry.30s",
        "billing.retry.30s",
        "shared.retry.2s",
        "replicated.retry.2s",
        "plain",
    ];
    world.send(waiting.map(|queue| Outgoing::raw("", queue, stored("retried"), "7"))).await;
    world.send([Outgoing::raw("", "capped", not_due, "7")]).await;

    let (first, second) = (
        RetryPolicy::exponential(3, secs(30)),
        RetryPolicy::fixed(3, secs(2)).rung_threshold(secs(1)),
    );
    let today = Topology::new()
        .work_queue("orders", &first)
        .replicated_work_queue("billing", &first)
        .queue("plain")
        .queue(Queue::quorum("capped").argument("x-max-length", 100))
        .work_queue("shared", &second)
        .replicated_work_queue("replicated", &second);
    let broker = world.with(today).await;
    let (service, mut calls) = scripted();
    let queues = ["billing", "capped", "orders", "plain", "replicated", "shared"];
    let consumers = queues.map(|queue| {
        start(
            &broker,
            Consumer::new(&broker, queue),
            full_stack(second.clone(), 1, service.clone()),
        )
    });

    // Each comes back, and then gets through one retry of today's.
    let mut done = Vec::new();
    while done.len() < queues.len() {
        let call = calls.next().await;
        assert_eq!(
            (call.envelope().id(), call.envelope().routing_key()),
            ("order-7", "order.placed")
        );
        match call.attempt() {
            2 => drop(call.fail("no")),
            _ => done.push(call.ack().source().queue().to_owned()),
        }
    }
    done.sort();
    assert_eq!(done, queues);
    for consumer in consumers {
        consumer.stop().await;
    }
    // A replica of the earlier release can still start.
    world.with(earlier).await;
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

async fn stored_messages_open_and_are_written_in_the_latest_format(world: &World) {
    for format in MESSAGES {
        open_and_write(world, |name| stored_in(format, name)).await;
    }
}

async fn open_and_write(world: &World, stored: impl Fn(&str) -> Properties) {
    let (policy, (service, mut calls)) = (RetryPolicy::fixed(2, secs(3600)), scripted());
    let broker =
        world.with(Topology::new().work_queue("q", &policy).bind("q", "amq.topic", "#")).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    for (before, (exchange, key), outcome, queue, after) in [
        (
            "fresh",
            ("amq.topic", "order.placed"),
            Outcome::retry("no"),
            "q.retry.1h.safe",
            "retried",
        ),
        ("retried", ("", "q"), Outcome::retry("no"), "q.dlq", "dead_lettered"),
        ("fresh", ("amq.topic", "order.placed"), Outcome::park("what"), "q.parked", "parked"),
    ] {
        world.send([Outgoing::raw(exchange, key, stored(before), "7")]).await;
        let seen = calls.next().await.answer(outcome);
        assert_eq!(
            (seen.envelope().id(), seen.envelope().routing_key()),
            ("order-7", "order.placed")
        );
        assert_eq!(world.take_one(queue).await.properties(), &stored_in(MESSAGES[1], after));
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
