//! Gauges add up over all that share a label, and go back when those end.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    connections_are_counted_until_they_are_closed_or_dropped,
    a_breaker_and_its_pause_show_until_it_closes,
    a_breaker_and_a_pause_end_with_their_consumer,
    a_pause_by_the_user_has_a_reason_of_its_own,
);

/// A connection's labels are the same in every test, so its metrics go to a recorder of its own.
struct Connections(PrometheusHandle);

impl Connections {
    async fn of_two_brokers(world: &World) -> (Self, [Broker; 2]) {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _installed = metrics::set_default_local_recorder(&recorder);
        let first = world.connect(Shutdown::new()).await;
        let second = world.connect(Shutdown::new()).await;
        (Self(recorder.handle()), [first, second])
    }

    /// Waits until each series has this value for the publishing connections.
    async fn reach(&self, expected: &[(&str, u32)]) {
        let has_all = async || {
            let page = self.0.render();
            expected.iter().all(|(name, value)| {
                page.contains(&format!("acemq_connection_{name}{{role=\"publishing\"}} {value}\n"))
            })
        };
        eventually(&format!("{expected:?}"), has_all).await;
    }
}

async fn connections_are_counted_until_they_are_closed_or_dropped(world: &World) {
    let (connections, [closed, dropped]) = Connections::of_two_brokers(world).await;
    connections.reach(&[("up", 2), ("down", 0), ("blocked", 0), ("lost_total", 0)]).await;
    world.cut_connections().await;
    connections.reach(&[("up", 2), ("down", 0), ("lost_total", 2)]).await;
    closed.close().await.unwrap();
    connections.reach(&[("up", 1), ("down", 0), ("lost_total", 2)]).await;
    drop(dropped);
    connections.reach(&[("up", 0), ("down", 0), ("lost_total", 2)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_block_ends_with_its_connection_and_an_outage_with_its_broker() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let (connections, brokers) = Connections::of_two_brokers(&world).await;
    let block = async || {
        memory.block("low on disk");
        for broker in &brokers {
            // A connection hears of an alarm only once it publishes.
            let publisher = broker.publisher();
            let publish = publisher.send(Outgoing::to_queue("q", "body"));
            tokio::time::timeout(secs(1), publish).await.unwrap_err();
        }
    };
    block().await;
    connections.reach(&[("up", 2), ("blocked", 2), ("blocks_total", 2)]).await;
    memory.unblock();
    connections.reach(&[("blocked", 0)]).await;

    block().await;
    connections.reach(&[("blocked", 2), ("blocks_total", 4)]).await;
    memory.set_reachable(false);
    memory.cut_connections();
    connections.reach(&[("up", 0), ("down", 2), ("blocked", 0)]).await;
    drop(brokers);
    connections.reach(&[("up", 0), ("down", 0)]).await;
}

/// Waits until so many breakers of the queue are open, and so many of its consumers paused.
async fn open_and_paused(queue: &str, count: f64) {
    eventually(&format!("{count} are open and paused"), async || {
        metric("acemq_breaker_open", &[queue]) == count
            && metric("acemq_consume_paused", &[queue, "unready"]) == count
    })
    .await;
}

async fn a_breaker_and_its_pause_show_until_it_closes(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 1).await;
    let (service, mut calls) = scripted();
    let breaker = CircuitBreakerLayer::new(|_| true).threshold(1).open_for(secs(2));
    let consumer = Consumer::new(&broker, &queue).pause_when_unready(ms(10));
    let consumer = start(&broker, consumer, ServiceBuilder::new().layer(breaker).service(service));

    for _ in 0..2 {
        calls.next().await.fail("away");
        open_and_paused(&queue, 1.0).await;
    }
    calls.next().await.ack();
    open_and_paused(&queue, 0.0).await;
    assert_eq!(metric("acemq_breaker_opened_total", &[&queue]), 1.0, "a probe opens nothing");
    assert!(metric("acemq_consume_pauses_total", &[&queue, "unready"]) >= 1.0);
    consumer.stop().await;
}

async fn a_breaker_and_a_pause_end_with_their_consumer(world: &World) {
    let queue = world.unique("q");
    let breakers = [(); 2]
        .map(|()| CircuitBreakerLayer::new(|_| true).threshold(1).open_for(secs(30 * 24 * 3600)));
    let mut consumers = Vec::new();
    for breaker in &breakers {
        let broker = world.with(Topology::new().queue(&queue)).await;
        world.send_numbers(&queue, 2).await;
        let fails = handler(|| async { Outcome::retry("away") });
        let stack = ServiceBuilder::new().layer(breaker.clone()).service(fails);
        consumers.push(start(
            &broker,
            Consumer::new(&broker, &queue).pause_when_unready(ms(10)),
            stack,
        ));
        open_and_paused(&queue, consumers.len() as f64).await;
    }

    consumers.remove(0).stop().await;
    open_and_paused(&queue, 1.0).await;
    consumers.remove(0).task.abort();
    open_and_paused(&queue, 0.0).await;
    drop(breakers);
    open_and_paused(&queue, 0.0).await;
}

async fn a_pause_by_the_user_has_a_reason_of_its_own(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    let consumer = Consumer::new(&broker, &queue);
    let handle = consumer.handle();
    let consumer = start(&broker, consumer, handler(|| async {}));
    let reach = async |count: f64| {
        let paused = async || metric("acemq_consume_paused", &[&queue, "user"]) == count;
        eventually(&format!("{count} are paused"), paused).await;
    };

    handle.pause();
    reach(1.0).await;
    handle.resume();
    reach(0.0).await;
    handle.pause();
    reach(1.0).await;
    consumer.stop().await;
    reach(0.0).await;
    assert_eq!(metric("acemq_consume_pauses_total", &[&queue, "user"]), 2.0);
    assert_eq!(metric("acemq_consume_pauses_total", &[&queue, "unready"]), 0.0);
}
