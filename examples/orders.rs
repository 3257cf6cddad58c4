//! A tour of what can happen to a message. It needs no set-up, and ends by itself.
//!
//! ```text
//! cargo run --example orders
//! cargo run --example orders -- amqp://localhost
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tower::ServiceBuilder;
use tower_rabbitmq::{BoxError, Destination, Json, Next, from_fn, prelude::*};

const QUEUE: &str = "example.orders";

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
    quantity: u32,
}

async fn place_order(
    envelope: Envelope,
    shutdown: Shutdown,
    Json(order): Json<Order>,
) -> Result<(), BoxError> {
    match order.item.as_str() {
        _ if order.quantity == 0 => Err(fatal("nothing was ordered"))?,
        "coffee" if envelope.attempt() < 3 => Err("the warehouse is not answering")?,
        "piano" => {
            println!("   a deploy begins while this order is being placed");
            shutdown.trigger();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        _ => {}
    }
    Ok(())
}

/// A layer of our own, outermost, that tells what the others decided.
async fn narrate(message: Message, next: Next, done: mpsc::UnboundedSender<()>) -> Outcome {
    let attempt = message.envelope().attempt();
    let outcome = next.run(message).await;
    let (story, is_last) = match (outcome.verdict(), outcome.destination()) {
        (Verdict::Ack, _) => ("done, and acked".to_owned(), true),
        (_, Some(Destination::Source)) => {
            ("failed; a short wait in the consumer, then a retry".to_owned(), false)
        }
        (_, Some(Destination::Rung(wait))) => {
            (format!("failed; it waits {wait:?} on a rung queue, holding nothing here"), false)
        }
        (_, Some(Destination::DeadLetter)) => {
            (format!("to {QUEUE}.dlq: {}", outcome.reason()), true)
        }
        (_, Some(Destination::Parked)) => {
            (format!("to {QUEUE}.parked: {}", outcome.reason()), true)
        }
        _ => return outcome,
    };
    println!("   attempt {attempt}: {story}");
    if is_last {
        let _ = done.send(());
    }
    outcome
}

fn order(item: &str, quantity: u32) -> Outgoing {
    Outgoing::to_queue(QUEUE, Json(Order { item: item.to_owned(), quantity }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory://".to_owned());
    let broker = Broker::connect(&url, &Shutdown::on_signal()?).await?;

    // Waits of 0.5 s and 1 s. Rungs normally begin at 30 s; here at 1 s, to keep the tour short.
    let policy = RetryPolicy::exponential(3, Duration::from_millis(500))
        .rung_threshold(Duration::from_secs(1));
    broker.declare(Topology::new().replicated_work_queue(QUEUE, &policy)).await?;
    // On a real broker, the last tour left two orders waiting.
    broker.purge_queue(QUEUE).await?;

    let (done, mut next_step) = mpsc::unbounded_channel();
    let stack = ServiceBuilder::new()
        .layer(from_fn(move |message, next| narrate(message, next, done.clone())))
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(policy))
        .concurrency_limit(1)
        .timeout(Duration::from_secs(10))
        .layer(DrainGuardLayer::new())
        .service(handler(place_order));
    let consumer = tokio::spawn(Consumer::new(&broker, QUEUE).prefetch(10).run(stack));

    let tour = [
        ("1. A good order", vec![order("tea", 2)]),
        ("2. An order that fails twice", vec![order("coffee", 1)]),
        ("3. An order that can never succeed", vec![order("milk", 0)]),
        ("4. A body that is not an order", vec![Outgoing::to_queue(QUEUE, "<order/>")]),
        (
            "5. A slow order, with two more behind it",
            vec![order("piano", 1), order("tea", 1), order("tea", 3)],
        ),
    ];
    for (title, orders) in tour {
        println!("{title}");
        broker.publisher().send_all(orders).await.into_iter().collect::<Result<(), _>>()?;
        next_step.recv().await;
    }

    println!("   drained: {}", consumer.await??);
    let depth = async |queue: &str| {
        broker.queue_status(queue).await.map(|status| status.map_or(0, |it| it.messages))
    };
    // A quorum queue takes a moment to count what was handed back to it.
    for _ in 0..50 {
        if depth(QUEUE).await? < 2 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    println!("Nothing was lost:");
    for queue in [QUEUE.to_owned(), format!("{QUEUE}.dlq"), format!("{QUEUE}.parked")] {
        println!("   {queue} holds {}", depth(&queue).await?);
    }
    Ok(broker.close().await?)
}
