use std::{
    path::Path,
    time::{Duration, Instant},
};

use serde_json::Value;
use tower_rabbitmq::*;

use crate::{
    support::{ledger::Ledger, node::Node, *},
    turn,
};

async fn cluster(home: &Path) -> [Node; 3] {
    let mut nodes = [(); 3].map(|()| Node::new(home, ""));
    let [first, second, third] = &mut nodes;
    tokio::join!(first.start(), second.start(), third.start());
    for node in &nodes[1..] {
        node.ctl(&["join_cluster", &nodes[0].name]).await;
    }
    nodes
}

async fn leader_of(queue: &str, world: &World, nodes: &[Node]) -> usize {
    let listing = nodes[0]
        .ctl(&["list_queues", "-p", &world.name, "name", "leader", "--formatter", "json"])
        .await;
    let queues: Vec<Value> = serde_json::from_str(&listing).unwrap();
    let leader = &queues.iter().find(|row| row["name"] == queue).unwrap()["leader"];
    nodes.iter().position(|node| *leader == *node.name).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn killing_the_leader_and_restarting_each_node_loses_nothing() {
    let (_turn, home) = turn().await;
    let mut nodes = cluster(home.path()).await;
    let world = nodes[0].world().await;
    let urls = nodes.each_ref().map(|node| world.url_at(&node.address())).join(",");
    let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().replicated_work_queue("q", &Ledger::policy())).await.unwrap();
    broker.publisher().send(Outgoing::to_queue("q", "not JSON")).await.unwrap();
    let mut ledger = Ledger::open(&urls).await;
    let replicas = [ledger.replica(false).await, ledger.replica(false).await];

    for _ in 0..size(1, 3) {
        ledger.progress().await;
        let leader = leader_of("q", &world, &nodes).await;
        nodes[leader].kill();
        ledger.progress().await;
        assert!(
            broker.queue_status("q.parked").await.unwrap().unwrap().messages >= 1,
            "parked on the other nodes too"
        );
        nodes[leader].start().await;
    }
    for node in &mut nodes {
        ledger.progress().await;
        node.restart().await;
    }
    ledger.progress().await;
    ledger.close(replicas, "three nodes").await;
    assert_eq!(broker.queue_status("q.dlq").await.unwrap().unwrap().messages, 0);

    a_dead_letter_waits_for_the_node_of_a_classic_side_queue(&world, &mut nodes[2]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_dead_node_of_classic_side_queues_holds_up_no_consumer_and_no_new_replica() {
    /// RabbitMQ takes 63 s to refuse a question about a classic queue whose node is down.
    const SOONER_THAN_A_REFUSAL: Duration = secs(50);
    let (_turn, home) = turn().await;
    let mut nodes = cluster(home.path()).await;
    let world = nodes[0].world().await;
    let urls = nodes.iter().rev().map(|node| world.url_at(&node.address()));
    let urls = urls.collect::<Vec<_>>().join(",");
    let policy = RetryPolicy::fixed(2, secs(60));
    let expiring = || Queue::classic("expiring").argument("x-expires", 600_000);
    let replica = async |queue: &str, declares| {
        let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
        let topology = match queue {
            "classic" => Topology::new().work_queue(queue, &policy).queue(expiring()),
            _ => Topology::new().replicated_work_queue(queue, &policy),
        };
        broker.declare(topology).await.unwrap();
        let (service, calls) = scripted();
        let consumer = Consumer::new(&broker, queue).rungs(&policy).declare(declares);
        let running = start(&broker, consumer, service);
        broker.subscribed().await.unwrap();
        (running, calls)
    };
    let on_the_last = Broker::connect(&world.url_at(&nodes[2].address()), &Shutdown::new()).await;
    let topology = Topology::new().work_queue("classic", &policy).queue(expiring());
    on_the_last.unwrap().declare(topology.replicated_work_queue("quorum", &policy)).await.unwrap();
    let replicas = (replica("classic", true).await, replica("quorum", true).await);

    nodes[2].kill();
    let killed = Instant::now();
    let works = async |queue, (running, mut calls): (Running, Calls)| {
        let publisher = running.broker.publisher();
        while publisher.send(Outgoing::to_queue(queue, "")).await.is_err() {}
        calls.next().await.ack();
        let took = killed.elapsed();
        running.broker.shutdown().trigger();
        took
    };
    let recovering = async {
        let took = tokio::join!(works("classic", replicas.0), works("quorum", replicas.1));
        println!("working again with classic side queues, and with none, after {took:.2?}");
        for declares in [true, false] {
            works("classic", replica("classic", declares).await).await;
        }
    };
    tokio::time::timeout(SOONER_THAN_A_REFUSAL, recovering).await.expect("they wait for the node");
}

/// `world` connects to another node than `host`.
async fn a_dead_letter_waits_for_the_node_of_a_classic_side_queue(world: &World, host: &mut Node) {
    let on_host = Broker::connect(&world.url_at(&host.address()), &Shutdown::new()).await.unwrap();
    on_host.declare(Topology::new().queue(Queue::classic("plain.dlq"))).await.unwrap();
    on_host.close().await.unwrap();
    let broker = world.with(Topology::new().work_queue("plain", &once())).await;
    let rejects = handler(|| async { Outcome::reject("no") });
    let consumer = start(&broker, Consumer::new(&broker, "plain"), rejects);
    broker.subscribed().await.unwrap();

    host.kill();
    broker.publisher().send(Outgoing::to_queue("plain", "body")).await.unwrap();
    degraded_with(&Health::new(&broker), &["1 message is held", "plain.dlq"]).await;
    host.start().await;
    world.wait_for_depth("plain.dlq", 1).await;
    consumer.stop().await;
}
