use futures_util::FutureExt;
use tower::{Layer, ServiceExt};
use tower_rabbitmq::{body::*, *};

use crate::{fixtures::*, support::*};

on_both!(each_algorithm_goes_through_the_broker, what_cannot_be_unpacked_is_parked_with_its_cause);

const ORDER: &str = r#"{"id":7}"#;
/// [`ORDER`] through `gzip -9n`, and through `gzip` from a named file.
const GZIP: &str = "1f8b0800000000000203ab56ca4c51b232af0500435f071208000000";
const NAMED_GZIP: &str =
    "1f8b080860702f6b0003626f646965732d6f726465722e6a736f6e00ab56ca4c51b232af0500435f071208000000";
/// Through `zstd -19`, which asks for a window of 8 MiB, and `zstd --long=27`, which asks for 128 MiB.
const ZSTD: &str = "28b52ffd04684100007b226964223a377d93ecb957";
const WIDE_ZSTD: &str = "28b52ffd04884100007b226964223a377d93ecb957";
/// Through `gzip -n | zstd`.
const GZIP_THEN_ZSTD: &str =
    "28b52ffd0458e100001f8b0800000000000003ab56ca4c51b232af0500435f07120800000015fddcbc";

fn only(compression: CompressionLayer) -> BodyLayer {
    BodyLayer::new().compression(compression)
}

fn reader() -> BodyLayer {
    only(CompressionLayer::gzip())
}

fn both() -> [(&'static str, CompressionLayer); 2] {
    [("gzip", CompressionLayer::gzip()), ("zstd", CompressionLayer::zstd())]
}

/// A zstd frame of `blocks` times 128 KiB of zeros, which does not say its size, and never ends.
fn endless_zstd(blocks: usize) -> Vec<u8> {
    [unhex("28b52ffd0058"), unhex("02001000").repeat(blocks)].concat()
}

async fn each_algorithm_goes_through_the_broker(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, CompressionLayer::gzip().layer(service));
    let body = "a long order ".repeat(20_000);
    for (name, layer) in both() {
        let publisher = layer.layer(broker.publisher());
        publisher.oneshot(Outgoing::to_queue("q", body.as_str())).await.unwrap();
        let call = calls.next().await;
        assert!(text(&call) == body);
        assert_eq!(call.properties().content_encoding, None);
        call.answer(Outcome::reject("no"));

        let dead = world.take_one("q.dlq").await;
        assert_eq!(dead.properties().content_encoding.as_deref(), Some(name));
        assert!(dead.body().len() < body.len() / 50);
    }
    consumer.stop().await;
}

async fn what_cannot_be_unpacked_is_parked_with_its_cause(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, stack_with(&reader(), once(), service));
    for (encoding, body, cause) in [
        ("gzip", unhex(&GZIP[..30]), "the gzip is cut short"),
        ("zstd", unhex(&ZSTD[..30]), "the zstd is cut short"),
        ("gzip", unhex(&GZIP.replace("435f", "435e")), "checksum"),
        ("zstd", unhex(&ZSTD.replace("3a37", "3a38")), "checksum"),
        ("gzip", [unhex(GZIP), b"\r\n".into()].concat(), "2 stray bytes follow the gzip"),
        ("zstd", [unhex(ZSTD), b"!".into()].concat(), "stray bytes follow the zstd"),
        ("gzip", ORDER.into(), "says gzip, but the body is not gzip"),
        ("zstd", unhex(WIDE_ZSTD), "too much memory"),
        ("zstd", endless_zstd(100_000), "over the limit of 67108864 bytes"),
        ("gzip", unhex(GZIP).repeat(10_001), "more than 10000 parts"),
        ("gzip,gzip,gzip", unhex(GZIP), "more than 2 times"),
    ] {
        let reason = parked_reason(world, foreign("", encoding, body)).await;
        assert!(reason.starts_with("could not be decoded: "), "{reason}");
        assert_says(&reason, cause);
    }
    calls.assert_none();
    consumer.stop().await;
}

#[tokio::test]
async fn an_encoding_is_read_as_producers_write_it() {
    for (encoding, body, left) in [
        ("gzip", GZIP, None),
        ("gzip", NAMED_GZIP, None),
        (" GZip\n", GZIP, None),
        ("x-gzip", GZIP, None),
        ("identity, gzip,", GZIP, None),
        ("gzip:UTF-8", GZIP, Some("UTF-8")),
        ("gzip, UTF-8", GZIP, Some("UTF-8")),
        ("utf-8,gzip", GZIP, Some("utf-8")),
        ("ZSTD", ZSTD, None),
        ("gzip, zstd", GZIP_THEN_ZSTD, None),
        ("zstd:gzip:UTF-8", GZIP_THEN_ZSTD, Some("UTF-8")),
    ] {
        let message = read(&reader(), &foreign("", encoding, unhex(body))).await;
        assert_eq!(text(&message), ORDER, "{encoding:?}");
        assert_eq!(message.properties().content_encoding.as_deref(), left, "{encoding:?}");
    }
}

