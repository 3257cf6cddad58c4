use std::{collections::HashMap, sync::Arc};

use axum::{
    extract::State,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;
use tower_rabbitmq::Topology;

use crate::support::{node::free_port, process::*, *};

on_rabbitmq!(webhooks_respect_hosts_and_outlast_the_gateway);

/// Stands in for the gateway and every host behind it.
struct Gateway {
    requests: Mutex<HashMap<String, usize>>,
    slow_host: Semaphore,
}

async fn answer(State(gateway): State<Arc<Gateway>>, uri: Uri) -> Response {
    let host = uri.host().unwrap();
    let seen =
        *gateway.requests.lock().entry(host.to_owned()).and_modify(|seen| *seen += 1).or_insert(1);
    match (host, seen) {
        ("slow.test", _) => drop(gateway.slow_host.acquire().await),
        ("busy.test", 1) => {
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
        }
        ("later.test", _) => {
            return (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "100")]).into_response();
        }
        ("gone.test", _) => return StatusCode::GONE.into_response(),
        _ => {}
    }
    StatusCode::OK.into_response()
}

async fn webhooks_respect_hosts_and_outlast_the_gateway(world: &World) {
    world.with(Topology::new().work_queue("webhooks", &once())).await;
    let hosts = [vec!["slow"; 25], vec!["fast"; 5], vec!["busy", "later", "gone"]].concat();
    world
        .send(hosts.iter().map(|host| {
            order("webhooks", json!({"url": format!("http://{host}.test/"), "payload": {}}))
        }))
        .await;

    let address = format!("127.0.0.1:{}", free_port());
    let mut sender = Process::spawn(
        example("webhooks").env("ACEMQ_URL", &world.url).arg(format!("http://{address}")),
    );
    sender.err.nth(2, "the circuit breaker is open").await.unwrap();

    let gateway = Arc::new(Gateway { requests: Mutex::default(), slow_host: Semaphore::new(0) });
    let routes = axum::Router::new().fallback(answer).with_state(gateway.clone());
    let requests =
        |host: &str| gateway.requests.lock().get(&format!("{host}.test")).copied().unwrap_or(0);
    // A probe that goes to the slow host must get its answer, or the breaker would stay open.
    gateway.slow_host.add_permits(1);
    tokio::spawn(
        axum::serve(tokio::net::TcpListener::bind(address).await.unwrap(), routes).into_future(),
    );
    sender.err.nth(1, "the circuit breaker has closed").await.unwrap();
    let held = gateway.slow_host.acquire().await.unwrap();

    world
        .send(
            [(); 10]
                .map(|()| order("webhooks", json!({"url": "http://slow.test/", "payload": {}}))),
        )
        .await;
    let before = requests("slow");
    world.send([order("webhooks", json!({"url": "http://fast.test/", "payload": {}}))]).await;
    eventually("the other hosts are served", async || {
        requests("fast") == 6 && requests("busy") == 2
    })
    .await;
    assert!(requests("slow") - before <= 2, "two at a time");
    drop(held);

    eventually("the slow host is served", async || requests("slow") >= 35).await;
    assert_eq!(world.take_one("webhooks.retry.2m").await.envelope().attempt(), 2);
    let dead = world.take_one("webhooks.dlq").await;
    assert_eq!(
        (dead.envelope().attempt(), dead.envelope().error().unwrap().ends_with("410 Gone")),
        (1, true)
    );
    sender.terminate().await;
}
