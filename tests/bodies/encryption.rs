use tower::{Layer, ServiceExt};
use tower_rabbitmq::{body::*, *};

use crate::{fixtures::*, support::*};

on_both!(
    the_test_vector_reaches_the_handler,
    what_cannot_be_decrypted_is_parked_with_its_cause,
    a_message_that_came_before_its_key_is_read_after_a_replay,
    a_migration_takes_both_kinds_and_still_refuses_a_forgery,
);

const VECTOR: &str =
    "ae0107323032362d3031000102030405060708090a0b2f67ba77aa632797b83b1f88ef1394bb9ff6e85641";

fn sealed(hex: &str) -> Outgoing {
    foreign(ENCRYPTED_TYPE, "", unhex(hex))
}

async fn the_test_vector_reaches_the_handler(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, encryption().content_type("text/plain").layer(service));
    // The last two are what a tool leaves that does not keep the properties.
    for content_type in [ENCRYPTED_TYPE, "Application/VND.AceMQ.Encrypted; v=1", "", "text/csv"] {
        world.send([foreign(content_type, "", unhex(VECTOR))]).await;
        let message = calls.next().await.ack();
        assert_eq!(text(&message), "hello");
        assert_eq!(message.properties().content_type.as_deref(), Some("text/plain"));
    }
    consumer.stop().await;
}

async fn what_cannot_be_decrypted_is_parked_with_its_cause(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, stack_with(&encrypting(), once(), service));
    for (outgoing, cause) in [
        (Outgoing::to_queue("q", Json(SECRET)), "is not encrypted"),
        (foreign(ENCRYPTED_TYPE, "", SECRET), "the body is not in that format"),
        (sealed(&VECTOR[..60]), "cut short"),
        (sealed(&VECTOR.replace("2f67", "2f68")), "was changed"),
        (sealed(&VECTOR.replace("2d3031", "2d0a32")), r#"no key "2026-\n2""#),
        (sealed(&VECTOR.replace("ae01", "ae02")), "version 2"),
    ] {
        let reason = parked_reason(world, outgoing).await;
        assert_says(&reason, cause);
        assert!(!reason.contains(SECRET), "{reason}");
    }
    calls.assert_none();
    consumer.stop().await;
}

async fn a_message_that_came_before_its_key_is_read_after_a_replay(world: &World) {
    let broker = world.with_queue(&once()).await;
    let next = Key::from_bytes("2026-07", [9; 32]).unwrap();
    let rotated = EncryptionLayer::new(Keyring::new(next.clone()).also_read(key()).unwrap());
    let (service, mut calls) = scripted();
    let behind = consume(&broker, encryption().layer(service.clone()));
    rotated.layer(broker.publisher()).oneshot(Outgoing::to_queue("q", "new")).await.unwrap();
    world.wait_for_depth("q.parked", 1).await;
    behind.stop().await;

    let broker = world.connect(Shutdown::new()).await;
    let informed = EncryptionLayer::new(Keyring::new(key()).also_read(next).unwrap());
    let consumer = consume(&broker, informed.layer(service));
    replay::Failures::of(&broker, "q").replay().await.unwrap();
    assert_eq!(text(&calls.next().await.ack()), "new");
    world.send([sealed(VECTOR)]).await;
    assert_eq!(text(&calls.next().await.ack()), "hello");
    consumer.stop().await;
}

async fn a_migration_takes_both_kinds_and_still_refuses_a_forgery(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let (service, mut calls) = scripted();
    let bodies = BodyLayer::new().encryption(encryption().allow_plaintext(true));
    let consumer = consume(&broker, bodies.encode_if(|_| false).layer(service));

    for sent in [Outgoing::to_queue("q", "hello"), sealed(VECTOR)] {
        world.send([sent]).await;
        let outcome = Outcome::ack().and_publish(Outgoing::to_queue("out", "for old readers"));
        assert_eq!(text(&calls.next().await.answer(outcome)), "hello");
        assert_eq!(text(&world.take_one("out").await), "for old readers");
    }
    let forgery = sealed(&VECTOR.replace("2f67", "2f68"));
    assert_says(&parked_reason(world, forgery).await, "was changed");
    consumer.stop().await;
}

#[tokio::test]
async fn no_changed_or_shortened_body_is_read() {
    let whole = unhex(VECTOR);
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for body in [changed, whole[..at].to_vec()] {
            refusal(&encrypting(), &foreign(ENCRYPTED_TYPE, "", body)).await;
        }
    }
}

#[tokio::test]
async fn the_keys_id_is_authenticated() {
    let twin = Key::from_bytes("2026-02", Vec::from_iter(0..32)).unwrap();
    let bodies = BodyLayer::new().encryption(EncryptionLayer::new(Keyring::new(twin)));
    let renamed = sealed(&VECTOR.replace("2d3031", "2d3032"));
    assert_eq!(refusal(&bodies, &renamed).await.kind(), BodyErrorKind::NotAuthentic);
}

#[tokio::test]
async fn a_wrong_key_and_tampering_give_one_error() {
    let wrong = Keyring::new(Key::from_bytes("2026-01", [1; 32]).unwrap());
    let wrong = BodyLayer::new().encryption(EncryptionLayer::new(wrong));
    let of_key = refusal(&wrong, &sealed(VECTOR)).await;
    let of_body = refusal(&encrypting(), &sealed(&VECTOR.replace("2f67", "2f68"))).await;
    assert_eq!((of_key.kind(), of_key.to_string()), (of_body.kind(), of_body.to_string()));
}

#[tokio::test]
async fn each_message_has_its_own_nonce_and_may_be_empty() {
    let first = encoded(&encrypting(), "").await;
    let second = encoded(&encrypting(), "").await;
    assert_ne!(first.body()[10..22], second.body()[10..22]);
    let message = read(&encrypting(), &first).await;
    assert_eq!((text(&message), &message.properties().content_type), ("", &None));
}

#[tokio::test]
async fn plaintext_that_only_looks_encrypted_is_encrypted() {
    for disguised in [foreign(ENCRYPTED_TYPE, "", SECRET), foreign("", "", unhex(VECTOR))] {
        let sent = encrypting().encode(disguised.clone()).await.unwrap();
        assert_ne!(sent.body(), disguised.body());
        assert_eq!(read(&encrypting(), &sent).await.body(), disguised.body());
    }
}

#[tokio::test]
async fn a_route_may_insist_on_what_its_consumer_does_not() {
    let strict = encryption().layer(handler(|| async {}));
    let stack = encryption().allow_plaintext(true).layer(strict);
    for (sent, verdict) in [(sealed(VECTOR), Verdict::Ack), (foreign("", "", "hi"), Verdict::Park)]
    {
        assert_eq!(stack.clone().oneshot(delivered(&sent)).await.unwrap().verdict(), verdict);
    }
}
