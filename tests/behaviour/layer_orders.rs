//! A wrong order of our layers is harmless, or is refused before a handler runs.

use tower::{Layer, ServiceBuilder, util::BoxCloneSyncService};
use tower_rabbitmq::{body::BodyLayer, dedup::MemoryStore, *};

use tower_rabbitmq_layers::placement::{self, Kind};

use crate::support::*;

on_both!(
    a_harmful_order_stops_the_consumer_with_its_remedy_and_keeps_the_message,
    an_order_layer_inside_the_retry_layer_keeps_order,
);

async fn in_a_transaction(mut message: Message, next: Next) -> Outcome {
    placement::enter(&mut message, Kind::Transaction).unwrap();
    next.run(message).await
}

async fn a_harmful_order_stops_the_consumer_with_its_remedy_and_keeps_the_message(world: &World) {
    let (service, mut calls) = scripted();
    let ordered = || OrderByKeyLayer::new(|_| ()).layer(service.clone());
    let deduplicated = DedupLayer::new(MemoryStore::new()).layer(service.clone());
    let stacks: [(Scripted, _); 6] = [
        (
            BoxCloneSyncService::new(from_fn(|it, next: Next| next.run(it)).layer(ordered())),
            "from_fn",
        ),
        (BoxCloneSyncService::new(BodyLayer::new().layer(ordered())), "BodyLayer"),
        (
            BoxCloneSyncService::new(DedupLayer::new(MemoryStore::new()).layer(ordered())),
            "DedupLayer",
        ),
        (
            BoxCloneSyncService::new(ConcurrencyLimitByKeyLayer::new(1, |_| ()).layer(ordered())),
            "limit",
        ),
        (
            BoxCloneSyncService::new(RateLimitByKeyLayer::new(1, secs(1), |_| ()).layer(ordered())),
            "limit",
        ),
        (BoxCloneSyncService::new(from_fn(in_a_transaction).layer(deduplicated)), "DedupLayer"),
    ];
    world.with(Topology::new().queue("p.a")).await;
    world.send_numbers("p.a", 1).await;
    for (stack, name) in stacks {
        let broker = world.connect(Shutdown::new()).await;
        let error = tokio::select! {
            ended = Consumer::new(&broker, "p.a").run(stack) => ended.unwrap_err(),
            _ = calls.next() => panic!("the handler ran behind {name}"),
        };
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().contains(name) && error.to_string().contains("; put "),
            "{error}"
        );
        world.wait_for_depth("p.a", 1).await;
    }

    let broker = world.connect(Shutdown::new()).await;
    let routed = Consumer::new(&broker, "p.a").run(Router::new().fallback(ordered()));
    assert!(routed.await.unwrap_err().to_string().contains("Router"));
    calls.assert_none();
}

async fn an_order_layer_inside_the_retry_layer_keeps_order(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(200));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(policy))
        .layer(OrderByKeyLayer::new(|_| ()));
    let consumer = consume(&broker, stack.service(service));

    for attempt in [1, 2] {
        let failed = calls.next().await.fail("no");
        assert_eq!((text(&failed), failed.envelope().attempt()), ("0", attempt));
    }
    assert_eq!(text(&calls.next().await.ack()), "1");
    assert_eq!(world.take_one("q.dlq").await.envelope().error(), Some("exhausted 2 attempts: no"));
    consumer.stop().await;
}
