// take the body as `Json<T>`
use tower_rabbitmq::*;

async fn place(_quantity: u32) {}

fn run(consumer: Consumer) {
    let _ = consumer.run(handler(place));
}

fn main() {}
