//! `doctor` and `status`, for workers that have other names or that reject their failures.

use serde_json::json;
use tower_rabbitmq::{topology::SideNames, *};

use crate::{command, diagnosis::Diagnosis, expect, support::*};

on_rabbitmq!(
    side_queues_are_examined_under_the_names_that_are_given,
    workers_that_reject_need_a_route_to_a_queue_that_keeps_messages,
    a_rejected_message_is_followed_by_the_key_that_it_came_with,
    what_a_worker_rejects_is_found_and_replayed_without_configure,
);

async fn diagnose(world: &World, args: &str) -> Diagnosis {
    let args = format!("doctor {args} --management {}", world.administrator_url());
    Diagnosis::of(&mut command(world, &args)).await
}

async fn side_queues_are_examined_under_the_names_that_are_given(world: &World) {
    let names = SideNames::new()
        .dead_letter_queue("dead")
        .parked_queue("odd")
        .rung_prefix("wait.")
        .retry_exchange("back")
        .dead_letter_exchange("out");
    let source = Queue::quorum("q").side_names(names);
    world.with(Topology::new().work_queue(source, &RetryPolicy::fixed(2, secs(60)))).await;
    let holders = "q --dead-letter-queue dead --parked-queue odd --rung-prefix wait.";
    let all = format!("{holders} --retry-exchange back --dead-letter-exchange out");
    assert_eq!(diagnose(world, &all).await.summary(), [""; 0]);

    let mut status = command(world, &format!("status {holders}"));
    status.env("ACEMQ_CONSUMER__RETRY__ENABLED", "1");
    status.env("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "1m");
    let table = String::from_utf8(status.output().await.unwrap().stdout).unwrap();
    let words = table.split_whitespace().skip(3).collect::<Vec<_>>().join(" ");
    assert_eq!(words, "q 0 0 dead 0 0 odd 0 0 wait.1m 0 0 wait.1m.safe 0 0");

    world.set_policy("short", "^dead$", json!({"message-ttl": 1000})).await;
    world.delete_exchange("back").await;
    let diagnosis = diagnose(world, &all).await;
    assert_eq!(diagnosis.summary(), ["loss message-ttl dead", "stall return-binding-missing q"]);
    assert!(diagnosis.findings[1].commands[0].contains(r#""source":"back""#));
    expect(world, "doctor q --parked-queue q", 2, &["its own side queue"]).await;
}

async fn workers_that_reject_need_a_route_to_a_queue_that_keeps_messages(world: &World) {
    let queues = Topology::new().queue(Queue::classic("q")).queue(Queue::classic("graveyard"));
    let broker = world.with(queues).await;
    let summary = async || diagnose(world, "q --reject-failures").await.summary();
    assert_eq!(summary().await, ["loss no-dead-letter-exchange q"]);
    let remedy = diagnose(world, "q --reject-failures").await.findings.remove(0).commands;
    assert!(remedy[0].contains(r#""name":"q.dlq""#) && remedy[1].contains("q.dlq"), "{remedy:?}");

    world.set_policy("dead", "^q$", json!({"dead-letter-exchange": "amq.fanout"})).await;
    assert_eq!(summary().await, ["loss dead-letters-unroutable q"]);
    broker.declare(Topology::new().bind("graveyard", "amq.fanout", "")).await.unwrap();
    assert_eq!(summary().await, [""; 0]);
    world.set_policy("short", "^graveyard$", json!({"message-ttl": 1000})).await;
    assert_eq!(summary().await, ["loss message-ttl graveyard"]);

    world.permit_configuring("^$").await;
    let by_amqp = Diagnosis::of(&mut command(world, "doctor q --reject-failures")).await;
    assert!(by_amqp.not_checked.iter().any(|it| it.contains("the workers reject")));
}

async fn a_rejected_message_is_followed_by_the_key_that_it_came_with(world: &World) {
    let topology = Topology::new()
        .queue(Queue::classic("q").argument("x-dead-letter-exchange", "amq.direct"))
        .queue(Queue::classic("graveyard"))
        .bind("q", "amq.topic", "order.placed")
        .bind("graveyard", "amq.direct", "q");
    let broker = world.with(topology).await;
    let summary = async || diagnose(world, "q --reject-failures").await.summary();
    assert_eq!(summary().await, ["loss dead-letters-unroutable q"]);
    broker.declare(Topology::new().bind("graveyard", "amq.direct", "order.placed")).await.unwrap();
    assert_eq!(summary().await, [""; 0]);
}

async fn what_a_worker_rejects_is_found_and_replayed_without_configure(world: &World) {
    let queues =
        Topology::new().queue(Queue::quorum("q").as_written()).queue(Queue::classic("graveyard"));
    world.set_policy("dead", "^q$", json!({"dead-letter-exchange": "amq.fanout"})).await;
    world.with(queues.bind("graveyard", "amq.fanout", "")).await;
    world.permit_configuring("^$").await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let worker = Consumer::new(&broker, "q").declare(false).reject_failures(true);
    let worker = start(&broker, worker, service);
    world.send_numbers("q", 1).await;
    calls.next().await.answer(Outcome::reject("no"));
    world.wait_for_depth("graveyard", 1).await;

    let failures = format!("failures q --management {}", world.administrator_url());
    expect(world, &failures, 3, &["\"graveyard\"", "--dead-letter-queue"]).await;
    let replay = "replay q --dead-letter-queue graveyard --reason rejected";
    expect(world, replay, 0, &["replayed 1 of 1"]).await;
    assert_eq!(calls.next().await.ack().envelope().replay_count(), 1);
    worker.stop().await;
}
