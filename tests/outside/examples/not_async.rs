// a handler is an `async fn`
use tower_rabbitmq::*;

fn place(_body: String) {}

fn run(consumer: Consumer) {
    let _ = consumer.run(handler(place));
}

fn main() {}
