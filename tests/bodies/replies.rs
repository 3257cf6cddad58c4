//! Requests and their replies.

use tower::{Layer, ServiceExt};
use tower_rabbitmq::{body::*, reply::*, *};

use crate::{
    fixtures::*,
    secrecy::{FAILURES, boxed, indiscreet},
    support::{raw::contains, *},
};

on_both!(
    a_request_and_its_reply_are_encoded_on_either_side_of_the_reply_layer,
    an_error_reply_holds_no_plaintext,
    a_caller_hears_that_its_request_or_the_reply_was_refused,
    a_requester_refuses_a_reply_that_is_not_encrypted,
);

/// Its calls do not time out, however slow the machine.
async fn requester(broker: &Broker) -> Requester {
    Requester::start(broker).await.unwrap().timeout(secs(24 * 3600))
}

/// With the body layer inside the reply layer, and then outside it.
fn responders(bodies: &BodyLayer, work: impl Stack + Clone + Sync) -> [Scripted; 2] {
    let inside = ReplyLayer::new().layer(full_stack(once(), 4, bodies.layer(work.clone())));
    let outside = bodies.layer(ReplyLayer::new().layer(full_stack(once(), 4, work)));
    [boxed(inside), boxed(outside)]
}

async fn a_request_and_its_reply_are_encoded_on_either_side_of_the_reply_layer(world: &World) {
    let store = TestStore::default();
    let bodies = all_three(&store);
    let double = handler(|Json(text): Json<String>| async move { Json(text.repeat(2)) });
    for responder in responders(&bodies, double) {
        let broker = world.with_queue(&once()).await;
        let consumer = consume(&broker, responder);
        let requester = requester(&broker).await;

        let request = Outgoing::to_queue("q", Json(long_secret()));
        let reply = bodies.layer(requester.clone()).oneshot(request).await.unwrap();
        assert_eq!(decode::<Json<String>>(&reply).unwrap().0, long_secret().repeat(2));

        let request = encoded(&bodies, Json(long_secret())).await;
        let unread = requester.oneshot(request).await.unwrap();
        assert_eq!(unread.properties().content_encoding.as_deref(), Some("zstd"));
        let error = decode::<Json<String>>(&unread).unwrap_err();
        assert_says(&error.to_string(), "a ClaimCheckLayer must");
        consumer.stop().await;
    }
    assert_eq!(store.bodies().len(), 8, "four requests and their replies");
    assert!(store.bodies().iter().all(|stored| !contains(stored, SECRET.as_bytes())));
}

async fn an_error_reply_holds_no_plaintext(world: &World) {
    let failures = FAILURES.iter().filter(|&&failure| failure != "call");
    for responder in responders(&encrypting(), handler(indiscreet)) {
        let broker = with_queue_and_out(world, &once()).await;
        let consumer = consume(&broker, responder);
        for &failure in failures.clone() {
            let request = encoded(&encrypting(), SECRET).await.message_type(failure);
            world.send([request.header("acemq-reply-to", "out")]).await;
            let reply = world.take_one("out").await;
            assert!(reply.header("acemq-error").is_some() && reply.body().is_empty());
            assert!(!format!("{:?}", reply.properties()).contains(SECRET), "{failure}");
        }
        consumer.stop().await;
    }
}

async fn a_caller_hears_that_its_request_or_the_reply_was_refused(world: &World) {
    let bodies = encrypting().claim_check(storing_all(&TestStore::default()).max_size(1000));
    let [responder, _] = responders(&bodies, handler(|| async { Json(long_secret()) }));
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, responder);
    let requester = requester(&broker).await;
    let request = Outgoing::to_queue("q", SECRET);

    let error = requester.clone().oneshot(request.clone()).await.unwrap_err();
    assert_says(error.reason().unwrap(), "the body is not encrypted");
    let error = bodies.layer(requester).oneshot(request).await.unwrap_err();
    let error = error.downcast_ref::<RequestError>().unwrap();
    assert_says(error.reason().unwrap(), "over the limit of 1000 bytes");
    consumer.stop().await;
}

async fn a_requester_refuses_a_reply_that_is_not_encrypted(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, ReplyLayer::new().layer(handler(|| async { Json("forged") })));
    let requester = encryption().layer(requester(&broker).await);
    let error = requester.oneshot(Outgoing::to_queue("q", SECRET)).await.unwrap_err();
    assert_eq!(error.downcast_ref::<BodyError>().unwrap().kind(), BodyErrorKind::NotEncrypted);
    consumer.stop().await;
}

#[tokio::test]
async fn a_notice_of_a_failure_is_encrypted() {
    let tell = handler(|mut message: Message| async move {
        hooks::on_set_aside(&mut message, |failure, seen| {
            failure.and_publish(Outgoing::to_queue("out", seen.body().clone()))
        });
        Outcome::reject("no")
    });
    let message = delivered(&encoded(&encrypting(), SECRET).await);
    let plan = plan_for(encryption().layer(tell), again(&message)).await;
    assert_eq!(read(&encrypting(), &plan.publishes()[0]).await.body(), SECRET);
}
