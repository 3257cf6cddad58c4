use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{body::*, *};

use crate::{fixtures::*, support::*};

on_both!(
    fifty_megabytes_need_no_limit_raised,
    a_body_that_cannot_be_had_is_parked_with_its_cause,
    a_publish_that_is_too_large_to_store_makes_a_dead_letter,
    a_handler_of_bytes_never_takes_a_frame_for_the_body,
);

fn only(claim_check: ClaimCheckLayer<impl ClaimStore>) -> BodyLayer {
    BodyLayer::new().claim_check(claim_check)
}

pub(crate) fn claim(key: &str) -> Outgoing {
    foreign("application/json", "", [b"\xAC\x01\x01", key.as_bytes()].concat())
}

async fn fifty_megabytes_need_no_limit_raised(world: &World) {
    let folder = tempfile::tempdir().unwrap();
    let stored = only(ClaimCheckLayer::new(FileStore::open(folder.path()).unwrap()));
    let body = Bytes::from(noise(100_000).repeat(500));
    let policy = RetryPolicy::fixed(2, ms(1));
    for bodies in [stored.clone(), stored.compression(CompressionLayer::zstd())] {
        let broker = with_queue_and_out(world, &policy).await;
        let (service, mut calls) = scripted();
        let parks_inside_too = ParkLayer::new().layer(service);
        let consumer = consume(&broker, stack_with(&bodies, policy.clone(), parks_inside_too));
        let publisher = bodies.layer(broker.publisher());
        publisher.oneshot(Outgoing::to_queue("q", body.clone())).await.unwrap();

        calls.next().await.fail("once");
        let call = calls.next().await;
        assert!(*call.body() == body && call.attempt() == 2);
        call.answer(Outcome::ack().and_publish(Outgoing::to_queue("out", body.clone())));
        let published = world.take_one("out").await;
        assert_eq!(published.body().len(), 3 + 36);
        assert!(*bodies.decode(published).await.unwrap().body() == body);
        consumer.stop().await;
    }
}

async fn a_body_that_cannot_be_had_is_parked_with_its_cause(world: &World) {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("bodies");
    std::fs::create_dir_all(folder.join("sub")).unwrap();
    let private = outer.path().join("private");
    std::fs::write(&private, "7").unwrap();
    std::os::unix::fs::symlink(&private, folder.join("link")).unwrap();
    // A sparse file, which no test could read into memory.
    std::fs::File::create(folder.join("huge")).unwrap().set_len(1 << 40).unwrap();

    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    let bodies = only(ClaimCheckLayer::new(FileStore::open(&folder).unwrap()));
    let consumer = consume(&broker, stack_with(&bodies, once(), service));
    for (key, cause) in [
        ("gone", "the store has no body gone"),
        ("huge", "the stored body huge is over the limit of 67108864 bytes"),
        ("link", "a link, a folder or a device"),
        ("sub", "a link, a folder or a device"),
        ("../private", "key is not valid"),
        (private.to_str().unwrap(), "key is not valid"),
    ] {
        assert_says(&parked_reason(world, claim(key)).await, cause);
    }
    calls.assert_none();
    consumer.stop().await;
}

async fn a_publish_that_is_too_large_to_store_makes_a_dead_letter(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(storing_all(&TestStore::default()).max_size(5))
        .layer(DeadLetterLayer::new().redact(|reason| format!("inner: {reason}")))
        .service(service);
    let consumer = consume(&broker, stack);
    let with_both = |outcome: Outcome| {
        let publish = |body| Outgoing::to_queue("out", body);
        outcome.and_publish(publish("small")).and_publish(publish("too large"))
    };

    world.send_numbers("q", 1).await;
    calls.next().await.answer(with_both(Outcome::ack()));
    let dead = world.take_one("q.dlq").await;
    assert!(dead.envelope().error().unwrap().starts_with("inner: "));
    assert_says(dead.envelope().error().unwrap(), "at 9 bytes, is over the limit of 5");
    assert_eq!(world.depth("out").await, 0);

    // A failure keeps its own reason, and publishes what it can.
    world.send_numbers("q", 1).await;
    calls.next().await.answer(with_both(Outcome::reject("no stock")));
    assert_says(world.take_one("q.dlq").await.envelope().error().unwrap(), "no stock");
    assert_eq!(world.depth("out").await, 1);
    consumer.stop().await;
}

