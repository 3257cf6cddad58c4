use serde::Deserialize;
use tower_rabbitmq::{Json, Router, dedup::MemoryStore, prelude::*};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Charge {
    order_id: u64,
    cents: u64,
}

async fn charge(Json(charge): Json<Charge>) -> Outcome {
    let receipt = Outgoing::to_queue("receipts", Json((charge.order_id, charge.cents)));
    Outcome::ack().and_publish(receipt)
}

pub(crate) fn worker(queue: &str) -> Worker<impl Stack + Clone + use<>> {
    Worker::new(queue, Router::new().by_type("com.example.billing.Charge", handler(charge)))
        .envelope(EnvelopeLayer::new().type_header("__TypeId__"))
        .layer(DedupLayer::new(MemoryStore::new()))
}
