//! A worker takes over a queue that another program declared, and changes nothing about it.

use reqwest::Method;
use serde_json::{Value, json};
use tower_rabbitmq::{topology::SideNames, *};

use crate::{
    finish,
    support::{process::Process, *},
};

on_rabbitmq!(a_foreign_queue_is_retried_dead_lettered_and_replayed_and_left_as_it_was);

const SOURCE: &str = "billing";
const DEAD: &str = "billing_dead";

async fn set_up_as_another_program_did(world: &World) {
    let put = async |path: &str, body| world.manage(Method::PUT, path, body).await;
    put("exchanges/$/events", json!({"type": "topic", "durable": true})).await;
    put("exchanges/$/graveyard", json!({"type": "fanout", "durable": true})).await;
    world.make_queue(SOURCE, json!({"x-queue-type": "quorum", "x-max-length": 10_000, "x-overflow": "reject-publish"})).await;
    world.make_queue(DEAD, json!({"x-queue-type": "classic"})).await;
    for (exchange, queue, key) in [("events", SOURCE, "invoice.*"), ("graveyard", DEAD, "")] {
        let path = format!("bindings/$/e/{exchange}/q/{queue}");
        world.manage(Method::POST, &path, json!({"routing_key": key})).await;
    }
    let policy = json!({"dead-letter-exchange": "graveyard", "delivery-limit": 15});
    world.set_policy("theirs", &format!("^{SOURCE}$"), policy).await;
    world.permit("^$", r"^(amq\.default|events)$", "^billing").await;
}

async fn definitions(world: &World) -> Value {
    world.manage(Method::GET, "definitions/$", json!({})).await
}

async fn a_foreign_queue_is_retried_dead_lettered_and_replayed_and_left_as_it_was(world: &World) {
    set_up_as_another_program_did(world).await;
    let before = definitions(world).await;
    assert_eq!(before["queues"].as_array().unwrap().len(), 2);
    let command = async |verb| {
        let (code, output) = finish(Process::spawn(&mut world.command(&[
            verb,
            SOURCE,
            "--dead-letter-queue",
            DEAD,
        ])))
        .await;
        assert_eq!(code, 0, "{output}");
        output
    };

    for (is_left_to_the_policy, reason) in [(false, "the ledger is closed"), (true, "rejected")] {
        let broker = world.connect(Shutdown::new()).await;
        let consumer = Consumer::new(&broker, SOURCE).declare(false);
        let consumer = match is_left_to_the_policy {
            true => consumer.reject_failures(true),
            false => {
                consumer.side_names(SideNames::new().dead_letter_queue(DEAD).parked_queue(DEAD))
            }
        };
        consumer.check().await.unwrap();
        let (service, mut calls) = scripted();
        let consumer =
            start(&broker, consumer, full_stack(RetryPolicy::fixed(3, ms(10)), 1, service));

        world.send([Outgoing::raw("events", "invoice.sent", Properties::default(), "42")]).await;
        for attempt in 1..=3 {
            assert_eq!(
                calls.next().await.fail("the ledger is closed").envelope().attempt(),
                attempt
            );
        }
        world.wait_for_depth(DEAD, 1).await;
        let failures = command("failures").await;
        assert!(failures.contains(reason), "{failures}");

        command("replay").await;
        let replayed = calls.next().await.ack();
        let envelope = replayed.envelope();
        assert_eq!(
            (text(&replayed), envelope.attempt(), envelope.routing_key()),
            ("42", 1, "invoice.sent")
        );
        assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
        consumer.stop().await;
        assert_eq!(world.resting_depth(SOURCE).await + world.resting_depth(DEAD).await, 0);
    }
    assert_eq!(definitions(world).await, before);
}
