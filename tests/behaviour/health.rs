use serde_json::{Value, json};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(readiness_follows_the_consumers_and_the_shutdown, the_routes_have_acemqs_bodies);

async fn get(health: &Health, path: &str) -> (u16, String) {
    let response =
        health.clone().oneshot(http::Request::get(path).body(()).unwrap()).await.unwrap();
    (response.status().as_u16(), response.into_body())
}

async fn readiness_follows_the_consumers_and_the_shutdown(world: &World) {
    world.with_queue(&once()).await;
    let (broker, (service, mut calls)) =
        (world.connect(Shutdown::builder().lead_time(secs(3)).build()).await, scripted());
    let (health, consumer) = (Health::new(&broker), Consumer::new(&broker, "q"));
    assert_eq!((get(&health, "/livez").await.0, get(&health, "/readyz").await.0), (200, 503));

    let consumer = start(&broker, consumer, service);
    broker.subscribed().await.unwrap();
    assert_eq!(get(&health, "/readyz").await.0, 200);

    broker.shutdown().trigger();
    assert_eq!((get(&health, "/readyz").await.0, broker.shutdown().is_draining()), (503, false));
    world.send_numbers("q", 1).await;
    calls.next().await.ack();
    consumer.stop().await;
    assert_eq!((get(&health, "/livez").await.0, get(&health, "/acemq-health").await.0), (200, 503));
}

async fn the_routes_have_acemqs_bodies(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let health = Health::new(&broker).version("1.2.3").metrics(|| "up 1\n".to_owned());
    let body: Value = serde_json::from_str(&get(&health, "/acemq-health").await.1).unwrap();
    let facts = &body["parts"]["broker"]["parts"];
    assert_eq!(
        (&body["status"], &facts["blocked"], &facts["consumers"]),
        (&json!("up"), &json!(false), &json!(0))
    );
    assert!(
        facts["roundTripMillis"].is_u64()
            && body["checked"].as_str().unwrap().len() == "2026-02-03T04:05:06.789Z".len()
    );

    let info: Value = serde_json::from_str(&get(&health, "/acemq-info?x").await.1).unwrap();
    assert_eq!((&info["library"], &info["version"]), (&json!("tower-rabbitmq"), &json!("1.2.3")));
    for path in ["/metrics", "/acemq-metrics"] {
        assert_eq!(get(&health, path).await, (200, "up 1\n".to_owned()));
    }
    assert_eq!(get(&health, "/other").await.0, 404);
}

#[tokio::test(start_paused = true)]
async fn the_worst_check_wins_and_none_can_hang_or_panic() {
    let broker = World::memory().connect(Shutdown::new()).await;
    let health = Health::new(&broker)
        .check("cache", || async { HealthReport::new(HealthStatus::Degraded, "cold") });
    assert!(health.report().await.status() == HealthStatus::Degraded && health.is_ready().await);

    let health = health
        .check("db", std::future::pending::<HealthReport>)
        .check("bug", || async { Ok::<(), String>(()).inspect(|()| panic!("bug")) });
    let (start, report) = (Instant::now(), health.report().await);
    assert_eq!((report.status(), start.elapsed()), (HealthStatus::Down, secs(5)));
    assert_eq!(report.part("db").unwrap().detail(), "db did not answer within 5s");
    assert!(report.part("bug").unwrap().status() == HealthStatus::Down && !health.is_ready().await);
}

#[tokio::test(start_paused = true)]
async fn an_absent_broker_is_down_unless_its_check_is_left_out() {
    let broker = World::memory().connect(Shutdown::new()).await;
    broker.memory().unwrap().set_reachable(false);
    broker.memory().unwrap().cut_connections();
    let health = Health::new(&broker);
    assert_eq!((get(&health, "/readyz").await.0, get(&health, "/livez").await.0), (503, 200));
    assert!(health.without("broker").is_ready().await);
}

#[tokio::test(start_paused = true)]
async fn a_block_that_arrives_during_a_probe_is_up_at_once() {
    let broker = World::memory().with_queue(&once()).await;
    let (memory, health, start) = (broker.memory().unwrap(), Health::new(&broker), Instant::now());
    memory.delay_confirms(secs(2));
    let alarm = async {
        tokio::time::sleep(secs(1)).await;
        memory.block("low on memory");
        tokio::spawn(broker.publisher().oneshot(Outgoing::to_queue("q", "body")));
    };
    let (report, ()) = tokio::join!(health.report(), alarm);
    assert_eq!((report.status(), start.elapsed()), (HealthStatus::Up, secs(1)));
    assert_eq!(
        report.detail(),
        "the broker has blocked this connection; publishing is paused: low on memory"
    );
}
