//! Targets that do not take a message when it is due.

use std::collections::BTreeSet;

use tokio::time::sleep;
use tower_rabbitmq::memory::Access;

use crate::{support::metric_names::Page, *};

on_both!(
    undeliverable_messages_are_kept_and_hold_up_no_other,
    an_event_that_is_not_mandatory_may_go_nowhere,
    one_whose_exchange_was_deleted_while_it_waited_is_kept_even_if_not_mandatory,
);
on_rabbitmq!(@logins a_publisher_and_a_relay_need_what_the_manual_says);

/// Takes from `arrivals` until the bodies from 0 to `count` have all come, and gives how many it took.
pub(crate) async fn all_numbers(arrivals: &mut Arrivals, count: usize) -> usize {
    let mut missing: BTreeSet<_> = (0..count).map(|number| number.to_string()).collect();
    let mut taken = 0;
    while !missing.is_empty() {
        let (time, message) = arrivals.next().await;
        assert!(time >= message.envelope().first_seen(), "it is early");
        missing.remove(text(&message));
        taken += 1;
    }
    taken
}

async fn undeliverable_messages_are_kept_and_hold_up_no_other(world: &World) {
    const EACH: usize = 20;
    let [missing, unbound, forbidden, full] =
        ["missing", "unbound", "forbidden", "full"].map(|stem| world.unique(stem));
    let fanout = |topology: Topology, name: &str| {
        topology.exchange(Exchange::fanout(name)).bind("late", name, "")
    };
    let before = fanout(topology().queue(Queue::classic("late")), &forbidden);
    world.with(before.exchange(Exchange::fanout(&unbound)).queue(capped(&full, EACH as i32))).await;
    world.send((0..EACH).map(|_| Outgoing::to_queue(&full, "filler"))).await;
    world.refuse_access(Access::Write, &forbidden).await;
    let broker = world.connect(Shutdown::new()).await;
    let relay = Relay::new(&broker);
    let _relay = start(&broker, relay.consumer().prefetch(8), relay);
    let mut arrivals = Arrivals::at(world, "q").await;

    let routes = [(&*missing, ""), (&unbound, ""), (&forbidden, ""), ("", &full)];
    let undeliverable = (0..routes.len() * EACH).map(|number| {
        let (exchange, key) = routes[number / EACH];
        Outgoing::to_exchange(exchange, key, number.to_string()).delay(ms(500))
    });
    world.send(undeliverable).await;
    let due = schedule(world, to_q("behind them", ms(600))).await;
    arrivals.expect(world, due, ON_TIME).await;

    for target in [&missing, &unbound, &forbidden, &full] {
        let overdue = async || metric("acemq_delay_total", &[target, "overdue"]) >= EACH as f64;
        eventually("they count as overdue", overdue).await;
    }
    degraded_with(&Health::new(&broker), &["are overdue", &missing, &full]).await;
    // With no buckets, the exporter shows a histogram as a summary.
    Page(&prometheus().render().replace(" summary\n", " histogram\n"))
        .assert_matches_the_manual(|name| name.starts_with("acemq_delay"));

    match &world.memory {
        Some(memory) => memory.refuse_access(Access::Write, &forbidden, false),
        None => world.permit_configuring(".*").await,
    }
    let observer = world.observer().await;
    observer.declare(fanout(fanout(Topology::new(), &missing), &unbound)).await.unwrap();
    // It is emptied, and not made anew, since RabbitMQ confirms what it routes to a queue that is being deleted.
    let mut of_full = Arrivals::at(world, &full).await;
    let taken = all_numbers(&mut Arrivals::at(world, "late").await, 3 * EACH).await;
    assert_eq!(taken, 3 * EACH);
    for _ in 0..2 * EACH {
        let (_, message) = of_full.next().await;
        assert!(message.properties().headers.keys().all(|name| !name.starts_with("tower-")));
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_stays_undeliverable_waits_in_the_overdue_queue_with_the_cause() {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let broker = world.with(Topology::new().delay_queues()).await;
    let _relay = start_relay(&broker);
    world.send([to_q("body", HOUR)]).await;
    memory.settled().await;
    sleep(HOUR).await;
    let kept = memory.messages(OVERDUE).remove(0);
    let cause = kept.properties().headers["tower-rabbitmq-delay-error"].as_str();
    assert!(cause.unwrap().contains(r#"there is no queue "q""#), "{cause:?}");

    broker.declare(topology()).await.unwrap();
    Arrivals::at(&world, "q").await.expect(&world, now(), secs(30)).await;
    sleep(secs(61)).await;
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
}

async fn an_event_that_is_not_mandatory_may_go_nowhere(world: &World) {
    let _relay = start_relay(&world.with(topology()).await);
    let key = world.unique("unheard");
    let event = Outgoing::to_exchange("amq.topic", &key, "body").delay(ms(100)).mandatory(false);
    world.send([event]).await;
    let is_done = async || metric("acemq_delay_total", &[&key, "delivered"]) == 1.0;
    eventually("it counts as delivered", is_done).await;
    assert_eq!(metric("acemq_delay_total", &[&key, "overdue"]), 0.0);
}

async fn one_whose_exchange_was_deleted_while_it_waited_is_kept_even_if_not_mandatory(
    world: &World,
) {
    let name = world.unique("deleted");
    let routed = Topology::new().exchange(Exchange::fanout(&name)).bind("q", &name, "");
    let owner = world.with(topology()).await;
    owner.declare(routed.clone()).await.unwrap();
    let _relay = start_relay(&world.connect(Shutdown::new()).await);
    let mut arrivals = Arrivals::at(world, "q").await;
    let event = |number: usize| {
        Outgoing::to_exchange(&name, "", number.to_string()).mandatory(false).delay(ms(100))
    };
    // The relay's connection now trusts the exchange, and sends to it without waiting.
    world.send([event(0)]).await;
    arrivals.next().await;

    world.delete_exchange(&name).await;
    world.send((0..50).map(event)).await;
    let overdue = async || metric("acemq_delay_total", &[&name, "overdue"]) >= 50.0;
    eventually("they count as overdue", overdue).await;
    owner.declare(routed).await.unwrap();
    all_numbers(&mut arrivals, 50).await;
}

/// Each of `queues` stalls for some minutes, and `count` messages are due for them in all.
async fn stalled(queues: usize, count: usize, held_up: Duration) -> usize {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let names: Vec<_> = (0..queues).map(|number| format!("stalled.{number}")).collect();
    let broker = world.with(names.iter().fold(topology(), Topology::queue)).await;
    let _relay = start_relay(&broker);
    let mut arrivals = Arrivals::at(&world, "q").await;
    names.iter().for_each(|name| memory.stall_queue(name, true));
    let message = |number| Outgoing::to_queue(&names[number % queues], Json(number)).delay(secs(2));
    world.send((0..count).map(message)).await;

    for delay in [ms(2100), secs(10), secs(30), secs(200)] {
        let due = schedule(&world, to_q("another", delay)).await;
        arrivals.expect(&world, due, ON_TIME + held_up).await;
    }
    names.iter().for_each(|name| memory.stall_queue(name, false));
    sleep(secs(31)).await;
    memory.settled().await;
    let copies: Vec<_> = names.iter().flat_map(|name| memory.messages(name)).collect();
    assert_eq!(copies.iter().map(text).collect::<BTreeSet<_>>().len(), count);
    copies.len() - count
}

#[tokio::test(start_paused = true)]
async fn a_stalled_queue_holds_up_no_other_and_gets_few_duplicates() {
    assert!(stalled(1, 600, ms(500)).await <= 24);
}

#[tokio::test(start_paused = true)]
async fn many_stalled_queues_hold_up_the_others_for_seconds() {
    assert!(stalled(15, 600, secs(5)).await <= 15 * 24);
}

#[tokio::test(start_paused = true)]
async fn a_slow_broker_makes_no_duplicates() {
    let world = World::memory();
    let memory = world.memory.as_ref().unwrap();
    let _relay = start_relay(&world.with(topology()).await);
    world.send((0..300).map(|number| to_q(number, secs(20)))).await;
    memory.delay_confirms(secs(3));
    sleep(HOUR).await;
    assert_eq!(memory.messages("q").len(), 300);
}

async fn a_publisher_and_a_relay_need_what_the_manual_says(world: &World) {
    let permit = async |configure: &str, write: &str, read: &str| {
        world.permit(configure, write, read).await;
        world.connect(Shutdown::new()).await
    };
    world.with(Topology::new().queue(Queue::classic("q")).bind("q", "amq.fanout", "")).await;
    let ours = r"^tower-rabbitmq\.delay";
    permit(ours, r"^amq\.default$", ours)
        .await
        .declare(Topology::new().delay_queues())
        .await
        .unwrap();

    let publisher = permit("^$", r"^amq\.default$", "^$").await.publisher();
    publisher.send(Outgoing::to_exchange("amq.fanout", "", "body").delay(ms(600))).await.unwrap();
    let _relay =
        start_relay(&permit("^$", r"^amq\.(default|fanout)$", r"^tower-rabbitmq\.delay$").await);
    world.wait_for_depth("q", 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_far_target_is_not_taken_for_a_stalled_one() {
    for round_trip in [ms(600), ms(1500)] {
        let world = World::memory();
        let relay = start_relay(&world.with(topology()).await);
        let mut arrivals = Arrivals::at(&world, "q").await;
        world.memory.as_ref().unwrap().delay_confirms(round_trip);
        let due = now() + secs(20);
        world.send((0..500).map(|it| Outgoing::to_queue("q", Json(it)).deliver_at(due))).await;

        assert_eq!(all_numbers(&mut arrivals, 500).await, 500);
        // A route takes 24 messages in each round trip.
        assert_on_time(&world, due, now(), round_trip * 26);
        relay.stop().await;
    }
}
