//! Readers of streams, on the memory broker and on RabbitMQ.

#[path = "../support/mod.rs"]
mod support;

mod appending;
mod checkpoints;
mod failures;
mod foreign;
mod reading;
mod recovery;
mod steering;
mod transactions;

use support::*;
use tower_rabbitmq::{stream::*, *};

/// A connection that has declared the stream `s`.
async fn with_stream(world: &World) -> Broker {
    world.with(Topology::new().queue(Queue::stream("s"))).await
}

fn from_first(broker: &Broker) -> Reader {
    Reader::new(broker, "s", Start::First)
}

fn read(broker: &Broker, reader: Reader, stack: impl Stack) -> Running {
    Running { broker: broker.clone(), task: tokio::spawn(reader.run(stack)) }
}

async fn append(world: &World, body: &str) {
    world.send([Outgoing::to_queue("s", body.to_owned())]).await;
}

fn offset(message: &Message) -> u64 {
    Offset::from_message(message, &()).unwrap().0
}

async fn expect(calls: &mut Calls, expected: u64) -> Call {
    let call = calls.next().await;
    assert_eq!(offset(&call), expected);
    call
}

async fn ack_all(calls: &mut Calls, offsets: impl IntoIterator<Item = u64>) {
    for offset in offsets {
        expect(calls, offset).await.ack();
    }
}

/// The first message that a new reader gets.
async fn first_from(world: &World, start: Start) -> Message {
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, Reader::new(&broker, "s", start), service);
    let first = calls.next().await;
    broker.shutdown().trigger();
    let message = first.ack();
    running.stop().await;
    message
}

/// A stream's depth is seconds old on RabbitMQ, so this looks at where a new message lands.
async fn assert_length(world: &World, length: u64) {
    append(world, "the end").await;
    assert_eq!(text(&first_from(world, Start::Offset(length)).await), "the end");
}

/// Only the memory broker can say that nothing more will happen.
async fn assert_quiet(world: &World, calls: &mut Calls) {
    if world.is_paused() {
        tokio::time::sleep(secs(30)).await;
    }
    calls.assert_none();
}
