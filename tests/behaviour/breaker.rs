use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(an_outage_pauses_the_consumer_and_dead_letters_nothing);

#[derive(Default)]
struct Dependency {
    is_up: AtomicBool,
    refused: AtomicUsize,
    served: AtomicUsize,
}

async fn call(
    State(dependency): State<Arc<Dependency>>,
    Json(number): Json<u32>,
) -> Result<(), BoxError> {
    if !dependency.is_up.load(SeqCst) {
        dependency.refused.fetch_add(1, SeqCst);
        return Err(io::Error::from(io::ErrorKind::ConnectionRefused))?;
    }
    dependency.served.fetch_add(1, SeqCst);
    if number == 13 { Err("the message's own fault")? } else { Ok(()) }
}

async fn an_outage_pauses_the_consumer_and_dead_letters_nothing(world: &World) {
    // Ten minutes with the defaults; on the real clock, the same in small.
    let (open_for, pause_after, probes) =
        if world.is_paused() { (secs(15), secs(5), 40) } else { (ms(700), ms(50), 15) };
    let (broker, dependency) =
        (world.with(Topology::new().queue("q")).await, Arc::new(Dependency::default()));
    world.send_numbers("q", 50).await;
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(once()))
        .layer(
            CircuitBreakerLayer::new(|outcome| outcome.find_error::<io::Error>().is_some())
                .open_for(open_for),
        )
        .concurrency_limit(2)
        .service(handler(call).with_state(dependency.clone()));
    let (health, begin) = (Health::new(&broker), tokio::time::Instant::now());
    let consumer =
        start(&broker, Consumer::new(&broker, "q").pause_when_unready(pause_after), stack);

    within(secs(900), "it probes", async || dependency.refused.load(SeqCst) >= 7 + probes).await;
    assert!(!world.is_paused() || begin.elapsed() >= secs(600));
    let shown = r#""q": paused until its service is ready; "q": the circuit breaker is open"#;
    within(secs(20), "health shows it", async || health.report().await.detail() == shown).await;
    world.wait_for_depth("q", 49).await;
    assert!(health.is_ready().await && world.depth("q.dlq").await == 0);

    dependency.is_up.store(true, SeqCst);
    within(secs(20), "it recovers", async || dependency.served.load(SeqCst) == 50).await;
    assert_eq!(text(&world.take_one("q.dlq").await), "13");
    eventually("health shows that too", async || {
        health.report().await.status() == HealthStatus::Up
    })
    .await;
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}
