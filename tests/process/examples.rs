use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::{process::*, *};

on_rabbitmq!(the_tour_runs_twice_on_one_broker, the_service_handles_every_request_that_it_accepted);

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
    let base = service.wait_for(1, "listening on ").await.replace("listening on ", "http://");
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
