//! The recipes of `docs/celery.md` and `docs/other-producers.md`, each of which is a file here.

mod celery;
mod mass_transit;
mod spring;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::UNIX_EPOCH,
};

use serde_json::{Value, json};
use tower::util::MapResponseLayer;
use tower_rabbitmq::{replay::Failures, *};

use crate::support::*;

on_both!(spring_amqp, mass_transit_envelope);
on_rabbitmq!(@with_celery celery_task, celery_compresses_and_chains_a_single_task, celery_schedules_and_workflows_are_parked);

const ID: &str = "0b8c51de-3c0e-4a56-9d1b-6f2f1c7a9e01";
const CONVERSATION: &str = "5f0d7a42-91b3-4c8e-8a77-2d4e6b1c3f02";

#[test]
fn the_pages_show_the_code_that_is_tested() {
    let snippets = |page: &'static str| -> Vec<_> {
        page.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
    };
    assert_eq!(snippets(include_str!("../../../docs/celery.md")), [include_str!("celery.rs")]);
    assert_eq!(
        snippets(include_str!("../../../docs/other-producers.md"))[1..],
        [include_str!("spring.rs"), include_str!("mass_transit.rs")]
    );
}

/// One wait in the consumer, and one on a rung.
fn policy() -> RetryPolicy {
    RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100))
}

/// Takes the message that is in `queue` through its retries, a replay and a duplicate. Returns its
/// dead letter.
async fn fail_then_replay(
    world: &World,
    queue: &str,
    worker: Worker<impl Stack + Clone>,
    send_again: impl AsyncFn(),
) -> Message {
    let broker = world.connect(Shutdown::new()).await;
    let runs = Arc::new(AtomicU32::new(0));
    let fails_three_times =
        MapResponseLayer::new(move |outcome: Outcome| match runs.fetch_add(1, SeqCst) {
            ..3 => Outcome::retry("the ledger is away"),
            _ => outcome,
        });
    let worker = worker.layer(MapResponseLayer::new(Into::into)).layer(fails_three_times);
    let running = tokio::spawn(worker.retry(policy()).run(&broker));

    let dead_letters = format!("{queue}.dlq");
    let dead = world.take_one(&dead_letters).await;
    assert!(dead.envelope().error().unwrap().starts_with("exhausted 3 attempts"));
    assert_eq!((dead.envelope().id(), dead.envelope().correlation_id()), (ID, CONVERSATION));
    let put_back = Outgoing::raw("", dead_letters, dead.properties().clone(), dead.body().clone());
    world.send([put_back]).await;

    broker.declare(Topology::new().queue("receipts")).await.unwrap();
    assert_eq!(Failures::of(&broker, queue).replay().await.unwrap().matched, 1);
    let acked = || metric("acemq_consume_total", &[queue, "acked"]);
    eventually("the replay is acked", async || acked() == 1.0).await;
    send_again().await;
    eventually("the duplicate is acked", async || acked() == 2.0).await;
    broker.shutdown().trigger();
    running.await.unwrap().unwrap();

    let receipt = world.take_one("receipts").await;
    assert_eq!(text(&receipt), "[7,250]");
    assert_eq!(receipt.envelope().causation_id(), Some(ID));
    assert_eq!(receipt.envelope().correlation_id(), CONVERSATION);
    dead
}

async fn send_task(world: &World, queue: &str, options: Value) {
    let status = tokio::process::Command::new(server("TEST_CELERY_PYTHON"))
        .args(["-I", "-c", include_str!("send_task.py"), &world.url, queue, &options.to_string()])
        .status();
    assert!(status.await.unwrap().success());
}

async fn celery_task(world: &World) {
    let queue = world.unique("billing");
    let options = json!({"task_id": ID, "root_id": CONVERSATION});
    let send = async || send_task(world, &queue, options.clone()).await;
    // Celery declares the queue.
    send().await;

    let dead = fail_then_replay(world, &queue, celery::worker(&queue), send).await;
    assert_eq!(dead.envelope().message_type(), "billing.charge");
}

