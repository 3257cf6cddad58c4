//! What a retry leaves in the log and the metrics, wherever it waits.

use std::time::Duration;

use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{
    dedup::{Claim, DedupStore, MemoryStore},
    *,
};

use crate::{recording::recording, support::*};

on_both!(
    a_retry_is_logged_with_its_causes_redacted_wherever_the_layer_stands,
    the_breaker_logs_its_cause_redacted,
    a_failed_service_is_logged_redacted,
    a_redaction_that_panics_hides_the_error_and_stops_nothing,
    retries_in_order_are_counted_and_timed_one_by_one,
    a_retry_that_a_full_queue_refuses_is_logged_and_counted,
    a_drain_during_a_wait_in_place_counts_the_run_once,
    a_store_that_is_away_is_logged_redacted,
    duplicates_are_counted,
);

const CARD: &str = "card-4242";
const REDACTED: &str = "the charge failed: **** was declined";

fn declined() -> anyhow::Error {
    anyhow::anyhow!("{CARD} was declined").context("the charge failed")
}

fn redacting() -> DeadLetterLayer {
    DeadLetterLayer::new().redact(|text| text.replace(CARD, "****"))
}

fn in_order() -> OrderByKeyLayer<()> {
    OrderByKeyLayer::new(|_| ())
}

fn always_declines() -> impl Stack + Clone {
    handler(|| async { Err::<(), _>(declined()) })
}

/// Starts `stack` on a new queue that holds one message.
async fn run_one(world: &World, queue: &str, stack: impl Stack) -> Running {
    recording();
    let broker = world.with(Topology::new().queue(queue)).await;
    world.send([Outgoing::to_queue(queue, "body").id("order-7")]).await;
    start(&broker, Consumer::new(&broker, queue), stack)
}

async fn a_retry_is_logged_with_its_causes_redacted_wherever_the_layer_stands(world: &World) {
    let retry = || RetryRungLayer::new(RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100)));
    let outside = || ServiceBuilder::new().layer(redacting()).layer(retry());
    let inside = || ServiceBuilder::new().layer(retry()).layer(redacting());
    let ordered = || ServiceBuilder::new().layer(in_order());
    let halves = ServiceBuilder::new()
        .layer(DeadLetterLayer::new().redact(|text| text.replace("half", "****")))
        .layer(retry())
        .layer(DeadLetterLayer::new().redact(|text| text.replace(CARD, "half")));
    let stacks = [
        outside().service(always_declines()).boxed(),
        inside().service(always_declines()).boxed(),
        halves.service(always_declines()).boxed(),
        ordered().service(outside().service(always_declines())).boxed(),
        ordered().service(inside().service(always_declines())).boxed(),
        ServiceBuilder::new()
            .layer(redacting())
            .layer(in_order())
            .layer(retry())
            .service(always_declines())
            .boxed(),
    ];
    for (index, stack) in stacks.into_iter().enumerate() {
        let queue = world.unique(&format!("q{index}"));
        let consumer = run_one(world, &queue, stack).await;
        world.wait_for_depth(&format!("{queue}.dlq"), 1).await;
        consumer.stop().await;
        for attempt in [" attempt=1", " attempt=2"] {
            let parts = [&queue, "message.retried", r#" id="order-7""#, attempt, REDACTED];
            assert_eq!(recording().lines(&parts).len(), 1, "stack {index},{attempt}");
        }
        assert_eq!(recording().lines(&[&queue, CARD]), [""; 0], "stack {index}");
    }
}

async fn the_breaker_logs_its_cause_redacted(world: &World) {
    let breaker = || CircuitBreakerLayer::new(|_| true).threshold(1);
    let stacks = [
        ServiceBuilder::new()
            .layer(redacting())
            .layer(breaker())
            .service(always_declines())
            .boxed(),
        ServiceBuilder::new()
            .layer(breaker())
            .layer(redacting())
            .service(always_declines())
            .boxed(),
    ];
    for (index, stack) in stacks.into_iter().enumerate() {
        let queue = world.unique(&format!("q{index}"));
        let consumer = run_one(world, &queue, stack).await;
        assert_logged_redacted(&queue, "the circuit breaker is open").await;
        consumer.stop().await;
    }
}

async fn a_failed_service_is_logged_redacted(world: &World) {
    let by_key = || ConcurrencyLimitByKeyLayer::new(1, |_| ());
    let stacks = [
        ServiceBuilder::new()
            .layer(redacting())
            .layer(by_key())
            .service(FailsToReady(|| declined().into()))
            .boxed(),
        ServiceBuilder::new()
            .layer(by_key())
            .layer(redacting())
            .service(FailsToReady(|| declined().into()))
            .boxed(),
    ];
    for (index, stack) in stacks.into_iter().enumerate() {
        let queue = world.unique(&format!("q{index}"));
        let consumer = run_one(world, &queue, stack).await;
        assert_logged_redacted(&queue, "a service failed").await;
        degraded_with(&Health::new(&consumer.broker), &["the cause is in the log"]).await;
        consumer.stop().await;
    }
}

async fn assert_logged_redacted(queue: &str, words: &str) {
    eventually(words, async || !recording().lines(&[queue, words]).is_empty()).await;
    assert_eq!(recording().lines(&[queue, CARD]), [""; 0]);
    assert_ne!(recording().lines(&[queue, words, REDACTED]), [""; 0]);
}

