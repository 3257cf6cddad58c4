//! What handlers take and give, with no broker.

use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{
    BoxError, Extension, HeaderValue, Headers, Json, MessageBuilder, Router, State,
    handler::Panicked, park::TooLarge, prelude::*, router::NoRoute,
};

async fn run(stack: impl Stack, message: MessageBuilder) -> Outcome {
    let message = message.build();
    Outcome::from_result(stack.oneshot(message.clone()).await, &message)
}

fn with_body(body: &'static str) -> MessageBuilder {
    Message::builder().body(body)
}

#[tokio::test]
async fn the_prelude_mixes_with_axum() {
    use axum::{body::*, extract::*, middleware::*, routing::*, *};
    use tower_rabbitmq::prelude::*;

    async fn echo(State(_): State<u8>, Extension(_): Extension<u8>, body: Bytes) -> Json<usize> {
        Json(body.len())
    }
    let pass = from_fn(async |request: Request, next: Next| next.run(request).await);
    let _: Router = Router::new().route("/", post(echo)).layer(pass).with_state(0);
    let _: Option<(BoxError, Error)> = None;
    assert_eq!(run(handler(|| async {}), Message::builder()).await.verdict(), Verdict::Ack);
}

#[tokio::test]
async fn an_extractor_can_be_optional_or_give_its_error() {
    let optional = handler(|body: Option<Json<u8>>, tenant: Option<Extension<u8>>| async move {
        Outcome::reject(format!("{:?} {}", body.as_deref(), tenant.is_some()))
    });
    assert_eq!(run(optional.clone(), with_body("7")).await.error_text(), "Some(7) false");
    assert_eq!(run(optional, with_body("seven")).await.error_text(), "None false");

    let fallible = handler(|body: Result<Json<u8>, BoxError>| async move { body.map(drop) });
    let parked = run(fallible, with_body("true")).await;
    assert!(
        parked.verdict() == Verdict::Park && parked.find_error::<serde_json::Error>().is_some()
    );
}

#[tokio::test]
async fn a_batch_can_take_its_state_once() {
    let insert = |table: State<&'static str>, rows: Vec<Json<u8>>| async move {
        Outcome::reject(format!("{} into {}", *rows[0], *table))
    };
    let service = batch_with_state("clicks", insert).max_size(1);
    assert_eq!(run(service, with_body("7")).await.error_text(), "7 into clicks");
}

#[tokio::test]
async fn the_librarys_own_failures_are_types() {
    let unrouted = run(Router::new(), Message::builder().message_type("refund")).await;
    assert_eq!(unrouted.find_error::<NoRoute>().unwrap().message_type, "refund");

    let park = ServiceBuilder::new().layer(ParkLayer::new().max_body_size(2));
    let oversized = run(park.service(handler(|| async {})), with_body("long")).await;
    assert!(matches!(oversized.find_error(), Some(TooLarge { size: 4, limit: 2, .. })));

    let panicked =
        run(handler(|body: String| async move { assert!(body.is_empty(), "bug") }), with_body("x"))
            .await;
    assert_eq!(panicked.find_error::<Panicked>().unwrap().text(), "bug");
}

#[test]
fn headers_work_as_a_map() {
    let mut headers = Headers::from([("b", 2), ("a", 1)]);
    headers.extend([("c", 3)]);
    *headers.get_mut("a").unwrap() = "one".into();
    assert!(headers.len() == 3 && headers.contains_key("c") && headers["a"] == "one".into());
    assert!(headers.keys().eq(["a", "b", "c"]));

    headers.iter_mut().for_each(|(_, value)| *value = HeaderValue::Void);
    assert!(headers.values().all(|value| *value == HeaderValue::Void));
    assert_eq!(Headers::from_iter(headers.clone()), headers);
    assert!((&headers).into_iter().eq(headers.iter()));
    headers.clear();
    assert!(headers.is_empty());
}
