//! Acks that are followed by a close, while the disk under the quorum queues is stalled.

use std::{num::NonZeroU32, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::mpsc, task::block_in_place, time::sleep};
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::{
    support::{node::Node, *},
    turn,
};

const HANDLERS: usize = 100;
/// Longer than acks gather at the start of a drain, so that each could go by itself.
const APART: Duration = ms(30);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_stalled_disk_repeats_nothing_unless_the_report_says_so() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    node.start().await;
    let mut failed = Vec::new();
    macro_rules! run {
        ($($scenario:ident),* $(,)?) => {$(
            let run = node.world().await.run(async |world| $scenario(&node, world).await);
            if AssertUnwindSafe(run).catch_unwind().await.is_err() {
                failed.push(stringify!($scenario));
                resume_disk(&node).await;
            }
        )*};
    }
    run!(
        handlers_finish_one_by_one,
        acks_and_requeues_alternate,
        the_stall_begins_before_the_drain,
        ordered_handlers_finish_one_by_one,
        an_ordered_consumer_that_acked_into_the_stall_is_in_doubt,
        a_replay_leaves_no_dead_letter_behind,
    );
    assert!(failed.is_empty(), "{failed:#?}");
}

async fn stall_disk(node: &Node) {
    node.ctl(&["eval", "sys:suspend(ra_log_wal)."]).await;
}

async fn resume_disk(node: &Node) {
    node.ctl(&["eval", "sys:resume(ra_log_wal)."]).await;
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Plain,
    WithOneWaiting,
    Ordered,
}

/// A consumer with all its handlers running, newest first, so that no frame settles two of them.
async fn busy(world: &World, shape: Shape) -> (Broker, Running, Vec<Call>) {
    let broker = world.with(Topology::new().queue("q")).await;
    let (service, mut calls) = scripted();
    world.send_numbers("q", HANDLERS + usize::from(shape == Shape::WithOneWaiting)).await;
    let consumer = Consumer::new(&broker, "q").prefetch(HANDLERS as u16 + 1);
    let consumer = if shape == Shape::Ordered {
        let by_body = OrderByKeyLayer::new(|message: &Message| message.body().clone());
        start(&broker, consumer, ServiceBuilder::new().layer(by_body).service(service))
    } else {
        start(&broker, consumer, ServiceBuilder::new().concurrency_limit(HANDLERS).service(service))
    };
    let mut running = calls.take(HANDLERS).await;
    running.sort_by_key(|call| std::cmp::Reverse(text(call).parse::<usize>().unwrap()));
    world.wait_for_depth("q", 0).await;
    (broker, consumer, running)
}

/// The delivery that waited goes back once the broker has answered the drain's cancel.
async fn begin_drain(world: &World, broker: &Broker) {
    broker.shutdown().trigger();
    world.wait_for_depth("q", 1).await;
}

async fn ack_one_by_one(running: Vec<Call>) {
    for call in running {
        call.ack();
        sleep(APART).await;
    }
}

/// Ends the drain under the stall, and returns its report with how many messages are then queued.
async fn stop_and_resume(node: &Node, world: &World, consumer: Running) -> (Report, usize) {
    let report = consumer.stop().await;
    resume_disk(node).await;
    (report, world.resting_depth("q").await)
}

async fn handlers_finish_one_by_one(node: &Node, world: &World) {
    let (broker, consumer, running) = busy(world, Shape::WithOneWaiting).await;
    begin_drain(world, &broker).await;
    stall_disk(node).await;
    ack_one_by_one(running).await;
    let (report, left) = stop_and_resume(node, world, consumer).await;
    assert_eq!((left, report.in_doubt()), (1, false));
}

async fn acks_and_requeues_alternate(node: &Node, world: &World) {
    let (broker, consumer, running) = busy(world, Shape::WithOneWaiting).await;
    begin_drain(world, &broker).await;
    stall_disk(node).await;
    for (index, call) in running.into_iter().enumerate() {
        call.answer(if index % 2 == 0 { Outcome::requeue() } else { Outcome::ack() });
    }
    let (report, left) = stop_and_resume(node, world, consumer).await;
    assert_eq!((left, report.in_doubt()), (HANDLERS / 2 + 1, false));
}

async fn the_stall_begins_before_the_drain(node: &Node, world: &World) {
    let (broker, consumer, mut running) = busy(world, Shape::Plain).await;
    stall_disk(node).await;
    let late = running.split_off(HANDLERS / 2);
    ack_one_by_one(running).await;
    broker.shutdown().trigger();
    ack_one_by_one(late).await;
    let (report, ()) = tokio::join!(consumer.stop(), resume_disk(node));
    assert_eq!((world.resting_depth("q").await, report.in_doubt()), (0, false));
}

async fn ordered_handlers_finish_one_by_one(node: &Node, world: &World) {
    let (broker, consumer, running) = busy(world, Shape::Ordered).await;
    stall_disk(node).await;
    broker.shutdown().trigger();
    ack_one_by_one(running).await;
    let (report, left) = stop_and_resume(node, world, consumer).await;
    assert_eq!((left, report.in_doubt()), (0, false));
}

async fn an_ordered_consumer_that_acked_into_the_stall_is_in_doubt(node: &Node, world: &World) {
    let (_broker, consumer, running) = busy(world, Shape::Ordered).await;
    stall_disk(node).await;
    ack_one_by_one(running).await;
    let (report, left) = stop_and_resume(node, world, consumer).await;
    assert!(left > 0 && report.in_doubt(), "{left} came back: {report}");
}

async fn a_replay_leaves_no_dead_letter_behind(node: &Node, world: &World) {
    // A replay reads 256 at a time, so its last read leaves much to do.
    const DEAD_LETTERS: usize = 500;
    // A classic queue takes the copies during the stall.
    let broker = world.with(Topology::new().queue(Queue::classic("q")).queue("q.dlq")).await;
    world.send_numbers("q.dlq", DEAD_LETTERS).await;

    // Reading needs the disk, so the replay is held for the stall once it has read everything.
    let (all_read, mut held) = mpsc::unbounded_channel();
    let hold = move |progress: replay::Progress| {
        let (release, released) = std::sync::mpsc::channel::<()>();
        if progress.seen == progress.total && all_read.send((progress, release)).is_ok() {
            let _ = block_in_place(|| released.recv());
        }
    };
    let failures = replay::Failures::of(&broker, "q").risk_delivery_limit(true);
    let failures = failures.rate(NonZeroU32::new(5000).unwrap()).on_progress(hold);
    let replaying = tokio::spawn(async move { failures.replay().await });
    let (progress, release) = held.recv().await.unwrap();
    assert!(progress.total - progress.matched > 100, "too little is left: {progress:?}");
    stall_disk(node).await;
    drop((held, release));

    replaying.await.unwrap().unwrap();
    resume_disk(node).await;
    assert_eq!((world.depth("q").await, world.resting_depth("q.dlq").await), (DEAD_LETTERS, 0));
}
