//! An order passes through three steps, each with a queue and retries of its own.
//!
//! With no argument it sends three orders through an in-process broker. With a URL it serves the
//! pipeline until it is stopped; send `{"id": 1, "cents": 500}` to the queue `fulfil.reserve`.
//!
//! ```text
//! cargo run --example pipeline
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{
    BoxError, Envelope, Json, MemoryBroker,
    prelude::*,
    slip::{self, Pipeline, SlipLayer},
};

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    cents: u64,
}

#[derive(Serialize, Deserialize)]
struct Reserved {
    order: Order,
    shelf: u64,
}

async fn reserve(Json(order): Json<Order>) -> Outcome {
    if order.cents == 0 {
        println!("order {} is empty", order.id);
        return slip::end_early();
    }
    let shelf = order.id % 40;
    Outcome::ack().and_publish(Outgoing::unaddressed(Json(Reserved { order, shelf })))
}

async fn charge(
    envelope: Envelope,
    Json(reserved): Json<Reserved>,
) -> Result<Json<Reserved>, BoxError> {
    // Stands in for a payment provider that is sometimes busy.
    if reserved.order.id.is_multiple_of(10) && envelope.attempt() == 1 {
        return Err("the payment provider is busy".into());
    }
    Ok(Json(reserved))
}

async fn ship(envelope: Envelope, Json(reserved): Json<Reserved>) {
    let Reserved { order, shelf } = reserved;
    println!("shipped {} from shelf {shelf} as {}", order.id, envelope.id());
}

fn step<S: Stack + Clone>(
    pipeline: &Pipeline,
    name: &str,
    policy: &RetryPolicy,
    work: S,
) -> Worker<impl Stack + Clone + use<S>> {
    Worker::new(pipeline.queue(name), work)
        .layer(SlipLayer::for_pipeline(pipeline))
        .retry(policy.clone())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = std::env::args().nth(1);
    let memory = MemoryBroker::new();
    let shutdown = Shutdown::on_signal()?;
    let broker = Broker::connect(url.as_deref().unwrap_or(memory.url()), &shutdown).await?;

    let fulfil = Pipeline::new("fulfil", ["reserve", "charge", "ship"])?;
    let policy = RetryPolicy::exponential(4, Duration::from_millis(100));
    broker.declare(Topology::new().replicated_pipeline(&fulfil, &policy)).await?;

    let supervisor = Supervisor::new(&broker)
        .worker(step(&fulfil, "reserve", &policy, handler(reserve)))
        .worker(step(&fulfil, "charge", &policy, handler(charge)))
        .worker(step(&fulfil, "ship", &policy, handler(ship)));

    if url.is_none() {
        for (id, cents) in [(9, 500), (10, 1200), (11, 0)] {
            broker.publisher().send(fulfil.start(Json(Order { id, cents }))).await?;
        }
        tokio::spawn(async move {
            memory.settled().await;
            shutdown.trigger();
        });
    }
    supervisor.run().await?;
    Ok(())
}
