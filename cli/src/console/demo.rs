//! A shop on `memory://` that has had a bad night. The bank and the warehouse are back, so a replay mends
//! their failures. A wrong address stays wrong.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{Envelope, Json, MemoryBroker, Queue, prelude::*};

use crate::{
    failed::{Failed, Result},
    session::Site,
};

pub(super) const QUEUES: [&str; 5] = ["checkout", "emails", "payments", "shipping", "stock"];
const ORDERS: u32 = 600;

#[derive(Deserialize, Serialize)]
struct Order {
    order: u32,
    customer: String,
    cents: u32,
}

async fn charge(envelope: Envelope, Json(Order { order, .. }): Json<Order>) -> Outcome {
    match order % 50 {
        7 => Outcome::reject(format!("the card of order {order} has expired")),
        _ if order % 3 == 0 && envelope.replay_count() == 0 => {
            Outcome::retry("the bank did not answer in 5000 ms")
        }
        _ => Outcome::ack(),
    }
}

async fn reserve(envelope: Envelope, Json(Order { order, .. }): Json<Order>) -> Outcome {
    match order % 40 == 4 && envelope.replay_count() == 0 {
        true => Outcome::retry("the warehouse's database is read-only"),
        false => Outcome::ack(),
    }
}

async fn ship(Json(Order { order, .. }): Json<Order>) -> Outcome {
    if order % 100 == 5 { Outcome::reject("there is no such address") } else { Outcome::ack() }
}

/// It runs until the shutdown.
pub(super) async fn open_shop(shutdown: &Shutdown) -> Result<Site> {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), shutdown).await?;
    let policy = RetryPolicy::fixed(3, Duration::from_millis(10));
    let emails = Queue::quorum("emails").argument("x-expires", 7 * 24 * 3600 * 1000);
    broker.declare(Topology::new().replicated_work_queue(emails, &policy)).await?;
    let shop = Supervisor::new(&broker)
        .worker(Worker::new("checkout", handler(async || {})).retry(policy.clone()))
        .worker(Worker::new("payments", handler(charge)).retry(policy.clone()))
        .worker(Worker::new("stock", handler(reserve)).retry(policy.clone()))
        .worker(Worker::new("shipping", handler(ship)).retry(policy));
    tokio::spawn(shop.run());
    broker.subscribed().await?;

    let send =
        async |message: Outgoing| broker.publisher().send(message).await.map_err(Failed::because);
    let commands =
        [("payments", "payment.charge"), ("stock", "stock.reserve"), ("shipping", "shipping.ship")];
    for order in 1..=ORDERS {
        let body = || {
            Json(Order {
                order,
                customer: format!("customer-{}", order % 97),
                cents: 499 + order * 37 % 9000,
            })
        };
        for (queue, kind) in
            commands.into_iter().chain((order % 15 == 0).then_some(("emails", "email.receipt")))
        {
            send(Outgoing::to_queue(queue, body()).message_type(kind)).await?;
        }
    }
    for order in ["A-17", "A-18"] {
        let of_an_old_client = Json(serde_json::json!({ "order": order }));
        send(Outgoing::to_queue("payments", of_an_old_client).message_type("payment.charge"))
            .await?;
    }
    Ok(Site::only(memory.url()))
}
