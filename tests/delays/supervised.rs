//! A relay that nobody asked for, and one that is missing.

use crate::*;

on_both!(
    a_supervisor_whose_broker_declared_the_queues_runs_a_relay,
    a_sender_says_in_health_that_no_relay_runs,
    that_relay_keeps_no_finished_job_running,
);

async fn a_supervisor_whose_broker_declared_the_queues_runs_a_relay(world: &World) {
    let (broker, (service, mut calls)) = (world.with(topology()).await, scripted());
    let running = Running { task: tokio::spawn(Worker::new("q", service).run(&broker)), broker };
    world.send([to_q("later", secs(1))]).await;
    let call = tokio::time::timeout(secs(100), calls.next()).await.expect("nothing arrives");
    assert_eq!(text(&call.ack()), "later");
    running.stop().await;
}

async fn a_sender_says_in_health_that_no_relay_runs(world: &World) {
    let broker = world.with(topology()).await;
    let health = Health::new(&broker);
    assert_eq!(health.report().await.status(), HealthStatus::Up);
    broker.publisher().send(to_q("later", HOUR)).await.unwrap();
    degraded_with(&health, &["no relay"]).await;

    let relay = start_relay(&world.connect(Shutdown::new()).await);
    eventually("health is up", async || health.report().await.status() == HealthStatus::Up).await;
    relay.stop().await;
}

async fn that_relay_keeps_no_finished_job_running(world: &World) {
    let broker = world.with(topology()).await;
    let job = Consumer::new(&broker, "q").stop_when_empty();
    Supervisor::new(&broker).consumer(job, handler(|| async {})).run().await.unwrap();
}
