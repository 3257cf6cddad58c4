//! When a message arrives.

use std::{collections::HashMap, time::UNIX_EPOCH};

use serde_json::json;
use tokio::time::sleep;
use tower_rabbitmq_layers::format::epoch_millis;

use crate::*;

on_both!(
    messages_arrive_at_their_times_whatever_their_order,
    a_relay_whose_clock_is_ahead_goes_by_the_brokers,
);
on_rabbitmq!(@policies a_policy_that_shortens_the_rungs_makes_no_message_early);

async fn messages_arrive_at_their_times_whatever_their_order(world: &World) {
    let relay = start_relay(&world.with(topology()).await);
    let mut arrivals = Arrivals::at(world, "q").await;
    let past = Outgoing::to_queue("q", "past").deliver_at(UNIX_EPOCH);
    let at_a_time = Outgoing::to_queue("q", "at a time").deliver_at(now() + ms(1700));
    let delayed = [3200, 2000, 700, 30, 0].map(|millis| to_q(millis, ms(millis)));
    let messages: Vec<_> = delayed.into_iter().chain([past, at_a_time]).collect();
    let mut dues: HashMap<_, _> =
        messages.iter().map(|it| (it.body().clone(), it.due().unwrap())).collect();
    world.send(messages).await;

    while !dues.is_empty() {
        let (time, message) = arrivals.next().await;
        assert_on_time(world, dues.remove(message.body()).unwrap(), time, ON_TIME);
    }
    assert_eq!(Health::new(&relay.broker).report().await.status(), HealthStatus::Up);
    relay.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_message_that_waited_a_leap_year_is_on_time_and_still_gets_its_retries() {
    let world = World::memory();
    let policy = RetryPolicy::fixed(3, secs(1)).max_age(HOUR);
    let broker = world.with(Topology::new().delay_queues().work_queue("q", &policy)).await;
    let _relay = start_relay(&broker);
    let (service, mut calls) = scripted();
    let _consumer = consume(&broker, full_stack(policy, 1, service));
    let due = schedule(&world, to_q("body", 366 * DAY)).await;

    let first = calls.next().await;
    assert_on_time(&world, due, now(), ON_TIME);
    assert!(first.envelope().age() <= ON_TIME);
    assert_eq!(first.header("x-death"), None);
    first.fail("not yet");
    assert_eq!(tokio::time::timeout(HOUR, calls.next()).await.unwrap().attempt(), 2);
}

#[tokio::test(start_paused = true)]
async fn time_in_an_outbox_or_with_no_relay_counts_towards_the_delay() {
    let world = World::memory();
    let broker = world.with(topology()).await;
    let mut arrivals = Arrivals::at(&world, "q").await;
    let message = to_q("body", 3 * DAY);
    let due = message.due().unwrap();
    let (exchange, routing_key, properties, body) = message.into_parts().unwrap();

    sleep(DAY).await;
    world.send([Outgoing::raw(exchange, routing_key, properties, body)]).await;
    sleep(DAY).await;
    let _relay = start_relay(&broker);
    arrivals.expect(&world, due, ON_TIME).await;
}

#[tokio::test(start_paused = true)]
async fn what_came_due_with_no_relay_arrives_as_soon_as_one_starts() {
    let world = World::memory();
    let relay = start_relay(&world.with(topology()).await);
    let mut arrivals = Arrivals::at(&world, "q").await;
    world.send([to_q("on a rung", 2 * HOUR)]).await;
    sleep(secs(1)).await;
    relay.stop().await;
    world.send([to_q("not yet on one", HOUR)]).await;

    sleep(DAY).await;
    let broker = world.connect(Shutdown::new()).await;
    let started = now();
    let _relay = start_relay(&broker);
    arrivals.expect(&world, started, ON_TIME).await;
    arrivals.expect(&world, started, ON_TIME).await;
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
}

/// As the broker passes a message on from the shortest rung, when its clock says `time`.
fn expired_at(time: SystemTime, due: SystemTime) -> Outgoing {
    let death = Headers::from([
        ("count", HeaderValue::I64(1)),
        ("exchange", "".into()),
        ("queue", "tower-rabbitmq.delay.wait.500ms".into()),
        ("reason", "expired".into()),
        ("routing-keys", vec!["tower-rabbitmq.delay.wait.500ms".into()].into()),
        ("time", HeaderValue::Timestamp(time.duration_since(UNIX_EPOCH).unwrap().as_secs())),
    ]);
    foreign(epoch_millis(due), |headers| drop(headers.insert("x-death", vec![death.into()])))
}

async fn a_relay_whose_clock_is_ahead_goes_by_the_brokers(world: &World) {
    let relay = start_relay(&world.with(topology()).await);
    world.send([expired_at(now() - 2 * HOUR, now() - HOUR)]).await;
    world.wait_for_depth("tower-rabbitmq.delay.wait.30m", 1).await;
    degraded_with(&Health::new(&relay.broker), &["clock is ahead"]).await;
    assert_eq!(world.depth("q").await, 0);

    world.send([expired_at(now() + HOUR, now() + 5 * HOUR)]).await;
    degraded_with(&Health::new(&relay.broker), &["clock is behind"]).await;
}

async fn a_policy_that_shortens_the_rungs_makes_no_message_early(world: &World) {
    world.set_policy("short", "wait", json!({"message-ttl": 100})).await;
    let _relay = start_relay(&world.with(topology()).await);
    let mut arrivals = Arrivals::at(world, "q").await;
    // It takes the same rung many times, which the broker must not take for a cycle.
    let due = schedule(world, to_q("body", secs(4))).await;
    arrivals.expect(world, due, ON_TIME).await;
}

#[tokio::test(start_paused = true)]
async fn a_test_can_wait_for_a_delay_or_cut_it_short() {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let _relay = start_relay(&world.with(topology()).await);
    let due = schedule(&world, to_q("waited for", DAY)).await;
    memory.settled().await;
    assert_on_time(&world, due, now(), ON_TIME);

    let due = schedule(&world, to_q("cut short", DAY)).await;
    memory.idle().await;
    assert_eq!(memory.expire_rungs(), 1);
    memory.idle().await;
    assert_eq!(memory.messages("q").len(), 2);
    assert!(now() + DAY - secs(1) < due);
}
