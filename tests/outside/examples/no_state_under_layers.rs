// call `.with_state(..)`
use tower_rabbitmq::{State, prelude::*};

async fn place(State(_limit): State<u32>) {}

fn run(consumer: Consumer) {
    let layers = tower::ServiceBuilder::new().layer(DeadLetterLayer::new()).concurrency_limit(4);
    let _ = consumer.run(layers.service(handler(place)));
}

fn main() {}
