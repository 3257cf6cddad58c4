//! A service that quotes prices, and a caller that asks it. It needs no set-up, and ends by itself.
//!
//! ```text
//! cargo run --example replies
//! cargo run --example replies -- amqp://localhost
//! cargo run --example replies -- amqp://localhost serve    # only the service, until Ctrl-C
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{BoxError, Json, prelude::*, reply::Requester};

const QUEUE: &str = "example.quotes";

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
    quantity: u32,
}

#[derive(Serialize, Deserialize)]
struct Quote {
    cents: u64,
}

async fn quote(envelope: Envelope, Json(order): Json<Order>) -> Result<Json<Quote>, BoxError> {
    let each = match order.item.as_str() {
        "tea" => 250,
        "coffee" if envelope.attempt() == 1 => Err("the roaster is not answering")?,
        "coffee" => 300,
        _ => Err(fatal("we do not sell that"))?,
    };
    Ok(Json(Quote { cents: each * u64::from(order.quantity) }))
}

async fn ask_around(broker: Broker) -> Result<(), BoxError> {
    broker.subscribed().await?;
    let requester = Requester::start(&broker).await?.timeout(Duration::from_secs(20));
    let questions = [
        ("an answer", QUEUE, "tea"),
        ("an answer after a retry", QUEUE, "coffee"),
        ("a final failure", QUEUE, "piano"),
        ("a misspelt queue", "example.qoutes", "tea"),
    ];
    for (title, queue, item) in questions {
        let order = Order { item: item.to_owned(), quantity: 2 };
        match requester.ask::<Json<Quote>>(Outgoing::to_queue(queue, Json(order))).await {
            Ok(quote) => println!("{title}: {} cents", quote.cents),
            Err(error) => println!("{title}: {error} ({:?})", error.kind()),
        }
    }
    broker.shutdown().trigger();
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory://".to_owned());
    let broker = Broker::connect(&url, &Shutdown::on_signal()?).await?;

    // A caller is waiting, so the retries are few and quick.
    let policy = RetryPolicy::fixed(3, Duration::from_millis(100));
    let worker =
        Worker::new(QUEUE, handler(quote)).replies().retry(policy).timeout(Duration::from_secs(5));

    let mut supervisor = Supervisor::new(&broker).worker(worker);
    if std::env::args().nth(2).as_deref() == Some("serve") {
        let broker = broker.clone();
        supervisor = supervisor.task("announcement", async move {
            broker.subscribed().await.map(|()| println!("serving {QUEUE}"))
        });
    } else {
        supervisor = supervisor.task("caller", ask_around(broker.clone()));
    }
    supervisor.run().await?;
    Ok(())
}
