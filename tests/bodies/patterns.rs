//! Replies, hops and delayed messages.

use tower::{Layer, ServiceExt};
use tower_rabbitmq::{slip::*, *};

use crate::{fixtures::*, support::*};

on_both!(a_hop_is_encoded_on_either_side_of_the_slip_layer);

async fn a_hop_is_encoded_on_either_side_of_the_slip_layer(world: &World) {
    let pipeline = Pipeline::new("p", ["double", "audit", "last"]).unwrap();
    let broker = world.with(Topology::new().pipeline(&pipeline, &once())).await;
    let store = TestStore::default();
    let bodies = all_three(&store);
    let slip = SlipLayer::for_pipeline(&pipeline);
    let double = handler(|Json(text): Json<String>| async move { Json(text.repeat(2)) });
    let audit = handler(|message: Message| async move { unchanged(&message) });
    let first =
        start(&broker, Consumer::new(&broker, "p.double"), slip.layer(bodies.layer(double)));
    let second = start(&broker, Consumer::new(&broker, "p.audit"), bodies.layer(slip.layer(audit)));

    bodies.layer(broker.publisher()).oneshot(pipeline.start(Json(long_secret()))).await.unwrap();
    let hop = world.take_one("p.last").await;
    assert_eq!(hop.properties().content_encoding.as_deref(), Some("zstd"));
    let decoded = bodies.decode(hop).await.unwrap();
    assert_eq!(text(&decoded), format!("{:?}", long_secret().repeat(2)));
    assert_eq!(store.bodies().len(), 3);
    first.stop().await;
    second.stop().await;
}

#[tokio::test]
async fn a_steps_mistake_keeps_its_reason_under_encryption() {
    let pipeline = Pipeline::new("p", ["first", "last"]).unwrap();
    let sent = encrypting().encode(pipeline.start("in")).await.unwrap();
    let message = Message::builder()
        .properties(sent.properties().clone())
        .body(sent.body().clone())
        .source(Source::new("p.first", 1, &Shutdown::new()))
        .build();
    let stack = SlipLayer::for_pipeline(&pipeline).layer(encrypting().layer(handler(|| async {})));
    let outcome = Outcome::from_result(stack.oneshot(message.clone()).await, &message);
    assert_says(&outcome.reason(), "end_early");
}