async fn celery_compresses_and_chains_a_single_task(world: &World) {
    let broker = world.with(Topology::new().queue("receipts")).await;
    for options in [json!({"compression": "gzip"}), json!({"chain": []})] {
        send_task(world, "q", options).await;
    }
    celery::worker("q").consumer(Consumer::stop_when_empty).run(&broker).await.unwrap();
    assert_eq!(world.depth("receipts").await, 2);
}

async fn celery_schedules_and_workflows_are_parked(world: &World) {
    // The worker declares the queue.
    let broker = world.connect(Shutdown::new()).await;
    let running = tokio::spawn(celery::worker("q").run(&broker));
    broker.subscribed().await.unwrap();
    let next = json!([{"task": "billing.thank", "args": [], "kwargs": {}, "options": {}}]);
    for options in [json!({"countdown": 600}), json!({"expires": 600}), json!({"chain": next})] {
        send_task(world, "q", options).await;
    }
    for parked in world.take("q.parked", 3).await {
        assert!(parked.envelope().error().unwrap().ends_with("a schedule or a workflow"));
    }
    broker.shutdown().trigger();
    running.await.unwrap().unwrap();
}

/// What a `RabbitTemplate` sends with a Jackson converter that creates message ids.
async fn spring_amqp(world: &World) {
    let queue = world.unique("billing");
    world.with(Topology::new().queue(Queue::classic(&queue))).await;
    let mut properties = Properties::default();
    properties.content_type = Some("application/json".into());
    properties.content_encoding = Some("UTF-8".into());
    properties.delivery_mode = Some(2);
    properties.priority = Some(0);
    properties.message_id = Some(ID.into());
    properties.correlation_id = Some(CONVERSATION.into());
    properties.headers.insert("__TypeId__", "com.example.billing.Charge");
    let message = Outgoing::raw("", &queue, properties, r#"{"orderId":7,"cents":250}"#);
    let send = async || world.send([message.clone()]).await;
    send().await;

    let dead = fail_then_replay(world, &queue, spring::worker(&queue), send).await;
    assert_eq!(dead.envelope().message_type(), "com.example.billing.Charge");
}

/// MassTransit publishes to a fanout exchange that is named for the type, with no routing key.
async fn mass_transit_envelope(world: &World) {
    let queue = world.unique("billing");
    let exchange = "Billing.Contracts:Charge";
    let topology = Topology::new()
        .exchange(Exchange::fanout(exchange))
        .queue(Queue::classic(&queue))
        .bind(&queue, exchange, "");
    world.with(topology).await;
    let body = json!({
        "messageId": ID,
        "requestId": null,
        "correlationId": null,
        "conversationId": CONVERSATION,
        "sourceAddress": "rabbitmq://localhost/shop",
        "destinationAddress": "rabbitmq://localhost/Billing.Contracts:Charge",
        "messageType": ["urn:message:Billing.Contracts:Charge", "urn:message:Billing.Contracts:IAudited"],
        "message": {"orderId": 7, "cents": 250},
        "expirationTime": null,
        "sentTime": "2023-11-14T22:13:20.1234567Z",
        "headers": {},
        "host": {"machineName": "web-1", "processId": 7},
    });
    let mut properties = Properties::default();
    properties.content_type = Some("application/vnd.masstransit+json".into());
    properties.delivery_mode = Some(2);
    let message = Outgoing::raw(exchange, "", properties, body.to_string());
    let send = async || world.send([message.clone()]).await;
    send().await;

    let dead = fail_then_replay(world, &queue, mass_transit::worker(&queue), send).await;
    assert_eq!(dead.envelope().message_type(), "urn:message:Billing.Contracts:Charge");
    assert_eq!(dead.envelope().first_seen(), UNIX_EPOCH + ms(1_700_000_000_123));
}
