//! What a stack with no envelope layer says of another producer's message.

use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{dedup::MemoryStore, *};

use crate::support::*;

on_both!(a_type_property_alone_has_no_route_and_the_reason_names_the_layer);

async fn a_type_property_alone_has_no_route_and_the_reason_names_the_layer(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, Router::new().by_type("refund", handler(|| async {})));
    let mut properties = Properties::default();
    properties.kind = Some("refund".into());

    world.send([Outgoing::raw("", "q", properties, "body")]).await;
    let parked = world.take_one("q.parked").await;
    let reason = parked.envelope().error().unwrap();
    assert!(reason.starts_with(r#"no route for type "q" or key "q""#), "{reason}");
    assert!(reason.contains("EnvelopeLayer"), "{reason}");

    world.send([Outgoing::to_queue("q", "body").message_type("unknown")]).await;
    let parked = world.take_one("q.parked").await;
    assert_eq!(parked.envelope().error(), Some(r#"no route for type "unknown" or key "q""#));
    consumer.stop().await;
}

#[tokio::test]
async fn deduplication_parks_a_message_with_no_id_unless_that_is_allowed() {
    let dedup = || DedupLayer::new(MemoryStore::new());
    let with_message_id = |id: &str| {
        let mut properties = Properties::default();
        properties.message_id = Some(id.into());
        Message::builder().properties(properties)
    };
    for (layer, message, verdict) in [
        (dedup(), Message::builder(), Verdict::Park),
        (dedup(), with_message_id(""), Verdict::Park),
        (dedup(), with_message_id("7"), Verdict::Ack),
        (dedup().allow_missing_id(true), Message::builder(), Verdict::Ack),
        (dedup().key(|message| text(message).to_owned()), Message::builder(), Verdict::Ack),
    ] {
        let stack = ServiceBuilder::new().layer(layer).service(handler(|| async {}));
        assert_eq!(stack.oneshot(message.build()).await.unwrap().verdict(), verdict);
    }
}
