//! Keeps each account's changes in order, and shares the accounts among as many replicas as you start.
//!
//! ```text
//! cargo run --example partitions        # a replica; start several
//! cargo run --example partitions send   # ten changes for each of a hundred accounts
//! ```

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{BoxError, Json, prelude::*};

#[derive(Serialize, Deserialize)]
struct Change {
    account: u32,
    number: u32,
}

async fn apply(Json(change): Json<Change>) -> Result<(), BoxError> {
    let began = SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros();
    tokio::time::sleep(Duration::from_millis(10)).await; // The real work would go here.
    println!("{began} account {} change {}", change.account, change.number);
    Ok(())
}

async fn send(broker: &Broker) -> Result<(), BoxError> {
    for (number, account) in
        (0..10).flat_map(|number| (0..100).map(move |account| (number, account)))
    {
        let change = Outgoing::to_exchange("accounts", "changed", Json(Change { account, number }));
        broker.publisher().send(change.ordered_by(account)).await?;
    }
    Ok(broker.close().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("ACEMQ_URL").unwrap_or_else(|_| "amqp://localhost".to_owned());
    let broker = Broker::connect(&url, &Shutdown::on_signal()?).await?;
    if std::env::args().nth(1).as_deref() == Some("send") {
        return send(&broker).await;
    }
    Worker::new("accounts", handler(apply))
        .partitions(16)
        .task("announcer", async |broker, _| broker.subscribed().await.map(|()| println!("ready")))
        .run(&broker)
        .await?;
    Ok(())
}
