use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tower_rabbitmq::Outgoing;

use crate::support::{process::*, *};

on_rabbitmq!(
    the_readmes_worker_runs,
    the_tour_runs_twice_on_one_broker,
    the_service_handles_every_request_that_it_accepted
);

async fn the_readmes_worker_runs(world: &World) {
    let shown = include_str!("../../README.md").split("```rust,no_run\n").nth(1).unwrap();
    let shown = shown.split_once("```").unwrap().0;
    assert_eq!(include_str!("../../examples/worker.rs").split_once("\n\n").unwrap().1, shown);

    let (folder, broker) = (tempfile::tempdir().unwrap(), world.observer().await);
    let mut worker =
        Process::spawn(example("worker").env("AMQP_URL", &world.url).current_dir(&folder));
    let is_subscribed =
        async || broker.queue_status("orders").await.unwrap().is_some_and(|it| it.consumers == 1);
    eventually("it has subscribed", is_subscribed).await;
    for body in ["7", "-1", "seven"] {
        broker.publisher().send(Outgoing::to_queue("orders", body)).await.unwrap();
    }
    world.wait_for_depth("orders.dlq", 1).await;
    world.wait_for_depth("orders.parked", 1).await;
    worker.terminate().await;
    assert_eq!(std::fs::read_to_string(folder.path().join("last-order")).unwrap(), "7");
    assert_eq!(world.resting_depth("orders").await, 0);
}

async fn tour(args: &[&str]) {
    let mut tour = Process::spawn(example("orders").args(args));
    assert!(tour.exit().await.success(), "{}", tour.err.text());
    for part in [
        "acked",
        "a short wait",
        "on a rung",
        ".dlq: ",
        ".parked: ",
        "finished",
        "example.orders holds 2",
    ] {
        assert!(tour.out.text().contains(part), "no {part:?} in\n{}", tour.out.text());
    }
}

#[tokio::test]
async fn the_tour_needs_no_set_up() {
    tour(&[]).await;
}

async fn the_tour_runs_twice_on_one_broker(world: &World) {
    tour(&[&world.url]).await;
    tour(&[&world.url]).await;
}

async fn the_service_handles_every_request_that_it_accepted(world: &World) {
    let launch =
        || Process::spawn(example("service").env("ACEMQ_URL", &world.url).arg("127.0.0.1:0"));
    let mut service = launch();
    let base = address_when_ready(&service).await;
    let get = async |path| http().get(format!("{base}/{path}")).send().await.unwrap();

    // Each client posts until the server is gone.
    let client = async |first: u64| {
        let (client, mut accepted) = (http(), Vec::new());
        for id in first..first + 100_000 {
            let Ok(response) =
                client.post(format!("{base}/orders")).json(&json!({"id": id})).send().await
            else {
                break;
            };
            assert_eq!(response.status(), 202);
            accepted.push(id);
        }
        accepted
    };
    let deploy = async {
        service.wait_for(300, "invoiced").await;
        assert_eq!(get("readyz").await.status(), 200);
        assert_eq!(get("acemq-health").await.json::<Value>().await.unwrap()["status"], "up");
        assert!(
            get("acemq-metrics")
                .await
                .text()
                .await
                .unwrap()
                .contains(r#"acemq_consume_total{queue="orders",outcome="acked"}"#)
        );
        service.signal(Signal::SIGTERM);
    };
    let (accepted, ()) =
        tokio::join!(join_all((0..8).map(|index| client(index * 100_000))), deploy);
    assert!(service.exit().await.success(), "{}", service.err.text());

    // What the drain handed back is the next replica's.
    let (accepted, mut next): (BTreeSet<_>, _) =
        (accepted.concat().into_iter().collect(), launch());
    next.wait_for(1, "listening").await;
    let invoiced = |lines: [&Lines; 2]| {
        let ids = lines
            .into_iter()
            .flat_map(Lines::all)
            .filter_map(|line| line.strip_prefix("invoiced ")?.parse().ok());
        let mut ids: Vec<u64> = ids.collect();
        ids.sort_unstable();
        ids
    };
    eventually("all are invoiced", async || {
        invoiced([&service.out, &next.out]).len() >= accepted.len()
    })
    .await;
    next.terminate().await;
    assert_eq!(invoiced([&service.out, &next.out]), Vec::from_iter(accepted));
}
