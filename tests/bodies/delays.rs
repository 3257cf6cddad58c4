//! Delayed messages.

use tower::{Layer, ServiceExt};
use tower_rabbitmq::{delay::Relay, format::now, *};

use crate::{fixtures::*, support::*};

on_both!(
    a_delayed_message_is_encoded_however_it_is_published,
    a_relay_inside_a_body_layer_passes_on_what_arrived,
);

async fn with_delay_queues(world: &World) -> Broker {
    world.with(Topology::new().delay_queues().work_queue("q", &once()).queue("out")).await
}

fn delayed(body: String) -> Outgoing {
    Outgoing::to_queue("out", body).delay(secs(1))
}

async fn a_delayed_message_is_encoded_however_it_is_published(world: &World) {
    let broker = with_delay_queues(world).await;
    let store = TestStore::default();
    let bodies = all_three(&store);
    let relay = Relay::new(&broker);
    let relay = start(&broker, relay.consumer(), relay);
    let consumer = consume(&broker, bodies.layer(handler(|body: String| async { delayed(body) })));
    let publisher = bodies.layer(broker.publisher());
    let earliest = now() + secs(1);

    let by_an_outcome = Outgoing::to_queue("q", long_secret());
    let for_an_outbox = bodies.encode(delayed(long_secret())).await.unwrap();
    let (exchange, key, properties, body) = for_an_outbox.into_parts().unwrap();
    let row = Outgoing::raw(exchange, key, properties, body);
    for outgoing in [delayed(long_secret()), by_an_outcome, row] {
        publisher.clone().oneshot(outgoing).await.unwrap();
    }

    eventually("the first arrives", async || world.depth("out").await > 0).await;
    assert!(now() >= earliest);
    for arrived in world.take("out", 3).await {
        assert_eq!(arrived.properties().content_encoding.as_deref(), Some("zstd"));
        assert_eq!(text(&bodies.decode(arrived).await.unwrap()), long_secret());
    }
    assert_eq!(store.bodies().len(), 4, "the handler's input, and each delayed message once");
    relay.stop().await;
    consumer.stop().await;
}

async fn a_relay_inside_a_body_layer_passes_on_what_arrived(world: &World) {
    let broker = with_delay_queues(world).await;
    let bodies = all_three(&TestStore::default());
    let relay = Relay::new(&broker);
    let relay = start(&broker, relay.consumer(), bodies.layer(relay));
    let sent = bodies.encode(delayed(long_secret())).await.unwrap();
    world.send([sent.clone()]).await;

    let arrived = world.take_one("out").await;
    assert_eq!(arrived.body(), sent.body());
    assert_eq!(text(&bodies.decode(arrived).await.unwrap()), long_secret());
    relay.stop().await;
}
