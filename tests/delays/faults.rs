//! Drains, outages, and trouble with the delay queues themselves.

use serde_json::json;
use tokio::time::sleep;
use tower_rabbitmq::replay::Failures;

use crate::{targets::all_numbers, *};

on_both!(
    drains_lose_nothing_and_make_no_duplicate,
    lost_connections_lose_nothing,
    a_deleted_rung_is_declared_again_or_done_without,
    a_rung_that_was_made_again_with_no_way_back_is_done_without,
    two_relays_share_the_work,
    a_relay_with_no_delay_queues_names_the_one_that_it_lacks,
);
on_rabbitmq!(@policies
    only_a_policy_limits_the_returns_and_what_it_sets_aside_can_be_replayed,
);

const COUNT: usize = 300;

async fn send_over_three_seconds(world: &World) {
    world.send((0..COUNT).map(|number| to_q(number, ms(10 * number as u64)))).await;
}

async fn drains_lose_nothing_and_make_no_duplicate(world: &World) {
    world.with(topology()).await;
    if let Some(memory) = &world.memory {
        memory.delay_confirms(ms(20));
    }
    send_over_three_seconds(world).await;
    let mut is_in_doubt = false;
    while world.depth("q").await < COUNT {
        let broker = world.connect(Shutdown::new()).await;
        let relay = start_relay(&broker);
        broker.subscribed().await.unwrap();
        // A message that the last drain returned starts only after a quarter of a second.
        sleep(ms(330)).await;
        is_in_doubt |= relay.stop().await.in_doubt();
    }
    let _relay = start_relay(&world.connect(Shutdown::new()).await);
    let taken = all_numbers(&mut Arrivals::at(world, "q").await, COUNT).await;
    assert!(is_in_doubt || taken == COUNT, "{taken} copies");
}

async fn lost_connections_lose_nothing(world: &World) {
    let _relay = start_relay(&world.with(topology()).await);
    if let Some(memory) = &world.memory {
        memory.delay_confirms(ms(40));
    }
    let mut arrivals = Arrivals::at(world, "q").await;
    send_over_three_seconds(world).await;
    for _ in 0..4 {
        sleep(ms(650)).await;
        world.cut_connections().await;
    }
    all_numbers(&mut arrivals, COUNT).await;
}

async fn two_relays_share_the_work(world: &World) {
    let relays = [world.with(topology()).await, world.connect(Shutdown::new()).await];
    let relays = relays.each_ref().map(start_relay);
    let consumers = async || world.status(delay::QUEUE).await.unwrap().consumers == 2;
    eventually("both subscribe", consumers).await;
    let mut arrivals = Arrivals::at(world, "q").await;
    send_over_three_seconds(world).await;
    assert_eq!(all_numbers(&mut arrivals, COUNT).await, COUNT);
    for relay in relays {
        relay.stop().await;
    }
}

async fn a_relay_with_no_delay_queues_names_the_one_that_it_lacks(world: &World) {
    let relay = start_relay(&world.connect(Shutdown::new()).await);
    let error = relay.task.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(error.to_string().contains(delay::QUEUE), "{error}");
}

/// A process takes the one message of the relays' queue, and dies with it.
async fn crash_a_relay(world: &World) {
    let process = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let crashing = start(&process, Relay::new(&process).consumer(), service);
    let _held = calls.next().await;
    crashing.task.abort();
    let _ = crashing.task.await;
}

async fn only_a_policy_limits_the_returns_and_what_it_sets_aside_can_be_replayed(world: &World) {
    let broker = world.with(topology()).await;
    world.send([to_q("body", secs(1)).id("survivor")]).await;
    // RabbitMQ 4's default limit is 20.
    for _ in 0..22 {
        crash_a_relay(world).await;
    }
    world.wait_for_depth(delay::QUEUE, 1).await;

    let pattern = r"^tower-rabbitmq\.delay$";
    world.set_policy("limit", pattern, json!({"delivery-limit": 5})).await;
    // A relay would keep the message under that limit too, so another client uses it up.
    eventually("the broker gives it up", async || {
        world.look_at(delay::QUEUE).await;
        world.depth("tower-rabbitmq.delay.dlq").await == 1
    })
    .await;

    let _relay = start_relay(&broker);
    Failures::of(&broker, delay::QUEUE).risk_delivery_limit(true).replay().await.unwrap();
    let arrived = world.take_one("q").await;
    assert_eq!((arrived.envelope().id(), arrived.envelope().routing_key()), ("survivor", "q"));
}

