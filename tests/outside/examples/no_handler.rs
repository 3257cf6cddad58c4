// wrap an async function in `handler(..)`
use tower_rabbitmq::*;

async fn place() {}

fn run(consumer: Consumer) {
    let _ = consumer.run(place);
}

fn main() {}
