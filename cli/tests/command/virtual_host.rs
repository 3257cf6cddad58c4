//! `status`, `failures` and `doctor` with no queue named.

use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};
use tower_rabbitmq::*;

use crate::{diagnosis::Diagnosis, support::*, *};

on_rabbitmq!(
    every_kind_of_queue_is_in_its_place_and_the_worst_comes_first,
    two_thousand_queues_are_paged_through
);

fn columns(rows: &Value, names: &[&str]) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| names.iter().map(|&name| row[name].clone()).collect::<Value>())
        .collect()
}

async fn diagnose_all(world: &World) -> Diagnosis {
    Diagnosis::of(&mut command(world, &managed(world, "doctor"))).await
}

async fn every_kind_of_queue_is_in_its_place_and_the_worst_comes_first(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(60));
    let topology = Topology::new()
        .work_queue(Queue::classic("q"), &policy)
        .replicated_work_queue("idle", &policy);
    world.with(topology.partitioned_queue("parts", 3)).await;
    world.make_queue("log", json!({"x-queue-type": "stream"})).await;
    world.make_queue("brief", json!({"x-expires": 600_000})).await;
    world.make_queue("gone.dlq", json!({})).await;
    world
        .make_queue(
            "theirs",
            json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "theirs_error"}),
        )
        .await;
    world.make_queue("theirs_error", json!({})).await;
    assert_eq!(diagnose_all(world).await.summary(), ["advice consumer-timeout parts"]);

    kill(world, 0..2, "timed out").await;
    world.send_numbers("gone.dlq", 5).await;
    world.send_numbers("theirs_error", 1).await;
    world.send_numbers("parts.partition-2", 4).await;
    world.send_numbers("q.retry.1m.safe", 7).await;
    let rows = run_json(world, &managed(world, "status")).await;
    let expected = json!([
        ["parts", "unconsumed", 4, 0, 0],
        ["theirs_error", "unconsumed", 1, 0, 0],
        ["gone", "failures", 0, 0, 5],
        ["q", "failures", 0, 7, 2],
        ["theirs", "unknown", 0, 0, null],
        ["brief", "ok", 0, 0, 0],
        ["idle", "ok", 0, 0, 0],
        ["log", "ok", 0, 0, 0],
    ]);
    assert_eq!(columns(&rows, &["queue", "state", "messages", "waiting", "dead"]), expected);

    let groups = json_lines(world, &managed(world, "failures")).await.remove(0);
    assert_eq!(columns(&groups, &["queue", "count"]), json!([["gone", 5], ["q", 2]]));
    expect(
        world,
        &managed(world, "failures --reason timed"),
        0,
        &["QUEUE", r#""theirs_error" too, which has 1"#],
    )
    .await;
    assert!(!run(world, &managed(world, "failures --parked")).await.1.contains("the failures of"));
    let by_group = format!("replay q --dry-run --group {}", groups[1]["group"].as_str().unwrap());
    kill(world, 0..1, "timed out again").await;
    expect(world, &by_group, 0, &["would replay 2 of 3"]).await;

    // One that may not be read does not hide the others.
    world.send_numbers("idle.dlq", 1).await;
    world.set_policy("low", r"^idle\.dlq$", json!({"delivery-limit": 3})).await;
    world.set_policy("lossy", r"^parts\.parked$", json!({"message-ttl": 60_000})).await;
    expect(world, &managed(world, "failures"), 5, &["timed out", r#""idle" were not all read"#])
        .await;
    assert_eq!(
        diagnose_all(world).await.summary(),
        [
            "loss looks-count idle.dlq",
            "loss message-ttl parts.parked",
            "advice consumer-timeout parts"
        ]
    );

    for unlisted in ["status", "failures", "doctor"] {
        expect(world, unlisted, 2, &["--management"]).await;
    }
    for unnamed in [
        "replay",
        "discard --yes",
        "peek",
        "export",
        "doctor --reject-failures",
        "status --rung-prefix x",
    ] {
        expect(world, &managed(world, unnamed), 2, &["QUEUE"]).await;
    }
}

async fn two_thousand_queues_are_paged_through(world: &World) {
    let names = (0..667)
        .flat_map(|number| ["", ".dlq", ".parked"].map(|suffix| format!("q{number:03}{suffix}")));
    let broker = world.connect(Shutdown::new()).await;
    let declare =
        async |name| broker.declare(Topology::new().queue(Queue::classic(name))).await.unwrap();
    stream::iter(names).for_each_concurrent(16, declare).await;
    world.send_numbers("q666.parked", 2).await;
    world.set_policy("lossy", r"^q665\.dlq$", json!({"message-ttl": 60_000})).await;
    // It may read that one queue alone.
    world.permit(".*", ".*", r"^q666\.parked$").await;

    let rows = run_json(world, &managed(world, "status")).await;
    assert_eq!((rows.as_array().unwrap().len(), &rows[0]["queue"]), (667, &json!("q666")));
    let groups = run_json(world, &managed(world, "failures")).await;
    assert_eq!(columns(&groups, &["queue", "count"]), json!([["q666", 2]]));
    assert_eq!(diagnose_all(world).await.summary(), ["loss message-ttl q665.dlq"]);
    broker.close().await.unwrap();
    assert_eq!(
        world
            .manage(Method::GET, "queues/$?disable_stats=true", json!({}))
            .await
            .as_array()
            .unwrap()
            .len(),
        2001
    );
}