async fn a_deleted_rung_is_declared_again_or_done_without(world: &World) {
    const RUNG: &str = "tower-rabbitmq.delay.wait.30m";
    let owner = world.with(topology()).await;
    world.delete_queue(RUNG).await;

    let guest = start_relay(&world.connect(Shutdown::new()).await);
    world.send([to_q("first", HOUR)]).await;
    world.wait_for_depth("tower-rabbitmq.delay.wait.8m", 1).await;
    degraded_with(&Health::new(&guest.broker), &[RUNG, "Topology::delay_queues"]).await;
    guest.stop().await;

    let _relay = start_relay(&owner);
    world.send([to_q("second", HOUR)]).await;
    world.wait_for_depth(RUNG, 1).await;
}

async fn a_rung_that_was_made_again_with_no_way_back_is_done_without(world: &World) {
    const RUNG: &str = "tower-rabbitmq.delay.wait.30m";
    let broker = world.with(topology()).await;
    let _relay = start_relay(&broker);
    world.delete_queue(RUNG).await;
    let lossy = Queue::classic(RUNG).argument("x-message-ttl", 1_800_000);
    world.with(Topology::new().queue(lossy)).await.close().await.unwrap();

    world.cut_connections().await;
    degraded_with(&Health::new(&broker), &["cannot declare", RUNG]).await;
    broker.publisher().send(to_q("body", HOUR)).await.unwrap();
    world.wait_for_depth("tower-rabbitmq.delay.wait.8m", 1).await;
    assert_eq!(world.depth(RUNG).await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_ends_before_the_due_time_makes_no_message_late() {
    let block = |memory: &MemoryBroker, is_on: bool| {
        if is_on { memory.block("low on disk") } else { memory.unblock() }
    };
    let cut_off = |memory: &MemoryBroker, is_on: bool| {
        memory.set_reachable(!is_on);
        memory.cut_connections();
    };
    for outage in [block, cut_off] {
        let world = World::memory();
        let memory = world.memory.as_ref().unwrap();
        let broker = world.with(topology()).await;
        let mut arrivals = Arrivals::at(&world, "q").await;
        let _relay = start_relay(&broker);
        // It leaves the rung of three hours in the outage, and would take that rung again.
        let due = schedule(&world, to_q("body", 7 * HOUR)).await;
        sleep(2 * HOUR).await;
        outage(memory, true);
        sleep(4 * HOUR).await;
        outage(memory, false);
        arrivals.expect(&world, due, ON_TIME).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_hands_back_what_no_queue_takes() {
    for stalls in [true, false] {
        let world = World::memory();
        let memory = world.memory.as_ref().unwrap();
        let broker = world.with(topology()).await;
        const RUNG: &str = "tower-rabbitmq.delay.wait.500ms";
        memory.stall_queue(RUNG, stalls);
        memory.refuse_publishes(RUNG, Some(PublishFault::Nack));
        world.send([to_q("body", secs(1))]).await;
        let relay = start_relay(&broker);
        sleep(secs(2)).await;
        relay.broker.shutdown().trigger();
        assert_eq!(relay.task.await.unwrap().unwrap().stranded(), 0);
        assert_eq!(world.resting_depth(delay::QUEUE).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn crashes_of_the_relays_process_set_no_message_aside() {
    let world = World::memory();
    let broker = world.with(topology()).await;
    world.send((0..10).map(|number| to_q(number, HOUR))).await;
    let never_answers =
        || tower::service_fn(|_| std::future::pending::<Result<Outcome, BoxError>>());
    for _ in 0..30 {
        let process = world.connect(Shutdown::new()).await;
        let crashing = start(&process, Relay::new(&process).consumer(), never_answers());
        sleep(ms(10)).await;
        crashing.task.abort();
    }
    let _relay = start_relay(&broker);
    world.memory.as_ref().unwrap().settled().await;
    assert_eq!(world.depth("q").await, 10);
}
