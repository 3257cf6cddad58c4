use tower::ServiceBuilder;
use tower_rabbitmq::{dedup::MemoryStore, *};

use crate::support::*;

on_both!(
    a_duplicate_is_deferred_while_claimed_and_acked_unrun_once_handled,
    a_message_is_recorded_only_once_its_copy_is_confirmed,
    a_crash_before_a_publish_is_confirmed_does_not_lose_it,
);

async fn a_duplicate_is_deferred_while_claimed_and_acked_unrun_once_handled(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let broker = world.with(Topology::new().queue(&queue).queue("q")).await;
    let dedup = DedupLayer::new(MemoryStore::new()).defer_for(ms(50));
    let stack = full_stack(
        RetryPolicy::fixed(2, ms(1)),
        5,
        ServiceBuilder::new().layer(dedup).service(service),
    );
    let (consumer, other) =
        (start(&broker, Consumer::new(&broker, &queue), stack.clone()), consume(&broker, stack));
    world.send([(); 2].map(|()| Outgoing::to_queue(&queue, "body").id("same"))).await;

    let first = calls.next().await;
    eventually("the twin is deferred", async || {
        metric("acemq_consume_total", &[&queue, "in_progress"]) >= 2.0
    })
    .await;
    first.fail("this releases the claim");
    calls.next().await.ack();
    eventually("both are acked", async || metric("acemq_consume_total", &[&queue, "acked"]) == 2.0)
        .await;
    calls.assert_none();

    world.send([Outgoing::to_queue("q", "another queue's copy").id("same")]).await;
    calls.next().await.ack();
    tokio::join!(consumer.stop(), other.stop());
}

async fn a_message_is_recorded_only_once_its_copy_is_confirmed(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let broker = world.with(Topology::new().queue(&queue)).await;
    let stack = ServiceBuilder::new()
        .layer(DedupLayer::new(MemoryStore::new()).defer_for(ms(50)))
        .service(service);
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    let message = Outgoing::to_queue(&queue, "body");
    let archive = || Outcome::ack().with_destination(Destination::Queue("archive".into()));

    // There is no archive yet, so the first copy is returned, and its duplicate is not acked meanwhile.
    world.send([message.clone()]).await;
    calls.next().await.answer(archive());
    world.send([message.clone()]).await;
    eventually("the duplicate waits", async || {
        metric("acemq_consume_total", &[&queue, "in_progress"]) > 0.0
    })
    .await;
    broker.declare(Topology::new().queue("archive")).await.unwrap();
    world.wait_for_depth("archive", 1).await;

    let acked = || metric("acemq_consume_total", &[&queue, "acked"]);
    eventually("both are acked", async || acked() == 2.0).await;
    consumer.stop().await;
    calls.assert_none();
    assert_eq!(world.depth("archive").await, 1);
}

async fn a_crash_before_a_publish_is_confirmed_does_not_lose_it(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue).queue(capped("next", 1))).await;
    world
        .send([Outgoing::to_queue("next", "in the way"), Outgoing::to_queue(&queue, "body")])
        .await;
    let hop = handler(|| async { Outcome::ack().and_publish(Outgoing::to_queue("next", "hop")) });
    let stack = ServiceBuilder::new().layer(DedupLayer::new(MemoryStore::new())).service(hop);

    let crashing = start(&broker, Consumer::new(&broker, &queue), stack.clone());
    let refusals = || metric("acemq_messages_set_aside_failed", &[&queue]);
    eventually("the publish is refused", async || refusals() >= 1.0).await;
    crashing.task.abort();
    world.wait_for_depth(&queue, 1).await;
    world.take_one("next").await;

    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    assert_eq!(text(&world.take_one("next").await), "hop");
    consumer.stop().await;
}
