//! The command takes a partitioned queue for one.

use serde_json::json;
use tower_rabbitmq::*;

use crate::{expect, run_json, support::*};

on_rabbitmq!(status_failures_replay_and_doctor_take_the_one_name);

async fn status_failures_replay_and_doctor_take_the_one_name(world: &World) {
    let ((service, mut calls), broker) = (scripted(), world.connect(Shutdown::new()).await);
    let task = tokio::spawn(Worker::new("q", service).partitions(3).retry(once()).run(&broker));
    broker.subscribed().await.unwrap();
    world
        .send((0..6).map(|key| Outgoing::to_exchange("q", "changed", "body").ordered_by(key)))
        .await;
    calls.take(6).await.into_iter().for_each(|call| drop(call.fail("no stock")));
    world.wait_for_depth("q.dlq", 6).await;
    Running { broker, task }.stop().await;

    expect(world, "failures q --risk-delivery-limit", 0, &["no stock", "6"]).await;
    expect(world, "replay q --risk-delivery-limit", 0, &["replayed 6 of 6"]).await;
    let status = run_json(world, "status q").await;
    assert_eq!((&status[0]["queue"], &status[0]["messages"]), (&json!("q"), &json!(6)));

    let management = world.management.replace("://", "://guest:guest@");
    let doctor = format!("doctor q --management {management}");
    let healthy = run_json(world, &doctor).await;
    let findings = healthy["findings"].as_array().unwrap();
    assert!(!findings.is_empty() && findings.iter().all(|it| it["queue"] == "q"), "{healthy}");

    let policy =
        json!({"pattern": "partition-2$", "definition": {"max-length": 1, "delivery-limit": 5}});
    world.manage(reqwest::Method::PUT, "policies/$/short", policy).await;
    world.delete_queue("q.parked").await;
    let (code, output) = crate::run(world, &doctor).await;
    assert_eq!((code, output.matches("[side-queue-missing]").count()), (6, 1), "{output}");
    assert!(output.contains(r#""q.partition-2"  [hidden-delivery-limit]"#), "{output}");
}
