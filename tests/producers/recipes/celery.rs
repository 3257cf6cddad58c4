use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tower_rabbitmq::{Json, Router, body::CompressionLayer, dedup::MemoryStore, prelude::*};

/// A task's positional arguments, its keyword arguments, and the tasks that should follow it.
type Task<Args, Keywords> = Json<(Args, Keywords, BTreeMap<String, Value>)>;

#[derive(Deserialize)]
struct Amount {
    cents: u64,
}

async fn charge(Json(((order,), amount, _)): Task<(u64,), Amount>) -> Outcome {
    Outcome::ack().and_publish(Outgoing::to_queue("receipts", Json((order, amount.cents))))
}

/// Schedules and workflows are the work of Celery's own worker.
fn needs_celery(message: &Message) -> bool {
    let is_set = |name| message.header(name).is_some_and(|value| value.as_str().is_some());
    let has_tasks = |next: &Value| !next.is_null() && *next != json!([]);
    let task = serde_json::from_slice::<(Value, Value, BTreeMap<String, Value>)>(message.body());
    is_set("eta") || is_set("expires") || task.is_ok_and(|(.., next)| next.values().any(has_tasks))
}

pub(crate) fn worker(queue: &str) -> Worker<impl Stack + Clone + use<>> {
    let park = handler(|| async { Outcome::park("it has a schedule or a workflow") });
    let tasks = Router::new().by_fn(needs_celery, park).by_type("billing.charge", handler(charge));
    let envelope =
        EnvelopeLayer::new().id_header("id").type_header("task").correlation_id_header("root_id");
    // This is how Celery declares the queue, so either side may start first.
    Worker::new(Queue::classic(queue).as_written(), tasks)
        .envelope(envelope)
        .layer(DedupLayer::new(MemoryStore::new()))
        .layer(CompressionLayer::gzip()) // It reads what Celery compresses.
}