#[tokio::test]
async fn a_body_with_no_compression_of_ours_passes_as_it_is() {
    for encoding in ["", "identity", "utf-8", "binary", "ISO-8859-1", "br"] {
        let sent = foreign("application/gzip", encoding, unhex(GZIP));
        let message = read(&reader(), &sent).await;
        assert_eq!((message.body(), message.properties()), (sent.body(), sent.properties()));
    }
}

#[tokio::test]
async fn every_part_is_read_and_padding_is_skipped() {
    let skippable = "502a4d1802000000abcd";
    for (encoding, body) in [
        ("gzip", [GZIP, NAMED_GZIP].concat()),
        ("gzip", [GZIP, GZIP, "000000"].concat()),
        ("zstd", [skippable, ZSTD, skippable, ZSTD].concat()),
    ] {
        let message = read(&reader(), &foreign("", encoding, unhex(&body))).await;
        assert_eq!(text(&message), ORDER.repeat(2));
    }
}

#[tokio::test]
async fn no_shortened_body_is_taken_for_whole() {
    for (encoding, whole) in [("gzip", unhex(GZIP)), ("zstd", unhex(ZSTD))] {
        for length in 0..whole.len() {
            let error = refusal(&reader(), &foreign("", encoding, whole[..length].to_vec())).await;
            assert_eq!(error.kind(), BodyErrorKind::Malformed, "{encoding} {length}");
        }
    }
}

#[tokio::test]
async fn the_limit_is_exact_and_counts_all_parts() {
    for (name, layer) in both() {
        for size in [5000, 65_536, 65_537, 200_000] {
            let sent = encoded(&only(layer.clone()), vec![1; size]).await;
            let limited = |limit| only(layer.clone().max_size(limit));
            assert_eq!(read(&limited(size), &sent).await.body().len(), size);
            assert_eq!(read(&limited(usize::MAX), &sent).await.body().len(), size);
            let error = refusal(&limited(size - 1), &sent).await;
            assert_eq!(error.kind(), BodyErrorKind::TooLarge);
            assert_says(&error.to_string(), &(size - 1).to_string());

            let twice = foreign("", name, sent.body().repeat(2));
            assert_eq!(
                refusal(&limited(2 * size - 1), &twice).await.kind(),
                BodyErrorKind::TooLarge
            );

            let unsent = limited(size - 1).encode(Outgoing::to_queue("q", vec![1; size])).await;
            assert_eq!(unsent.unwrap_err().kind(), BodyErrorKind::TooLarge);
        }
    }
}

/// Each body is damaged at its end, which a reader that went on would report instead.
#[tokio::test]
async fn reading_stops_at_the_limit() {
    let gzip = encoded(&reader(), vec![0; 2 << 20]).await.body().clone();
    let cut_gzip = foreign("", "gzip", gzip.slice(..gzip.len() - 4));
    for damaged in [cut_gzip, foreign("", "zstd", endless_zstd(16))] {
        assert_eq!(refusal(&reader(), &damaged).await.kind(), BodyErrorKind::Malformed);
        let limited = only(CompressionLayer::gzip().max_size(1 << 20));
        assert_eq!(refusal(&limited, &damaged).await.kind(), BodyErrorKind::TooLarge);
    }
}

#[tokio::test]
async fn a_higher_limit_admits_a_wider_window() {
    let generous = only(CompressionLayer::gzip().max_size(128 << 20));
    assert_eq!(text(&read(&generous, &foreign("", "zstd", unhex(WIDE_ZSTD))).await), ORDER);
    let strict = only(CompressionLayer::gzip().max_size(100));
    assert_eq!(text(&read(&strict, &foreign("", "zstd", unhex(ZSTD))).await), ORDER);
}

#[tokio::test]
async fn only_a_body_that_gains_by_it_is_compressed() {
    for (name, layer) in both() {
        let bodies = only(layer);
        for body in [vec![0; 1023], noise(5000)] {
            let sent = encoded(&bodies, body.clone()).await;
            assert_eq!((&sent.body()[..], &sent.properties().content_encoding), (&body[..], &None));
        }
        let sent = bodies.encode(foreign("text/plain", "UTF-8", vec![b'a'; 1024])).await.unwrap();
        assert_eq!(sent.properties().content_encoding, Some(format!("{name}:UTF-8")));
        assert_eq!(sent.properties().content_type.as_deref(), Some("text/plain"));
    }
}

/// The runtime's one blocking thread is kept busy, so work that is sent there cannot end.
#[test]
fn only_large_bodies_leave_the_runtimes_thread() {
    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        for bodies in [reader(), only(CompressionLayer::zstd()), encrypting()] {
            let small = Outgoing::to_queue("q", vec![0; 60_000]);
            let large = Outgoing::to_queue("q", vec![0; 70_000]);
            let encoded_large = bodies.encode(large.clone()).await.unwrap();

            let (release, released) = std::sync::mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || released.recv());
            let encoded_small = bodies.encode(small).now_or_never().unwrap().unwrap();
            assert!(bodies.decode(delivered(&encoded_small)).now_or_never().unwrap().is_ok());
            assert!(bodies.encode(large).now_or_never().is_none());
            assert!(bodies.decode(delivered(&encoded_large)).now_or_never().is_none());
            drop(release);
        }
    });
}
