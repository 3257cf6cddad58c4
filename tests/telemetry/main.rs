//! Metrics, spans and logs. They have a binary of their own because the subscriber is global.

mod alerts;
mod gauges;
#[path = "../support/recording.rs"]
mod recording;
mod retries;
#[path = "../support/mod.rs"]
mod support;

use opentelemetry::trace::{SpanKind, Status};
use recording::recording;
use support::*;
use tower::ServiceBuilder;
use tower_rabbitmq::*;

on_both!(
    metrics_count_what_the_consumer_did,
    one_trace_runs_from_the_publish_through_every_retry,
    spans_have_the_current_attributes_beside_the_old,
    another_producers_id_and_type_are_in_the_span_and_the_log,
    a_batch_that_can_never_fill_is_warned_of_once
);

async fn metrics_count_what_the_consumer_did(world: &World) {
    let (queue, policy) =
        (world.unique("q"), RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100)));
    let (broker, (service, mut calls)) =
        (world.connect(Shutdown::builder().bound(secs(1)).build()).await, scripted());
    broker.declare(Topology::new().work_queue(&queue, &policy)).await.unwrap();
    let consumer = start(&broker, Consumer::new(&broker, &queue), full_stack(policy, 1, service));
    let no = || Outcome::retry("no");
    for answers in [
        vec![no(), no(), no()],
        vec![Outcome::reject("no")],
        vec![Outcome::park("no")],
        vec![Outcome::defer(), Outcome::ack()],
    ] {
        world.send_numbers(&queue, 1).await;
        for answer in answers {
            calls.next().await.answer(answer);
        }
    }
    world.send_numbers(&queue, 2).await;
    let _stuck = calls.next().await;
    world.wait_for_depth(&queue, 0).await;
    assert_eq!(metric("acemq_consume_in_flight", &[&queue]), 1.0);
    consumer.end().await.unwrap_err();

    for (name, label, expected) in [
        ("consume_total", "acked", 1),
        ("consume_total", "retried", 2),
        ("consume_total", "dead_lettered", 1),
        ("consume_total", "rejected", 1),
        ("consume_total", "parked", 1),
        ("consume_total", "in_progress", 1),
        ("consume_duration_count", "retried", 2),
        ("consume_attempts_sum", &queue, 1 + 2 + 3 + 5),
        ("consume_message_age_count", &queue, 8),
        ("consume_in_flight", &queue, 0),
        ("messages_retried_total", "consumer", 1),
        ("messages_retried_total", "broker", 1),
        ("messages_dead_lettered_total", "dead_lettered", 2),
        ("messages_dead_lettered_total", "parked", 1),
        ("messages_requeued_total", &queue, 1),
        ("messages_stranded_total", &queue, 1),
        ("drain_duration_count", &queue, 1),
        ("publish_total", "confirmed", 6),
        ("publish_duration_count", "confirmed", 6),
    ] {
        assert_eq!(
            metric(&format!("acemq_{name}"), &[&queue, label]),
            f64::from(expected),
            "{name} {label}"
        );
    }

    let exchange = world.unique("missing");
    let keys = (0..500).map(|key| Outgoing::to_exchange(&exchange, key.to_string(), "body"));
    world.connect(Shutdown::new()).await.publisher().send_all(keys).await;
    assert_eq!(
        metric("acemq_publish_total", &[&exchange, "unroutable"]),
        100.0,
        "the rest share one label"
    );
}

async fn one_trace_runs_from_the_publish_through_every_retry(world: &World) {
    let recording = recording();
    let (queue, policy) =
        (world.unique("q"), RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100)));
    let broker = world.with(Topology::new().work_queue(&queue, &policy).queue("next")).await;
    world.send([Outgoing::to_queue(&queue, "body").id("forged\nline")]).await;
    let fails = handler(|State(publisher): State<Publisher>| async move {
        publisher.send(Outgoing::to_queue("next", "body")).await?;
        Err::<(), BoxError>("\u{1b}[31mred\nline".into())
    });
    let consumer = start(
        &broker,
        Consumer::new(&broker, &queue),
        full_stack(policy, 1, fails.with_state(broker.publisher())),
    );
    world.wait_for_depth(&format!("{queue}.dlq"), 1).await;
    consumer.stop().await;

    let mut spans = recording.spans();
    let publish =
        spans.iter().find(|span| span.name == format!("{queue} publish")).unwrap().clone();
    spans.retain(|span| span.span_context.trace_id() == publish.span_context.trace_id());
    let attempts: Vec<_> =
        spans.iter().filter(|span| span.name == format!("{queue} process")).collect();
    assert_eq!((&publish.span_kind, attempts.len(), spans.len()), (&SpanKind::Producer, 3, 7));

    for (index, attempt) in attempts.iter().enumerate() {
        let attribute = |key| {
            attempt.attributes.iter().find(|it| it.key.as_str() == key).unwrap().value.to_string()
        };
        let outcome = if index < 2 { "retried" } else { "dead_lettered" };
        assert_eq!(
            (attempt.parent_span_id, &attempt.span_kind),
            (publish.span_context.span_id(), &SpanKind::Consumer)
        );
        assert_eq!(
            (attribute("messaging.acemq.attempt"), attribute("messaging.acemq.outcome")),
            ((index + 1).to_string(), outcome.into())
        );
        assert_eq!(
            (&*attempt.events[0].name, attempt.status != Status::Unset),
            (&*format!("message.{outcome}"), index == 2)
        );
        assert!(spans.iter().any(|span| span.name == "next publish"
            && span.parent_span_id == attempt.span_context.span_id()));
    }
    let log = recording.log();
    assert!(
        log.contains(r"red\nline")
            && !log.contains("\nline")
            && !log.contains('\u{1b}')
            && !log.contains(PASSWORD)
    );
}

