use serde::Deserialize;
use tower_rabbitmq::{FromMessage, Json, Router, dedup::MemoryStore, prelude::*};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    message_id: Option<String>,
    conversation_id: Option<String>,
    message_type: Vec<String>,
    sent_time: Option<String>,
}

fn head(message: &Message) -> Option<Head> {
    Json::from_message(message, &()).ok().map(|Json(head)| head)
}

#[derive(Deserialize)]
struct Body<T> {
    message: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Charge {
    order_id: u64,
    cents: u64,
}

async fn charge(Json(Body { message: charge }): Json<Body<Charge>>) -> Outcome {
    let receipt = Outgoing::to_queue("receipts", Json((charge.order_id, charge.cents)));
    Outcome::ack().and_publish(receipt)
}

pub(crate) fn worker(queue: &str) -> Worker<impl Stack + Clone + use<>> {
    let envelope = EnvelopeLayer::new()
        .id_from(|message| head(message)?.message_id)
        .type_from(|message| head(message)?.message_type.into_iter().next())
        .correlation_id_from(|message| head(message)?.conversation_id)
        .first_seen_from(|message| {
            let sent: jiff::Timestamp = head(message)?.sent_time?.parse().ok()?;
            std::time::UNIX_EPOCH.checked_add(sent.as_duration().try_into().ok()?)
        });
    let router = Router::new().by_type("urn:message:Billing.Contracts:Charge", handler(charge));
    Worker::new(queue, router)
        .bind("Billing.Contracts:Charge", "")
        .envelope(envelope)
        .layer(DedupLayer::new(MemoryStore::new()))
}
