//! What `Consumer::accept_lossy_rungs` accepts. It is here since a replicated rung offers a refused
//! message again after 3 minutes, and on a node of our own after 5 s.

use std::collections::BTreeSet;

use tower_rabbitmq::*;

use crate::{
    support::{node::Node, *},
    turn,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn classic_rungs_lose_retries_to_a_full_classic_queue_and_replicated_ones_do_not() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    node.start().await;
    let policy = RetryPolicy::fixed(2, ms(200)).rung_threshold(ms(100));

    node.world()
        .await
        .run(async |world| {
            let broker = world.with(Topology::new().work_queue(capped("q", 5), &policy)).await;
            broker.delete_queue("q.retry.200ms.safe").await.unwrap();
            assert_eq!(
                world.diagnose("q").await.summary(),
                ["loss rung-at-most-once q.retry.200ms"]
            );
            expire_four_into_the_full_queue(world).await;
            assert!(world.take("q", 5).await.iter().all(|message| text(message) == "filler"));
            assert_eq!((world.depth("q").await, world.depth("q.dlq").await), (0, 0));
        })
        .await;

    node.world()
        .await
        .run(async |world| {
            let broker =
                world.with(Topology::new().replicated_work_queue(capped("q", 5), &policy)).await;
            assert_eq!(world.diagnose("q").await.summary(), [""; 0]);
            expire_four_into_the_full_queue(world).await;
            let (service, mut calls) = scripted();
            let consumer = consume(&broker, service);
            let mut bodies = BTreeSet::new();
            while bodies.len() < 5 {
                bodies.insert(text(&calls.next().await.ack()).to_owned());
            }
            assert!(bodies.iter().eq(["0", "1", "2", "3", "filler"]));
            consumer.task.abort();
        })
        .await;
}

async fn expire_four_into_the_full_queue(world: &World) {
    assert_eq!(world.fill("q").await, 5);
    world.send_numbers("q.retry.200ms", 4).await;
    world.wait_for_depth("q.retry.200ms", 0).await;
}
