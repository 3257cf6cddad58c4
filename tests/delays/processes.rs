//! Relays as processes, and a broker of the test's own.

use crate::{
    support::{ledger::Ledger, node::Node, process::*},
    targets::all_numbers,
    *,
};

on_rabbitmq!(sigkill_of_the_relay_loses_nothing);

fn reminders(url: &str, args: &[&str]) -> Process {
    Process::spawn(example("reminders").env("ACEMQ_URL", url).args(args))
}

#[tokio::test]
async fn the_example_needs_no_set_up() {
    let mut example = reminders("memory://", &["1", "0"]);
    example.wait_for(1, "0 s have passed").await;
    example.wait_for(1, "1 s have passed").await;
    example.terminate().await;
}

/// Its messages are delayed by up to three seconds.
async fn open_ledger(world: &World) -> Ledger {
    world.with(Topology::new().delay_queues().replicated_work_queue("q", &Ledger::policy())).await;
    let delay = |number, message: Outgoing| message.delay(ms(number as u64 % 7 * 500));
    Ledger::open_with(&world.url, delay).await
}

async fn assert_none_set_aside(world: &World) {
    assert_eq!((world.depth("tower-rabbitmq.delay.dlq").await, world.depth(PARKED).await), (0, 0));
}

async fn sigkill_of_the_relay_loses_nothing(world: &World) {
    let mut ledger = open_ledger(world).await;
    let worker = ledger.replica(false).await;
    let mut relay = reminders(&world.url, &[]);
    for _ in 0..size(3, 20) {
        ledger.progress().await;
        relay.kill().await;
        relay = reminders(&world.url, &[]);
    }
    ledger.progress().await;
    ledger.close([worker, relay], "SIGKILL of the relay").await;
    assert_none_set_aside(world).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_restart_of_the_broker_loses_nothing_and_a_queue_with_no_leader_holds_up_no_other() {
    let home = tempfile::tempdir().unwrap();
    let mut node = Node::new(home.path(), "");
    node.start().await;
    node.world().await.run(async |world| with_no_leader(&node, world).await).await;

    let world = node.world().await;
    let mut ledger = open_ledger(&world).await;
    let worker = ledger.replica(false).await;
    let mut relay = reminders(&world.url, &[]);
    world.with(Topology::new().queue("traced")).await;
    let mut arrivals = Arrivals::at(&world, "traced").await;
    world.send([to_q("not yet", HOUR)]).await;
    ledger.progress().await;
    let traced = Outgoing::to_queue("traced", "body").id("kept").header("traceparent", TRACE);
    let due = schedule(&world, traced.header("tenant", "north").delay(secs(30))).await;
    for _ in 0..size(1, 3) {
        node.restart().await;
        relay.kill().await;
        relay = reminders(&world.url, &[]);
        ledger.progress().await;
    }
    let arrived = arrivals.expect(&world, due, ON_TIME).await;
    let header = |name| arrived.properties().headers.get(name).and_then(HeaderValue::as_str);
    assert_eq!(arrived.envelope().id(), "kept");
    assert_eq!((header("tenant"), header("traceparent")), (Some("north"), Some(TRACE)));
    ledger.close([worker, relay], "a broker restart, with delays").await;
    assert!(world.depth("tower-rabbitmq.delay.wait.30m").await >= 1);
    assert_none_set_aside(&world).await;
}

async fn with_no_leader(node: &Node, world: &World) {
    const COUNT: usize = 300;
    let routed = topology().bind("q", "amq.direct", "q");
    let broker = world.with(routed.queue("stalled").bind("stalled", "amq.direct", "stalled")).await;
    let relay = start_relay(&broker);
    let message = |key, number: usize| {
        Outgoing::to_exchange("amq.direct", key, number.to_string()).delay(ms(600))
    };
    world.send([message("stalled", 0)]).await;
    world.wait_for_depth("stalled", 1).await;
    let control = async |action| {
        let call = format!("ra:{action}(quorum_queues, {{'{}_stalled', node()}}).", world.name);
        node.ctl(&["eval", &call]).await
    };

    control("stop_server").await;
    world.send((1..COUNT).map(|number| message("stalled", number))).await;
    degraded_with(&Health::new(&broker), &["are overdue"]).await;
    world.send((0..COUNT).map(|number| message("q", number))).await;
    all_numbers(&mut Arrivals::at(world, "q").await, COUNT).await;

    control("restart_server").await;
    all_numbers(&mut Arrivals::at(world, "stalled").await, COUNT).await;
    relay.stop().await;
}
