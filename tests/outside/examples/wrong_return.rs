// it returns `()`, `Outcome`, or a `Result`
use tower_rabbitmq::*;

async fn place() -> bool {
    true
}

fn run(consumer: Consumer) {
    let _ = consumer.run(handler(place));
}

fn main() {}
