use serde_json::Value;
use tower_rabbitmq::*;

use crate::{
    support::{ledger::Ledger, node::Node, *},
    turn,
};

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
    let mut nodes = [(); 3].map(|()| Node::new(home.path(), ""));
    let [first, second, third] = &mut nodes;
    tokio::join!(first.start(), second.start(), third.start());
    for node in &nodes[1..] {
        node.ctl(&["join_cluster", &nodes[0].name]).await;
    }

    let world = nodes[0].world().await;
    let urls = nodes.each_ref().map(|node| world.url_at(&node.address())).join(",");
    let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().replicated_work_queue("q", &Ledger::policy())).await.unwrap();
    broker.publisher().send(Outgoing::to_queue("q", "not JSON")).await.unwrap();
    let mut ledger = Ledger::open(&urls, true).await;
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
}
