// .with_state(..)
use tower_rabbitmq::*;

async fn place(State(_limit): State<u32>) {}

fn run(consumer: Consumer) {
    let _ = consumer.run(handler(place));
}

fn main() {}
