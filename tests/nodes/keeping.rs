//! Messages are kept where that depends on the node itself: its restart, its consumer timeout, its
//! store of metadata, and how soon a rung offers a refused message again.

use std::collections::BTreeSet;

use serde_json::json;
use tokio::time::Instant;
use tower_rabbitmq::{settle::Settlement, *};

use crate::{
    support::{node::Node, *},
    turn,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn waiting_and_stuck_messages_are_kept() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    node.start().await;
    // The broker looks for overdue deliveries once a minute, unless told otherwise.
    node.ctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 200)."]).await;
    node.world().await.run(a_full_dead_letter_queue_outlasts_the_consumer_timeouts).await;
    node.world().await.run(retries_wait_for_room_in_a_full_classic_queue).await;
    node.world().await.run(async |world| retries_write_no_metadata(&node, world).await).await;
    node.world().await.run(async |world| retries_outlast_a_stop(&mut node, world).await).await;
}

fn on_a_rung(wait: std::time::Duration) -> RetryPolicy {
    RetryPolicy::fixed(2, wait).rung_threshold(ms(1))
}

async fn fail_all(calls: &mut Calls, count: usize) {
    for call in calls.take(count).await {
        assert_eq!(call.fail("no").settlement().await, Settlement::Forwarded);
    }
}

async fn ack_distinct(calls: &mut Calls, count: usize) {
    let mut bodies = BTreeSet::new();
    let acking = async {
        while bodies.len() < count {
            bodies.insert(text(&calls.next().await.ack()).to_owned());
        }
    };
    let came_back = tokio::time::timeout(secs(60), acking).await;
    assert!(came_back.is_ok(), "{} of {count} were kept", bodies.len());
}

async fn a_full_dead_letter_queue_outlasts_the_consumer_timeouts(world: &World) {
    let queue =
        json!({"x-queue-type": "quorum", "x-delivery-limit": 2, "x-consumer-timeout": 1000});
    world.make_queue("q", queue).await;
    let broker = world.with_foreign(capped("q.dlq", 1)).await;
    world.fill("q.dlq").await;
    world.send_numbers("q", 1).await;
    // It is not told of the timeout, so each run ends with a closed channel.
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    for run in 1..=5 {
        let call = tokio::time::timeout(secs(60), calls.next()).await;
        let call = call.unwrap_or_else(|_| panic!("it was dropped before run {run}"));
        if run == 5 {
            broker.purge_queue("q.dlq").await.unwrap();
        }
        call.answer(Outcome::reject("no"));
    }
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;
}

async fn retries_wait_for_room_in_a_full_classic_queue(world: &World) {
    let policy = on_a_rung(secs(3));
    let broker = world.with(Topology::new().work_queue(capped("q", 5), &policy)).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 10, service));
    broker.subscribed().await.unwrap();
    for number in 0..10 {
        world.send([Outgoing::to_queue("q", Json(number))]).await;
    }
    fail_all(&mut calls, 10).await;
    consumer.stop().await;
    eventually("all have expired", async || {
        let safe = world.status("q.retry.3s.safe").await.map_or(0, |it| it.messages);
        world.depth("q.retry.3s").await == 0 && safe == 0
    })
    .await;

    let (service, mut calls) = scripted();
    let consumer = consume(&world.connect(Shutdown::new()).await, service);
    ack_distinct(&mut calls, 10).await;
    consumer.task.abort();
}

async fn retries_write_no_metadata(node: &Node, world: &World) {
    // Earlier versions keep their metadata in another store, unless told otherwise.
    if world.is_before(4, 2).await {
        node.ctl(&["enable_feature_flag", "--experimental", "khepri_db"]).await;
    }
    let writes = async || {
        let question = "maps:get(last_applied, ra:key_metrics({rabbitmq_metadata, node()})).";
        node.ctl(&["eval", question]).await.trim().parse::<u64>().unwrap()
    };
    let policy = on_a_rung(ms(5));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 1, service));
    broker.subscribed().await.unwrap();
    let before = writes().await;
    for _ in 0..200 {
        world.send_numbers("q", 1).await;
        calls.next().await.fail("no");
        calls.next().await.ack();
    }
    let written = writes().await - before;
    assert!(written <= 5, "{written} writes");
    consumer.stop().await;
}

async fn retries_outlast_a_stop(node: &mut Node, world: &World) {
    let wait = secs(8);
    let broker = world.with_queue(&on_a_rung(wait)).await;
    world.send_numbers("q", 50).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(on_a_rung(wait), 50, service));
    fail_all(&mut calls, 50).await;
    let due = Instant::now() + wait;
    node.stop();
    // The wait must end while the node is down, and only the clock tells of that.
    tokio::time::sleep_until(due).await;
    node.start().await;
    ack_distinct(&mut calls, 50).await;
    consumer.task.abort();
}
