use tower_rabbitmq::*;

use crate::{
    support::{
        ledger::{Ledger, assert_none_set_aside},
        node::Node,
        *,
    },
    turn,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_restart_and_a_memory_alarm_lose_nothing() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    node.start().await;

    for scenario in ["a broker restart", "a memory alarm"] {
        let world = node.world().await;
        world.with_queue(&Ledger::policy()).await;
        let mut ledger = Ledger::open(&world.url).await;
        let replicas = [ledger.replica(false).await, ledger.replica(false).await];
        for round in 1..=size(1, 3) {
            ledger.progress().await;
            if scenario == "a broker restart" {
                node.restart().await;
            } else {
                node.set_memory_alarm(true).await;
                let canary = world.connect(Shutdown::new()).await;
                let (publisher, mut events) = (canary.publisher(), canary.events());
                tokio::spawn(async move {
                    publisher.send(Outgoing::to_queue("nowhere", round.to_string())).await
                });
                next_event(&mut events, |event| matches!(event, Event::Blocked { .. })).await;
                node.set_memory_alarm(false).await;
            }
        }
        ledger.progress().await;
        ledger.close(replicas, scenario).await;
        assert_none_set_aside(&world.connect(Shutdown::new()).await).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn under_an_alarm_health_is_up_and_acks_go_on_and_a_consumer_timeout_is_survived() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    node.start().await;
    node.world().await.run(async |world| an_alarm_blocks_only_publishing(&node, world).await).await;

    // The broker looks for overdue deliveries once a minute, unless told otherwise.
    node.ctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 200)."]).await;
    node.world().await.run(a_handler_outlasts_the_consumer_timeout).await;
}

async fn an_alarm_blocks_only_publishing(node: &Node, world: &World) {
    world.with_queue(&once()).await;
    world.send_numbers("q", 300).await;
    let shutdown = Shutdown::builder().bound(secs(1)).build();
    let broker =
        Broker::builder(&world.url).confirm_timeout(secs(2)).connect(&shutdown).await.unwrap();
    let publish = async || {
        broker.publisher().send(Outgoing::to_queue("q.parked", "body")).await.unwrap_err().kind()
    };
    let health = Health::new(&broker);
    node.set_memory_alarm(true).await;

    let probing = async {
        loop {
            let report = health.report().await;
            assert_eq!(report.status(), HealthStatus::Up, "{report:?}");
            if !report.detail().is_empty() {
                break report;
            }
        }
    };
    let (first, report) = tokio::join!(publish(), probing);
    assert_eq!(
        report.detail(),
        "the broker has blocked this connection; publishing is paused: low on memory"
    );
    assert_eq!((first, publish().await), (PublishErrorKind::Unknown, PublishErrorKind::NotSent));
    assert_eq!(broker.blocked(), Blocked::Yes("low on memory".into()));

    let (service, mut calls) = scripted();
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(10), service);
    for _ in 0..300 {
        calls.next().await.ack();
    }
    assert!(health.is_ready().await);
    assert!(broker.close().await.unwrap_err().to_string().contains("1 publishes unconfirmed"));
    consumer.task.await.unwrap().unwrap();
    assert_eq!(world.resting_depth("q").await, 0);
    node.set_memory_alarm(false).await;
}

async fn a_handler_outlasts_the_consumer_timeout(world: &World) {
    let broker = world
        .with(Topology::new().queue(Queue::quorum("q").argument("x-consumer-timeout", 1000)))
        .await;
    world.send_numbers("q", 1).await;
    let ((service, mut calls), mut events) = (scripted(), broker.events());
    let consumer = consume(&broker, service);

    let slow = calls.next().await;
    let lost =
        next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. })).await;
    assert!(format!("{lost:?}").contains("timed out"), "{lost:?}");
    // A message never runs beside itself, so the redelivery waits for this run.
    slow.ack();
    let again = calls.next().await;
    assert_eq!((again.attempt(), again.redelivered()), (1, true));
    again.ack();
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}
