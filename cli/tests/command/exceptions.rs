//! Losses that a client cannot prevent: that they happen, and that `doctor` finds them beforehand.

use serde_json::json;
use tower_rabbitmq::*;

use crate::support::*;

on_rabbitmq!(
    a_policy_for_the_queue_makes_its_dead_letters_vanish,
    an_expiry_policy_deletes_the_dead_letter_queue,
    a_dead_letter_exchange_that_routes_nowhere_drops_at_the_delivery_limit,
);

/// Has a consumer dead-letter three messages of `q`, and stops it.
async fn dead_letter_three(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    broker.subscribed().await.unwrap();
    for _ in 0..3 {
        world.send_numbers("q", 1).await;
        calls.next().await.answer(Outcome::reject("no")).settlement().await;
    }
    consumer.stop().await;
}

async fn a_policy_for_the_queue_makes_its_dead_letters_vanish(world: &World) {
    world.with_queue(&once()).await;
    for (key, value, id, left) in
        [("message-ttl", 2000, "message-ttl", 0), ("max-length", 1, "drop-head", 1)]
    {
        world.set_policy("for-the-source", "^q", json!({key: value})).await;
        let findings = world.diagnose("q").await.summary();
        assert!(findings.contains(&format!("loss {id} q.dlq")), "{findings:?}");

        dead_letter_three(world).await;
        world.wait_for_depth("q.dlq", left).await;
        assert_eq!((world.depth("q").await, world.depth("q.parked").await), (0, 0));
    }
}

async fn an_expiry_policy_deletes_the_dead_letter_queue(world: &World) {
    world.with_queue(&once()).await;
    dead_letter_three(world).await;
    world.set_policy("tidy", "dlq$", json!({"expires": 3_600_000})).await;
    assert_eq!(world.diagnose("q").await.summary(), ["loss queue-expires q.dlq"]);
    assert_eq!(world.depth("q.dlq").await, 3);

    // Asking for its depth would count as a use.
    world.set_policy("tidy", "dlq$", json!({"expires": 100})).await;
    eventually("it is gone", async || {
        world.diagnose("q").await.summary().contains(&"stall side-queue-missing q.dlq".to_owned())
    })
    .await;
    assert_eq!(world.status("q.dlq").await, None);
}

async fn a_dead_letter_exchange_that_routes_nowhere_drops_at_the_delivery_limit(world: &World) {
    let source = Queue::quorum("q").argument("x-delivery-limit", 1);
    world.with(Topology::new().work_queue(source, &once())).await;
    world.delete_exchange("acemq.dlx").await;
    assert_eq!(world.diagnose("q").await.summary(), ["loss dead-letters-unroutable q"]);

    world.send_numbers("q", 1).await;
    world.crash_with("q", 1, 1).await;
    assert_eq!(world.look_at("q").await, 1);
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
}
