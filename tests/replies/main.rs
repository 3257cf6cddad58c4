//! Request and reply.

#[path = "../support/mod.rs"]
mod support;

mod answering;
mod asking;
mod faults;
mod orders;
mod peers;
mod process;

use tokio::task::JoinHandle;
use tower::Layer;
use tower_rabbitmq::{reply::*, *};

use self::support::*;

type Answer = JoinHandle<Result<Json<u64>, RequestError>>;

/// Its calls do not time out, however slow the machine.
async fn requester(broker: &Broker) -> Requester {
    Requester::start(broker).await.unwrap().timeout(secs(24 * 3600))
}

fn request(number: u64) -> Outgoing {
    Outgoing::to_queue("q", Json(number))
}

/// A request for `q` whose reply goes to the queue `replies`, where a test can count them.
fn request_to_count(number: u64) -> Outgoing {
    request(number).header("acemq-reply-to", "replies")
}

fn ask(requester: &Requester, request: Outgoing) -> Answer {
    let requester = requester.clone();
    tokio::spawn(async move { requester.ask(request).await })
}

async fn number(answer: Answer) -> u64 {
    answer.await.unwrap().unwrap().0
}

async fn error(answer: Answer) -> RequestError {
    answer.await.unwrap().unwrap_err()
}

fn value(number: u64) -> Outcome {
    Outcome::ack().and_publish(Outgoing::unaddressed(Json(number)))
}

fn doubler() -> impl Stack + Clone {
    ReplyLayer::new().layer(handler(|Json(number): Json<u64>| async move { Json(number * 2) }))
}

/// A responder on `q` that the test answers by hand.
fn respond(broker: &Broker, policy: RetryPolicy) -> (Running, Calls) {
    let (service, calls) = scripted();
    (consume(broker, ReplyLayer::new().layer(full_stack(policy, 100, service))), calls)
}

/// A connection that has declared the work queue `q`, and the queue `replies`.
async fn with_reply_queue(world: &World, policy: &RetryPolicy) -> Broker {
    world.with(Topology::new().work_queue("q", policy).queue(Queue::classic("replies"))).await
}

fn error_header(reply: &Message) -> Option<&str> {
    reply.header("acemq-error").and_then(HeaderValue::as_str)
}

fn address(request: &Message) -> String {
    address_of(request).unwrap().unwrap().to_owned()
}
