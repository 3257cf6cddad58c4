//! What the memory broker claims of RabbitMQ, held against RabbitMQ.

use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    exchanges_route,
    expired_and_overflowing_messages_are_dead_lettered,
    a_quorum_queue_gives_up_after_its_delivery_limit,
    a_single_active_consumer_gets_everything,
);

#[tokio::test]
async fn each_memory_broker_is_its_own() {
    let (one, other) =
        (World::memory(), Broker::connect("memory://", &Shutdown::new()).await.unwrap());
    one.with_queue(&once()).await;
    assert!(one.status("q").await.is_some() && other.memory().unwrap().queues().is_empty());
}

async fn exchanges_route(world: &World) {
    let patterns =
        [("a.*", 1), ("a.#", 3), ("#", 5), ("*.*.c", 1), ("#.c.#", 2), ("*", 2), ("", 1)];
    let mut topology =
        Topology::new().exchange(Exchange::topic("topic")).exchange(Exchange::fanout("fanout"));
    for (index, (pattern, _)) in patterns.iter().enumerate() {
        topology = topology.queue(Queue::classic(index.to_string())).bind(
            index.to_string(),
            "topic",
            *pattern,
        );
    }
    let direct = Exchange::direct("direct").argument("alternate-exchange", "fanout");
    world
        .with(
            topology
                .exchange(direct)
                .queue("exact")
                .queue("rest")
                .bind("exact", "direct", "a.*")
                .bind("rest", "fanout", "x"),
        )
        .await;

    world
        .send(["a", "a.b", "a.b.c", "c", ""].map(|key| Outgoing::to_exchange("topic", key, "body")))
        .await;
    world.send(["a.*", "a.b", "b"].map(|key| Outgoing::to_exchange("direct", key, "body"))).await;
    for (index, (pattern, expected)) in patterns.into_iter().enumerate() {
        assert_eq!(world.depth(&index.to_string()).await, expected, "{pattern}");
    }
    assert_eq!((world.depth("exact").await, world.depth("rest").await), (1, 2));
}

async fn expired_and_overflowing_messages_are_dead_lettered(world: &World) {
    let queue = Queue::classic("q")
        .argument("x-max-length", 1)
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", "out");
    world.with(Topology::new().queue(queue).queue("out")).await;
    world
        .send([
            Outgoing::to_queue("q", "pushed out"),
            Outgoing::to_queue("q", "expired").time_to_live(ms(50)),
        ])
        .await;
    let out = world.take("out", 2).await;
    assert_eq!(out.iter().map(text).collect::<Vec<_>>(), ["pushed out", "expired"]);
    assert!(out[1].header("x-death").is_some() && out[1].properties().expiration.is_none());
}

async fn a_quorum_queue_gives_up_after_its_delivery_limit(world: &World) {
    let broker = world
        .with(
            Topology::new().work_queue(Queue::quorum("q").argument("x-delivery-limit", 2), &once()),
        )
        .await;
    world.send_numbers("q", 1).await;
    for returns in 0..=2 {
        let (service, mut calls) = scripted();
        let consumer = consume(&broker, service);
        assert_eq!(calls.next().await.delivery_count(), returns);
        consumer.task.abort();
    }
    assert_eq!(text(&world.take_one("q.dlq").await), "0");
}

async fn a_single_active_consumer_gets_everything(world: &World) {
    let first =
        world.with(Topology::new().queue(Queue::quorum("q").single_active_consumer())).await;
    let (second, (active, mut active_calls), (standby, mut standby_calls)) =
        (world.connect(Shutdown::new()).await, scripted(), scripted());
    let active = consume(&first, active);
    first.subscribed().await.unwrap();
    let standby = consume(&second, standby);
    second.subscribed().await.unwrap();

    world.send_numbers("q", 6).await;
    active_calls.take(6).await.into_iter().for_each(|call| drop(call.ack()));
    active.stop().await;
    world.send([Outgoing::to_queue("q", "next")]).await;
    assert_eq!(text(&standby_calls.next().await.ack()), "next");
    standby.stop().await;
}
