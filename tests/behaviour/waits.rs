//! How long a deferred or retried message stays away.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tower::{ServiceBuilder, util::BoxCloneService};
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_wait_longer_than_every_rung_is_kept,
    a_busy_key_or_route_is_deferred_less_and_less_often,
    a_routes_share_follows_the_whole_groups_prefetch,
);

/// Whether `wait` has passed, by the clock that the library goes by.
fn stopwatch(world: &World) -> impl Fn(Duration) -> bool {
    let (paused, wall) = (Instant::now(), SystemTime::now());
    let is_paused = world.is_paused();
    move |wait| if is_paused { paused.elapsed() >= wait } else { wall.elapsed().unwrap() >= wait }
}

async fn a_wait_longer_than_every_rung_is_kept(world: &World) {
    let (policy, wait) = if world.is_paused() {
        (RetryPolicy::exponential(6, secs(10)), secs(3600))
    } else {
        (RetryPolicy::fixed(6, ms(100)).rung_threshold(ms(100)), ms(750))
    };
    let broker = world.with_queue(&policy).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(policy, 1, service));
    world.send_numbers("q", 1).await;

    let first = calls.next().await;
    let has_passed = stopwatch(world);
    first.fail(retry_after("busy", wait));
    let second = calls.next().await;
    assert!(has_passed(wait) && !(world.is_paused() && has_passed(wait + secs(160))));
    assert_eq!(second.attempt(), 2);

    let has_passed = stopwatch(world);
    second.answer(Outcome::defer().with_delay(wait));
    let third = calls.next().await;
    assert!(has_passed(wait));
    assert_eq!(third.attempt(), 2);

    third.answer(Outcome::reject("no"));
    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.properties().headers.get("tower-rabbitmq-not-before"), None);
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_is_kept_with_no_rung_and_through_restarts() {
    let no_rungs = RetryPolicy::fixed(3, secs(1));
    let with_rungs = RetryPolicy::exponential(6, secs(10));
    let defer = || Outcome::defer().with_delay(secs(7200));
    let retry = || Outcome::retry("busy").with_delay(secs(7200));
    for (policy, outcome, attempt) in [
        (None, defer(), 1),
        (Some(no_rungs.clone()), defer(), 1),
        (Some(no_rungs), retry(), 2),
        // Its rungs are missing, and may not be declared.
        (Some(with_rungs), retry(), 2),
    ] {
        let world = World::memory();
        world.with(Topology::new().queue("q")).await;
        world.send_numbers("q", 1).await;
        let (service, mut calls) = scripted();
        let stack =
            ServiceBuilder::new().option_layer(policy.map(RetryRungLayer::new)).service(service);
        let launch = async || {
            let broker = world.connect(Shutdown::new()).await;
            start(&broker, unchecked(&broker, "q"), stack.clone())
        };

        let (mut consumer, began) = (launch().await, Instant::now());
        calls.next().await.answer(outcome);
        for _ in 0..5 {
            tokio::time::sleep(secs(1000)).await;
            consumer.stop().await;
            consumer = launch().await;
        }
        assert_eq!(calls.next().await.ack().envelope().attempt(), attempt);
        assert!((7200..7400).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn an_ordered_retry_waits_as_long_as_it_asked() {
    let (world, policy) = (World::memory(), RetryPolicy::exponential(6, secs(10)));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 1).await;
    let order = OrderByKeyLayer::new(|_| ());
    consume(&broker, ServiceBuilder::new().layer(order).service(full_stack(policy, 1, service)));

    calls.next().await.fail(retry_after("busy", secs(1000)));
    let began = Instant::now();
    assert_eq!((calls.next().await.attempt(), began.elapsed()), (2, secs(1000)));
}

#[tokio::test]
async fn expiring_the_rungs_ends_a_handlers_own_wait_too() {
    let (world, policy) = (World::memory(), RetryPolicy::exponential(6, secs(10)));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 1).await;
    consume(&broker, full_stack(policy, 1, service));

    calls.next().await.fail(retry_after("busy", secs(3600)));
    let memory = broker.memory().unwrap();
    memory.idle().await;
    assert_eq!(memory.expire_rungs(), 1);
    assert_eq!(calls.next().await.attempt(), 2);
}

async fn a_busy_key_or_route_is_deferred_less_and_less_often(world: &World) {
    type Wrap = fn(Scripted) -> BoxCloneService<Message, Outcome, BoxError>;
    let by_concurrency: Wrap = |service| {
        let limit = ConcurrencyLimitByKeyLayer::new(1, |_| ());
        BoxCloneService::new(ServiceBuilder::new().layer(limit).service(service))
    };
    let by_rate: Wrap = |service| {
        let limit = RateLimitByKeyLayer::new(1, secs(3600), |_| ());
        BoxCloneService::new(ServiceBuilder::new().layer(limit).service(service))
    };
    let by_route: Wrap =
        |service| BoxCloneService::new(Router::new().fallback(service).route_cap(1));
    let by_shedding: Wrap = |service| {
        BoxCloneService::new(
            ServiceBuilder::new().load_shed().concurrency_limit(1).service(service),
        )
    };

    let case = async |(index, wrap): (usize, Wrap)| {
        let queue = world.unique(&format!("q{index}"));
        let broker = world.with(Topology::new().queue(&queue)).await;
        let (service, mut calls) = scripted();
        world.send_numbers(&queue, 2).await;
        let has_passed = stopwatch(world);
        let consumer = start(&broker, Consumer::new(&broker, &queue), wrap(service));
        let running = calls.next().await;

        let deferrals = || metric("acemq_consume_total", &[&queue, "in_progress"]);
        eventually("it is deferred six times", async || deferrals() >= 6.0).await;
        assert!(has_passed(ms(100 + 200 + 400 + 800 + 1600 + 2000)), "case {index}");
        assert!(!world.is_paused() || !has_passed(secs(8)), "case {index}");
        broker.shutdown().trigger();
        running.ack();
        consumer.stop().await;
    };
    let cases = [by_concurrency, by_rate, by_route, by_shedding].into_iter().enumerate();
    futures_util::future::join_all(cases.map(case)).await;
}

async fn a_routes_share_follows_the_whole_groups_prefetch(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 16).await;
    let group = Consumer::new(&broker, "q").prefetch(4);
    let group = tokio::spawn(run_group(&broker, group, 4, Router::new().fallback(service)));

    let running = calls.take(8).await;
    broker.shutdown().trigger();
    running.into_iter().for_each(|call| drop(call.ack()));
    group.await.unwrap().unwrap();
    assert_eq!(world.resting_depth("q").await, 8);
}