async fn a_redaction_that_panics_hides_the_error_and_stops_nothing(world: &World) {
    let queue = world.unique("q");
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(DeadLetterLayer::new().redact(|_| panic!("a mistake in the redaction")))
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(10))))
        .service(service);
    let consumer = run_one(world, &queue, stack).await;
    calls.next().await.fail(declined());
    assert_eq!(calls.next().await.ack().envelope().attempt(), 2);
    consumer.stop().await;
    assert_eq!(recording().lines(&[&queue, "message.retried", "panicked"]).len(), 1);
    assert_eq!(recording().lines(&[&queue, CARD]), [""; 0]);
}

async fn retries_in_order_are_counted_and_timed_one_by_one(world: &World) {
    let queue = world.unique("q");
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(in_order())
        .layer(RetryRungLayer::new(RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100))))
        .service(service);
    let consumer = run_one(world, &queue, stack).await;
    for answer in [Outcome::retry("no"), Outcome::defer(), Outcome::retry("no"), Outcome::ack()] {
        let call = calls.next().await;
        if world.is_paused() {
            tokio::time::advance(secs(1)).await;
        }
        call.answer(answer);
    }
    consumer.stop().await;

    for (name, label, expected) in [
        ("consume_total", "retried", 2),
        ("consume_total", "in_progress", 1),
        ("consume_total", "acked", 1),
        ("consume_total", &queue, 4),
        ("consume_duration_count", "retried", 2),
        ("consume_attempts_sum", &queue, 1 + 2 + 2 + 3),
        ("messages_retried_total", "consumer", 2),
        ("messages_retried_total", "broker", 0),
    ] {
        let found = metric(&format!("acemq_{name}"), &[&queue, label]);
        assert_eq!(found, f64::from(expected), "{name} {label}");
    }
    if world.is_paused() {
        assert_eq!(metric("acemq_consume_duration_sum", &[&queue, "retried"]), 2.0);
        assert_eq!(metric("acemq_consume_duration_sum", &[&queue, "acked"]), 1.0);
    }
}

async fn a_retry_that_a_full_queue_refuses_is_logged_and_counted(world: &World) {
    recording();
    let queue = world.unique("q");
    let capped = Queue::quorum(&queue).argument("x-max-length", 1);
    let broker = world.with(Topology::new().queue(capped)).await;
    world.send_numbers(&queue, 1).await;
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(redacting())
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(10))))
        .service(service);
    let consumer = start(&broker, Consumer::new(&broker, &queue).prefetch(1), stack);
    let first = calls.next().await;
    world.fill(&queue).await;
    first.fail(declined());
    // The first refusal only hands the message back.
    calls.next().await.fail(declined());

    let second = calls.next().await;
    assert_eq!(second.attempt(), 2);
    let parts = [&queue, "message.retried", "in_place=true", REDACTED];
    assert_eq!(recording().lines(&parts).len(), 1);
    assert_eq!(metric("acemq_messages_retried_total", &[&queue, "consumer"]), 1.0);
    assert_eq!(metric("acemq_consume_duration_count", &[&queue, "retried"]), 1.0);
    consumer.task.abort();
}

async fn a_drain_during_a_wait_in_place_counts_the_run_once(world: &World) {
    let queue = world.unique("q");
    let stack = ServiceBuilder::new()
        .layer(in_order())
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, secs(600))))
        .service(always_declines());
    let consumer = run_one(world, &queue, stack).await;
    let ended = |outcome| metric("acemq_consume_total", &[&queue, outcome]);
    eventually("it waits", async || ended("retried") > 0.0).await;
    consumer.stop().await;
    assert_eq!((ended("retried"), ended("requeued")), (1.0, 1.0));
    assert_eq!(metric("acemq_consume_duration_sum", &[&queue, "requeued"]), 0.0);
}

struct Broken;

impl DedupStore for Broken {
    type Token = ();

    async fn claim(&self, _: &str, _: Duration, _: &mut Message) -> Result<Claim<()>, BoxError> {
        Err(declined().into())
    }

    async fn commit(&self, (): ()) -> Result<(), BoxError> {
        unreachable!("it grants no claim")
    }

    async fn release(&self, (): ()) -> Result<(), BoxError> {
        unreachable!("it grants no claim")
    }
}

async fn a_store_that_is_away_is_logged_redacted(world: &World) {
    let queue = world.unique("q");
    let stack = ServiceBuilder::new()
        .layer(redacting())
        .layer(DedupLayer::new(Broken))
        .service(handler(|| async {}));
    let consumer = run_one(world, &queue, stack).await;
    assert_logged_redacted(&queue, "the deduplication store is away").await;
    consumer.stop().await;
}

async fn duplicates_are_counted(world: &World) {
    let queue = world.unique("q");
    let stack = ServiceBuilder::new()
        .concurrency_limit(1)
        .layer(DedupLayer::new(MemoryStore::new()))
        .service(handler(|| async {}));
    let consumer = run_one(world, &queue, stack).await;
    let ids = ["order-7", "order-8", "order-7"];
    world.send(ids.map(|id| Outgoing::to_queue(&queue, "body").id(id))).await;
    let acked = || metric("acemq_consume_total", &[&queue, "acked"]);
    eventually("all are acked", async || acked() == 4.0).await;
    consumer.stop().await;
    assert_eq!(metric("acemq_consume_duplicates_total", &[&queue]), 2.0);
}
