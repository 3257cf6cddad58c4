use tokio::time::Instant;
use tower::{ServiceBuilder, limit::GlobalConcurrencyLimitLayer};
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    the_concurrency_limit_holds_and_a_backoff_takes_no_permit,
    a_rate_limit_spaces_the_calls,
    a_timeout_costs_an_attempt,
    queueing_in_a_buffer_costs_no_attempt,
    nothing_in_a_buffer_starts_after_the_drain,
    shed_load_costs_no_attempt,
    an_idle_consumer_keeps_no_permit_of_a_shared_limit,
    a_service_that_stays_unready_pauses_the_consumer,
);

async fn the_concurrency_limit_holds_and_a_backoff_takes_no_permit(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(25));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 3).await;
    let consumer = consume(&broker, full_stack(policy, 2, service));
    let (first, second) = (calls.next().await, calls.next().await);
    world.wait_for_depth("q", 0).await;
    calls.assert_none();

    first.fail("later");
    assert_eq!(text(&calls.next().await.ack()), "2");
    second.ack();
    assert_eq!(consumer.stop().await.requeued(), 1);
}

async fn a_rate_limit_spaces_the_calls(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 6).await;
    let start = Instant::now();
    let consumer = consume(&broker, ServiceBuilder::new().rate_limit(2, ms(100)).service(service));
    for _ in 0..6 {
        calls.next().await.ack();
    }
    assert!(!world.is_paused() || start.elapsed() == ms(200));
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn a_timeout_costs_an_attempt(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let hangs = ServiceBuilder::new().timeout(ms(50)).service(handler(std::future::pending::<()>));
    let consumer = consume(&broker, full_stack(RetryPolicy::fixed(2, ms(1)), 1, hangs));
    assert_eq!(
        world.take_one("q.dlq").await.envelope().error(),
        Some("exhausted 2 attempts: request timed out")
    );
    consumer.stop().await;
}

async fn queueing_in_a_buffer_costs_no_attempt(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 2).await;
    // The second waits in the buffer, for the rate limit, for longer than the timeout.
    let stack =
        ServiceBuilder::new().timeout(secs(1)).buffer(10).rate_limit(1, ms(1500)).service(service);
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    for _ in 0..2 {
        assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    }
    consumer.stop().await;
    assert!(metric("acemq_consume_total", &[&queue, "in_progress"]) >= 1.0);
}

async fn nothing_in_a_buffer_starts_after_the_drain(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 20).await;
    let consumer = consume(
        &broker,
        ServiceBuilder::new()
            .layer(DrainGuardLayer::new())
            .buffer(20)
            .concurrency_limit(1)
            .service(service),
    );
    let first = calls.next().await;
    world.wait_for_depth("q", 0).await;
    broker.shutdown().trigger();
    first.ack();
    // RabbitMQ itself takes back what had left the queue and not yet reached the consumer.
    let report = consumer.stop().await;
    assert!(!world.is_paused() || report.requeued() == 19, "{report}");
    assert_eq!(world.resting_depth("q").await, 19);
    calls.assert_none();
}

async fn shed_load_costs_no_attempt(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 8).await;
    let stack = ServiceBuilder::new().load_shed().concurrency_limit(2).service(service);
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    eventually("six are shed", async || {
        metric("acemq_consume_total", &[&queue, "in_progress"]) >= 6.0
    })
    .await;
    for _ in 0..8 {
        assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    }
    consumer.stop().await;
    assert_eq!(world.resting_depth(&queue).await, 0);
}

async fn an_idle_consumer_keeps_no_permit_of_a_shared_limit(world: &World) {
    let (broker, (service, mut calls)) =
        (world.with(Topology::new().queue("q").queue("idle")).await, scripted());
    let shared = ServiceBuilder::new()
        .layer(ParkLayer::new().max_body_size(5))
        .layer(GlobalConcurrencyLimitLayer::new(1));
    let idle = start(&broker, Consumer::new(&broker, "idle"), shared.service(service.clone()));
    // Its last delivery took the permit, and was parked without using it.
    world.send([Outgoing::to_queue("idle", "far too long")]).await;
    world.take_one("idle.parked").await;

    let busy = consume(&broker, shared.service(service));
    world.send_numbers("q", 2).await;
    let first = calls.next().await;
    world.send_numbers("idle", 1).await;
    world.wait_for_depth("idle", 0).await;
    calls.assert_none();
    first.ack();
    calls.next().await.ack();
    calls.next().await.ack();
    tokio::join!(idle.stop(), busy.stop());
}

async fn a_service_that_stays_unready_pauses_the_consumer(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 10).await;
    let permits = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    let stack = tower::limit::ConcurrencyLimit::with_semaphore(service, permits.clone());
    let consumer = start(&broker, Consumer::new(&broker, "q").pause_when_unready(ms(300)), stack);

    let health = Health::new(&broker);
    eventually("it pauses", async || health.report().await.detail().contains("paused")).await;
    world.wait_for_depth("q", 9).await;
    assert!(health.report().await.status() == HealthStatus::Degraded && health.is_ready().await);

    permits.add_permits(100);
    calls.next().await.ack();
    let cautious = calls.next().await;
    assert_eq!(world.depth("q").await, 8, "it starts again from a prefetch of 1");
    cautious.ack();
    // The prefetch widens with a new subscription, which one more delivery may come before.
    calls.next().await.ack();
    calls.take(7).await.into_iter().for_each(|call| drop(call.ack()));
    assert_eq!(health.report().await.status(), HealthStatus::Up);
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}
