use tower::ServiceBuilder;
use tower_rabbitmq::{dedup::MemoryStore, *};

use crate::support::*;

on_both!(a_duplicate_is_deferred_while_claimed_and_acked_unrun_once_handled);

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
