//! What a stack with no envelope layer says of another producer's message.

use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{dedup::MemoryStore, *};

use crate::support::{logs::with_warnings, *};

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

async fn warnings_of(dedup: DedupLayer<MemoryStore>, message: impl Fn() -> Message) -> String {
    let stack = ServiceBuilder::new().layer(dedup).service(handler(|| async {}));
    let run_three = async {
        for _ in 0..3 {
            assert_eq!(stack.clone().oneshot(message()).await.unwrap().verdict(), Verdict::Ack);
        }
    };
    with_warnings(run_three).await.1
}

#[tokio::test]
async fn deduplicating_messages_with_no_id_is_warned_of_once() {
    let dedup = || DedupLayer::new(MemoryStore::new());
    let with_message_id = |id: &str| {
        let mut properties = Properties::default();
        properties.message_id = Some(id.into());
        Message::builder().properties(properties).build()
    };

    let warnings = warnings_of(dedup(), || Message::builder().build()).await;
    assert_eq!(warnings.matches("has no id").count(), 1, "{warnings}");
    assert!(warnings.contains("EnvelopeLayer") && warnings.contains(r#"queue="test""#));
    assert!(warnings_of(dedup(), || with_message_id("")).await.contains("has no id"));

    assert_eq!(warnings_of(dedup(), || with_message_id("7")).await, "");
    assert_eq!(warnings_of(dedup(), || Message::builder().id("7").build()).await, "");
    let by_body = dedup().key(|message| text(message).to_owned());
    assert_eq!(warnings_of(by_body, || Message::builder().build()).await, "");
}
