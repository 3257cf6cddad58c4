//! Routing slips and pipelines.

#[path = "../support/mod.rs"]
mod support;

mod failures;
mod foreign;
mod process;
mod replies;
mod runs;

use tower::ServiceBuilder;
use tower_rabbitmq::{
    slip::{Pipeline, SlipLayer},
    *,
};

use self::support::*;

fn abc() -> Pipeline {
    Pipeline::new("p", ["a", "b", "c"]).unwrap()
}

fn step<S: Stack + Clone>(policy: RetryPolicy, work: S) -> impl Stack + Clone + use<S> {
    let slip = ServiceBuilder::new().layer(SlipLayer::for_pipeline(&abc()));
    full_stack(policy, 4, slip.service(work))
}

fn serve(broker: &Broker, queue: &str, stack: impl Stack) -> Running {
    start(broker, Consumer::new(broker, queue), stack)
}

fn output(body: &str) -> Outcome {
    Outcome::ack().and_publish(Outgoing::unaddressed(body))
}

fn with_headers<const N: usize>(
    mut message: Outgoing,
    headers: [(&str, HeaderValue); N],
) -> Outgoing {
    message.properties_mut().headers.extend(headers);
    message
}

fn header<'a>(message: &'a Message, name: &str) -> &'a HeaderValue {
    &message.properties().headers[name]
}
