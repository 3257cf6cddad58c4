//! Sets a reminder for each number of seconds that it is given, and prints those that come due.
//!
//! On a real broker, stop it with Ctrl-C and start it again with no arguments: the reminders still come.
//!
//! ```text
//! ACEMQ_URL=memory:// cargo run --example reminders -- 5 2
//! ```

use std::time::Duration;

use tower_rabbitmq::{BoxError, Json, Settings, prelude::*};

const QUEUE: &str = "example.reminders";

async fn remind(envelope: Envelope, Json(seconds): Json<u64>) {
    // The age of a delayed message counts from its due time.
    println!("{seconds} s have passed, and {} ms more", envelope.age().as_millis());
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    broker.declare(Topology::new().delay_queues().queue(QUEUE)).await?;

    for argument in std::env::args().skip(1) {
        let seconds: u64 =
            argument.parse().map_err(|_| format!("{argument:?} is not a number of seconds"))?;
        let reminder = Outgoing::to_queue(QUEUE, Json(seconds)).delay(Duration::from_secs(seconds));
        broker.publisher().send(reminder).await?;
    }

    // It also runs the relay that moves delayed messages on.
    Worker::new(QUEUE, handler(remind)).run(&broker).await?;
    Ok(())
}
