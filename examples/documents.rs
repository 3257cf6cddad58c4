//! Documents of any size, compressed, encrypted, and kept in a folder if they are still large. It
//! needs no set-up, and ends by itself.
//!
//! ```text
//! cargo run --features compression,encryption --example documents
//! BODY_KEYS="2026-07=$(openssl rand -base64 32)" cargo run --features compression,encryption --example documents -- amqp://localhost
//! ```

use std::{env, time::Duration};

use tokio::sync::mpsc;
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{
    BoxError, State,
    body::{BodyLayer, ClaimCheckLayer, CompressionLayer, EncryptionLayer, FileStore},
    prelude::*,
};

const QUEUE: &str = "example.documents";
/// It is public, so it hides nothing.
const DEMO_KEYS: &str = "demo=000102030405060708090a0b0c0d0e0f";

async fn count_words(
    State(results): State<mpsc::UnboundedSender<String>>,
    envelope: Envelope,
    text: String,
) -> Result<(), BoxError> {
    let words = text.split_ascii_whitespace().count();
    Ok(results.send(format!("{} has {words} words", envelope.id()))?)
}

/// 24 MB, which is over RabbitMQ's limit for a message.
fn book() -> String {
    let words = ["alpha ", "bravo ", "delta ", "hotel ", "india ", "oscar ", "romeo ", "tango "];
    let chapter: String = (0..200_000).filter_map(|_| fastrand::choice(words)).collect();
    chapter.repeat(20)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::args().nth(1).unwrap_or_else(|| "memory://".to_owned());
    let broker = Broker::connect(&url, &Shutdown::on_signal()?).await?;

    // A real service shares a volume with its publishers, or uses a `BucketStore`.
    let folder = tempfile::tempdir()?;
    let store = FileStore::open(folder.path())?;
    let keyring = env::var("BODY_KEYS").as_deref().unwrap_or(DEMO_KEYS).parse()?;
    let bodies = BodyLayer::new()
        .compression(CompressionLayer::zstd())
        .encryption(EncryptionLayer::new(keyring))
        .claim_check(ClaimCheckLayer::new(store.clone()));

    let (results, mut next_result) = mpsc::unbounded_channel();
    let parked = results.clone();
    let tell = ParkLayer::new().inspect(move |message, outcome| {
        let _ = parked.send(format!("{} is parked: {}", message.envelope().id(), outcome.reason()));
    });
    let worker = Worker::new(QUEUE, handler(count_words).with_state(results))
        .bodies(bodies.clone())
        .park(tell)
        .concurrency(2); // This also bounds how many decoded bodies are in memory.
    let working = tokio::spawn(worker.run(&broker));
    broker.subscribed().await?;

    let publisher = ServiceBuilder::new().layer(bodies).service(broker.publisher());
    for (name, text) in [("note.txt", "back at noon".to_owned()), ("book.txt", book())] {
        publisher.clone().oneshot(Outgoing::to_queue(QUEUE, text).id(name)).await?;
    }
    // This one goes round the layer, as a stranger's would.
    broker.publisher().send(Outgoing::to_queue(QUEUE, "trust me").id("forged.txt")).await?;

    for _ in 0..3 {
        tokio::select! {
            Some(result) = next_result.recv() => println!("{result}"),
            () = broker.shutdown().draining() => break,
        }
    }
    broker.shutdown().trigger();
    working.await??;

    // Here nothing needs a stored body any more. A service chooses an age that outlasts its dead letters.
    let swept = store.sweep(Duration::ZERO).await?;
    println!("swept {} stored body of {} bytes", swept.bodies, swept.bytes);
    Ok(())
}