#[tokio::test]
async fn a_body_is_stored_from_the_threshold_on() {
    let store = TestStore::default();
    let bodies = only(ClaimCheckLayer::new(store.clone()));
    for size in [0, 65_535] {
        let inline = encoded(&bodies, vec![7; size]).await;
        assert!(inline.body()[..] == [vec![0xAC, 1, 0], vec![7; size]].concat());
        assert_eq!(read(&bodies, &inline).await.body().len(), size);
    }
    assert!(store.bodies().is_empty());

    let stored = encoded(&bodies, "a".repeat(65_536)).await;
    let key = stored.body().strip_prefix(b"\xAC\x01\x01").unwrap();
    assert_eq!(uuid::Uuid::try_parse_ascii(key).unwrap().to_string().as_bytes(), key);
    assert_eq!(stored.properties().content_type.as_deref(), Some("text/plain; charset=utf-8"));
    assert!(store.bodies() == ["a".repeat(65_536)]);
}

#[tokio::test]
async fn a_body_with_no_frame_passes_as_it_is() {
    let bodies = only(storing_all(&TestStore::default()));
    for body in [&b""[..], b"{}", b"\xAC", b"\xAC\x01", b"\xAC\x01\x02x", b"\xAC\x02\x01x"] {
        assert_eq!(read(&bodies, &foreign("", "", body)).await.body(), body);
    }
}

/// Otherwise whoever supplies a payload could have the reader fetch another message's body.
#[tokio::test]
async fn a_payload_that_looks_like_a_claim_is_only_a_payload() {
    let store = TestStore::default();
    let of_another = encoded(&only(storing_all(&store)), SECRET).await.body().clone();
    for layer in [storing_all(&store), ClaimCheckLayer::new(store.clone())] {
        let bodies = only(layer.clone());
        let sent = encoded(&bodies, of_another.clone()).await;
        let echo = handler(|message: Message| async move { passed_on(&message) });
        let outcome = layer.layer(layer.layer(echo)).oneshot(delivered(&sent)).await.unwrap();
        assert_eq!(read(&bodies, &outcome.publishes()[0]).await.body(), &of_another);
    }
}

#[test]
fn a_key_is_what_the_format_allows() {
    for key in ["a", "0", "A-b_c.d", "a..", &"k".repeat(128)] {
        assert_eq!(key.parse::<ClaimKey>().unwrap().as_str(), key);
    }
    let too_long = "k".repeat(129);
    for key in
        ["", ".", "..", ".a", "-a", "a/b", "a\\b", "c:a", "a\n", "a\0", "a b", "é", &too_long]
    {
        assert_eq!(
            key.parse::<ClaimKey>().unwrap_err().kind(),
            BodyErrorKind::Malformed,
            "{key:?}"
        );
    }
}

#[tokio::test]
async fn the_limit_holds_for_a_store_that_ignores_it() {
    let store = TestStore::default();
    let sent = encoded(&only(storing_all(&store)), "123456").await;
    assert_eq!(read(&only(storing_all(&store).max_size(6)), &sent).await.body(), "123456");
    let error = refusal(&only(storing_all(&store).max_size(5)), &sent).await;
    assert_eq!(error.kind(), BodyErrorKind::TooLarge);
}

async fn a_handler_of_bytes_never_takes_a_frame_for_the_body(world: &World) {
    let folder = tempfile::tempdir().unwrap();
    let stored = only(ClaimCheckLayer::new(FileStore::open(folder.path()).unwrap()));
    let keyring = Keyring::new(Key::from_bytes("one", [7; 32]).unwrap());
    let encrypted = BodyLayer::new().encryption(EncryptionLayer::new(keyring));
    let broker = world.with_queue(&once()).await;
    let (ran, mut runs) = tokio::sync::mpsc::unbounded_channel();
    let keep = handler(move |body: Bytes| async move { ran.send(body).map_err(|_| "gone") });

    let consumer = consume(&broker, keep.clone());
    for (bodies, size, layer) in [
        (&stored, 100_000, "ClaimCheckLayer"),
        (&stored, 10, "ClaimCheckLayer"),
        (&encrypted, 10, "EncryptionLayer"),
    ] {
        world.send([bodies.encode(Outgoing::to_queue("q", noise(size))).await.unwrap()]).await;
        tokio::select! {
            body = runs.recv() => panic!("it ran on {body:?}"),
            () = world.wait_for_depth("q.parked", 1) => {}
        }
        assert!(world.take_one("q.parked").await.envelope().error().unwrap().contains(layer));
    }
    // Other bytes may well begin as ciphertext does.
    world.send([Outgoing::to_queue("q", b"\xAE\x01 by chance".to_vec())]).await;
    runs.recv().await.unwrap();
    consumer.stop().await;

    let frame_like = Bytes::from_static(b"\xAC\x01\x00 by chance");
    for bodies in [stored, encrypted] {
        let consumer = consume(&world.connect(Shutdown::new()).await, bodies.layer(keep.clone()));
        world
            .send([bodies.encode(Outgoing::to_queue("q", frame_like.clone())).await.unwrap()])
            .await;
        assert_eq!(runs.recv().await, Some(frame_like.clone()));
        consumer.stop().await;
    }
}
