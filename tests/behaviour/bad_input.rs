use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_body_that_does_not_decode_is_parked_once_and_intact,
    bodies_past_a_limit_are_parked_unrun,
    a_message_with_no_headers_or_id_retries_like_any_other,
    a_panic_fails_that_message_alone,
    odd_attempt_headers_are_read_with_care,
    a_missing_queue_is_named,
);

async fn a_body_that_does_not_decode_is_parked_once_and_intact(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let broker = world.with_queue(&policy).await;
    let deep = "[".repeat(100_000);
    let bodies: [&[u8]; 4] = [b"\xff\xfe{", b"", b"{\"unfinished\":", deep.as_bytes()];
    world.send(bodies.map(|body| Outgoing::to_queue("q", body.to_vec()))).await;
    world.send([Outgoing::to_queue("q", "\u{feff} {}\r\n")]).await;
    let (handled, mut count) = tokio::sync::mpsc::unbounded_channel();
    let decode =
        handler(
            move |Json(value): Json<serde_json::Value>| async move { handled.send(value).unwrap() },
        );
    let consumer =
        start(&broker, Consumer::new(&broker, "q").prefetch(1), full_stack(policy, 1, decode));

    assert_eq!(count.recv().await, Some(serde_json::json!({})));
    for (parked, body) in world.take("q.parked", 4).await.iter().zip(bodies) {
        assert_eq!((&parked.body()[..], parked.envelope().attempt()), (body, 1));
        assert!(parked.envelope().error().unwrap().starts_with("could not be decoded: "));
    }
    consumer.stop().await;
    assert_eq!((count.recv().await, world.depth("q.dlq").await), (None, 0));
}

async fn bodies_past_a_limit_are_parked_unrun(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world
        .send([Outgoing::to_queue("q", vec![7; 1001]), Outgoing::to_queue("q", "new").version(3)])
        .await;
    let stack = ServiceBuilder::new()
        .layer(ParkLayer::new().max_body_size(1000).max_version(2))
        .service(service);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1), stack);

    let parked = world.take("q.parked", 2).await;
    assert_eq!(
        (parked[0].body().len(), parked[0].envelope().error()),
        (1001, Some("the body has 1001 bytes, over the limit of 1000"))
    );
    assert_eq!(parked[1].envelope().error(), Some("version 3 is newer than 2"));
    consumer.stop().await;
    calls.assert_none();
}

async fn a_message_with_no_headers_or_id_retries_like_any_other(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send([Outgoing::raw("", "q", Properties::default(), "bare")]).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    let first = calls.next().await.fail("no");
    for attempt in [2, 3] {
        let again = calls.next().await.fail("no");
        assert_eq!(
            (again.envelope().attempt(), again.envelope().id()),
            (attempt, first.envelope().id())
        );
    }
    let dead = world.take_one("q.dlq").await;
    assert_eq!(
        (dead.envelope().id(), dead.properties().delivery_mode),
        (first.envelope().id(), Some(2))
    );
    consumer.stop().await;
}

async fn a_panic_fails_that_message_alone(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let broker = world.with_queue(&policy).await;
    world.send_numbers("q", 6).await;
    let trip = |message: &Message, number: &str, place: &str| {
        assert!(text(message) != number, "in {place}")
    };
    let stack = ServiceBuilder::new()
        .map_request(move |message: Message| (trip(&message, "1", "call"), message).1)
        .layer(RetryRungLayer::new(policy))
        .layer(from_fn(move |message: Message, next: Next| async move {
            (trip(&message, "2", "a layer"), next.run(message).await).1
        }))
        .service(handler(
            move |message: Message| async move { trip(&message, "3", "the handler") },
        ));
    let consumer = consume(&broker, stack);

    let mut reasons: Vec<_> = world
        .take("q.dlq", 3)
        .await
        .iter()
        .map(|dead| dead.envelope().error().unwrap().to_owned())
        .collect();
    reasons.sort();
    let expected = [
        "1 attempt: panicked: in call",
        "2 attempts: panicked: in a layer",
        "2 attempts: panicked: in the handler",
    ];
    assert_eq!(reasons, expected.map(|reason| format!("exhausted {reason}")));
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn odd_attempt_headers_are_read_with_care(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let consumer = consume(&broker, full_stack(policy, 1, service));
    let cases: [(HeaderValue, &[u32]); 5] = [
        ("2".into(), &[2, 3]),
        (HeaderValue::U8(2), &[2, 3]),
        ((-4).into(), &[1, 2, 3]),
        ("soon".into(), &[1, 2, 3]),
        (i64::MAX.into(), &[u32::MAX]),
    ];
    for (header, attempts) in cases {
        let mut properties = Properties::default();
        properties.headers.insert("x-acemq-attempt", header);
        world.send([Outgoing::raw("", "q", properties, "odd")]).await;
        for &attempt in attempts {
            assert_eq!(calls.next().await.fail("no").envelope().attempt(), attempt);
        }
        world.take_one("q.dlq").await;
    }
    consumer.stop().await;
    calls.assert_none();
}

async fn a_missing_queue_is_named(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let error = Consumer::new(&broker, "oders").run(handler(|| async {})).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(
        error.to_string().starts_with(r#"cannot consume "oders": NOT_FOUND - no queue 'oders'"#),
        "{error}"
    );
    assert_eq!(world.status("oders.dlq").await, None);
}
