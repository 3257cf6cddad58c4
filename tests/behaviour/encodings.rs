//! Bodies with a `content_encoding`.

use tower_rabbitmq::*;

use crate::support::*;

on_both!(a_body_that_is_still_compressed_is_parked_with_its_encoding);

/// `{}`, through gzip.
const GZIP: &[u8] = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xab\xae\x05\0\x43\xbf\xa6\xa3\x02\0\0\0";

fn properties(encoding: &str) -> Properties {
    let mut properties = Properties::default();
    properties.content_encoding = Some(encoding.to_owned());
    properties
}

fn failure<T: FromMessage>(encoding: &str, body: &'static [u8]) -> Option<String> {
    let message = Message::builder().properties(properties(encoding)).body(body).build();
    T::from_message(&message, &())
        .err()
        .map(|error| Outcome::from_result(Err::<(), _>(error), &message).reason())
}

async fn a_body_that_is_still_compressed_is_parked_with_its_encoding(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send([Outgoing::raw("", "q", properties("gzip"), GZIP)]).await;
    let decode = handler(|Json(_): Json<serde_json::Value>| async {});
    let consumer = consume(&broker, full_stack(once(), 1, decode));

    let parked = world.take_one("q.parked").await;
    let reason = parked.envelope().error().unwrap();
    assert!(
        reason.starts_with("could not be decoded: its content_encoding is \"gzip\""),
        "{reason}"
    );
    assert_eq!(parked.body(), GZIP);
    assert_eq!(parked.properties().content_encoding.as_deref(), Some("gzip"));
    consumer.stop().await;
}

#[test]
fn every_codec_names_the_encoding() {
    assert!(failure::<String>("gzip", GZIP).unwrap().contains("\"gzip\""));
    assert!(failure::<Protobuf<u32>>("gzip", GZIP).unwrap().contains("\"gzip\""));
    assert!(failure::<Json<u32>>("zstd\n", GZIP).unwrap().contains("\"zstd\""));
}

#[test]
fn an_encoding_is_not_blamed_for_what_it_did_not_cause() {
    for encoding in ["", "identity", "UTF-8", "utf8", "binary"] {
        assert!(!failure::<Json<u32>>(encoding, b"{").unwrap().contains("content_encoding"));
    }
    assert_eq!(failure::<Json<u32>>("gzip", b"7"), None);
    let mismatch = failure::<Json<u32>>("gzip", b"\"card-4242\"").unwrap();
    assert!(!mismatch.contains("gzip") && !mismatch.contains("4242"), "{mismatch}");
}