async fn a_batch_that_can_never_fill_is_warned_of_once(world: &World) {
    recording();
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 9).await;
    let rejects = batch(|_: Vec<Bytes>| async { Outcome::reject("no") }).max_size(100);
    let consumer = start(&broker, Consumer::new(&broker, &queue).prefetch(3), rejects);
    world.wait_for_depth(&format!("{queue}.dlq"), 9).await;
    consumer.stop().await;
    assert_eq!(logged(&queue, "a prefetch of 3 can never fill a batch of 100"), 1);
}

async fn spans_have_the_current_attributes_beside_the_old(world: &World) {
    let recording = recording();
    let queue = world.unique("q");
    let missing = world.unique("missing");
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 1).await;
    broker.publisher().send(Outgoing::to_queue(&missing, "body")).await.unwrap_err();
    let rejects = handler(|| async { Outcome::reject("no") });
    let consumer = start(&broker, Consumer::new(&broker, &queue), rejects);
    world.wait_for_depth(&format!("{queue}.dlq"), 1).await;
    consumer.stop().await;

    let publish = recording.span(&format!("{queue} publish"));
    let failed = recording.span(&format!("{missing} publish"));
    let process = recording.span(&format!("{queue} process"));
    for (span, key, expected) in [
        (&publish, "messaging.operation", Some("publish")),
        (&publish, "messaging.operation.name", Some("publish")),
        (&publish, "messaging.operation.type", Some("send")),
        (&publish, "error.type", None),
        (&failed, "error.type", Some("unroutable")),
        (&process, "messaging.operation", Some("process")),
        (&process, "messaging.operation.name", Some("process")),
        (&process, "messaging.operation.type", Some("process")),
        (&process, "messaging.destination.name", Some(&queue)),
        (&process, "messaging.rabbitmq.destination.routing_key", Some(&queue)),
        (&process, "messaging.rabbitmq.message.delivery_tag", Some("1")),
        (&process, "error.type", Some("rejected")),
    ] {
        let found = span.attributes.iter().find(|it| it.key.as_str() == key);
        assert_eq!(found.map(|it| it.value.to_string()).as_deref(), expected, "{key}");
    }
}

async fn another_producers_id_and_type_are_in_the_span_and_the_log(world: &World) {
    let recording = recording();
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    let mut properties = Properties::default();
    properties.headers.extend([("id", "task-7"), ("task", "charge")]);
    world.send([Outgoing::raw("", &queue, properties, "body")]).await;
    let stack = ServiceBuilder::new()
        .layer(EnvelopeLayer::new().id_header("id").type_header("task"))
        .service(handler(|| async { Outcome::reject("no") }));
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    world.wait_for_depth(&format!("{queue}.dlq"), 1).await;
    consumer.stop().await;

    let process = recording.span(&format!("{queue} process"));
    for (key, expected) in [
        ("messaging.message.id", "task-7"),
        ("messaging.message.conversation_id", "task-7"),
        ("messaging.acemq.message_type", "charge"),
    ] {
        let found = process.attributes.iter().filter(|it| it.key.as_str() == key);
        assert_eq!(found.map(|it| it.value.to_string()).collect::<Vec<_>>(), [expected], "{key}");
    }
    assert_eq!(recording.lines(&[&queue, "message.dead_lettered", r#" id="task-7""#]).len(), 1);
}

fn logged(queue: &str, words: &str) -> usize {
    recording().lines(&[queue, words]).len()
}
