//! A broker that no longer has transient queues, as 4.3 does not.

use futures_util::{FutureExt, StreamExt, future::join_all};
use tokio::time::timeout;
use tower_rabbitmq::*;

use crate::{
    support::{node::Node, *},
    turn,
};

#[tokio::test(start_paused = true)]
async fn in_memory_a_transient_queue_is_refused_once_and_by_name() {
    let world = World::memory();
    world.memory.as_ref().unwrap().behave_as(memory::Version::V4_3);
    world.run(a_transient_queue_is_refused_once_and_by_name).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn on_a_node_a_transient_queue_is_refused_once_and_by_name() {
    let (_turn, home) = turn().await;
    let configuration = "deprecated_features.permit.transient_nonexcl_queues = false\n";
    let mut node = Node::new(home.path(), configuration);
    node.start().await;
    node.world().await.run(a_transient_queue_is_refused_once_and_by_name).await;
}

fn topology_of(queue: &str) -> Topology {
    let variables = [("ACEMQ_TOPOLOGY__QUEUES", format!("[{queue}]"))];
    Settings::from_vars(variables).unwrap().topology()
}

async fn a_transient_queue_is_refused_once_and_by_name(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let mut events = broker.events();

    // The broker closes the whole connection, and does not say which declaration it minds.
    let transient = broker.declare(topology_of(r#"{"name": "fleeting", "durable": false}"#));
    let durable = |number| broker.declare(Topology::new().queue(format!("q{number}")));
    let declaring = async { tokio::join!(biased; join_all((0..5).map(durable)), transient) };
    let (neighbours, refused) = timeout(secs(30), declaring).await.expect("declare returns");

    let refusal = refused.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    for words in ["fleeting", "transient_nonexcl_queues", "durable or exclusive"] {
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    neighbours.into_iter().for_each(Result::unwrap);

    let exclusive = topology_of(r#"{"name": "own", "durable": false, "exclusive": true}"#);
    broker.declare(exclusive).await.unwrap();
    let so_far = std::iter::from_fn(|| events.next().now_or_never().flatten());
    assert_eq!(so_far.filter(|event| matches!(event, Event::Disconnected { .. })).count(), 1);
}
