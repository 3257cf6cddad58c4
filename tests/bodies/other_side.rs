//! Readers and writers that share no code with ours.

use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use tower::Layer;
use tower_rabbitmq::{body::*, *};

use crate::{fixtures::*, support::*};

on_both!(another_library_decrypts_what_we_publish);
on_rabbitmq!(@with_python a_python_service_shares_the_folder_and_the_gzip);

fn counting_key(id: &str, size: u8) -> EncryptionLayer {
    EncryptionLayer::new(Keyring::new(Key::from_bytes(id, Vec::from_iter(0..size)).unwrap()))
}

async fn another_library_decrypts_what_we_publish(world: &World) {
    world.with_queue(&once()).await;
    for (size, algorithm) in [(16, &AES_128_GCM), (32, &AES_256_GCM)] {
        let bodies = BodyLayer::new().encryption(counting_key("clé", size));
        world.send([encoded(&bodies, Json(SECRET)).await]).await;
        let message = world.take_one("q").await;
        assert_eq!(message.properties().content_type.as_deref(), Some(ENCRYPTED_TYPE));

        let (header, rest) = message.body().split_at(7);
        assert_eq!(header, b"\xAE\x01\x04cl\xC3\xA9");
        let (nonce, sealed) = rest.split_at(12);
        let key = LessSafeKey::new(UnboundKey::new(algorithm, &Vec::from_iter(0..size)).unwrap());
        let nonce = Nonce::try_assume_unique_for_key(nonce).unwrap();
        let mut sealed = sealed.to_vec();
        let plaintext = key.open_in_place(nonce, Aad::from(header), &mut sealed).unwrap();
        assert_eq!(plaintext, br#""card-4242""#);
    }
}

/// These were written with `AESGCM` of Python's `cryptography`.
#[tokio::test]
async fn the_shorter_keys_read_what_another_library_wrote() {
    for (size, body) in [
        (
            16,
            "ae0107636cc3a92d31366465666768696a6b6c6d6e6f720722c9b474e1f3699a7f885614cc61c72637f984",
        ),
        (
            24,
            "ae0107636cc3a92d32346465666768696a6b6c6d6e6f810dd7103dcdec304ceb189b259015bdf433f01e61",
        ),
    ] {
        let bodies = BodyLayer::new().encryption(counting_key(&format!("clé-{size}"), size));
        assert_eq!(read(&bodies, &foreign(ENCRYPTED_TYPE, "", unhex(body))).await.body(), "hello");
    }
}

async fn a_python_service_shares_the_folder_and_the_gzip(world: &World) {
    let folder = tempfile::tempdir().unwrap();
    let claim_check = ClaimCheckLayer::new(FileStore::open(folder.path()).unwrap()).threshold(0);
    let bodies = BodyLayer::new().compression(CompressionLayer::gzip()).claim_check(claim_check);
    let shout =
        handler(|body: String| async move { Outgoing::to_queue("out", body.to_uppercase()) });
    let consumer = consume(&with_queue_and_out(world, &once()).await, bodies.layer(shout));

    let peer = tokio::process::Command::new(server("TEST_CELERY_PYTHON"))
        .args(["-I", "-c", include_str!("peer.py"), world.address(), &world.name, PASSWORD])
        .arg(folder.path())
        .output();
    let peer = peer.await.unwrap();
    assert!(peer.status.success(), "{}", String::from_utf8_lossy(&peer.stderr));
    assert!(peer.stdout == b"FROM PYTHON ".repeat(1000));
    consumer.stop().await;
}
