//! Messages written and read byte by byte, with no part of the library in between.

use tower_rabbitmq::*;

use crate::support::{raw::*, *};

on_rabbitmq!(
    headers_of_every_type_come_out_of_a_retry_as_they_went_in,
    a_message_that_lapin_cannot_parse_is_parked_among_good_ones
);

fn nested(depth: usize) -> Vec<u8> {
    (0..depth).fold(entry("leaf", b'V', []), |inner, _| entry("deep", b'F', long(inner)))
}

async fn headers_of_every_type_come_out_of_a_retry_as_they_went_in(world: &World) {
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let broker = world.with_queue(&policy).await;
    let entries = [
        entry("", b't', [1]),
        entry("b", b'b', i8::MIN.to_be_bytes()),
        entry("B", b'B', [u8::MAX]),
        entry("s", b's', i16::MIN.to_be_bytes()),
        entry("u", b'u', u16::MAX.to_be_bytes()),
        entry("I", b'I', i32::MIN.to_be_bytes()),
        entry("i", b'i', u32::MAX.to_be_bytes()),
        entry("l", b'l', i64::MIN.to_be_bytes()),
        entry("f", b'f', f32::MIN_POSITIVE.to_be_bytes()),
        entry("d", b'd', (-0.0_f64).to_be_bytes()),
        entry("D", b'D', [&[2][..], &(-12_345_i32).to_be_bytes()].concat()),
        entry("T", b'T', u64::MAX.to_be_bytes()),
        entry("V", b'V', []),
        entry("x", b'x', long(b"\0\xff")),
        entry("S", b'S', long(b"not \xff UTF-8")),
        entry("A", b'A', long([&b"S"[..], &long("one"), b"t\0"].concat())),
        nested(60),
    ];
    let mut client = RawClient::connect(world).await;
    client.publish("", b"q", HEADERS, &long(entries.concat()), b"body").await;

    let consumer =
        consume(&broker, full_stack(policy, 1, handler(|| async { Err::<(), _>("no") })));
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;

    let (properties, body) = client.get("q.dlq").await;
    assert_eq!(body, b"body");
    for entry in entries.into_iter().chain([entry("x-acemq-attempt", b'I', 3_i32.to_be_bytes())]) {
        assert!(contains(&properties, &entry), "{} is gone", entry.escape_ascii());
    }
}

async fn a_message_that_lapin_cannot_parse_is_parked_among_good_ones(world: &World) {
    let topology = Topology::new().queue("q").queue("other").bind("q", "amq.fanout", "");
    let (broker, (service, mut calls)) = (world.with(topology).await, scripted());
    let kept = entry("kept", b'S', long("yes"));
    let cases: [(&[u8], _, _, Vec<u8>, _); 5] = [
        (
            b"",
            CORRELATION_ID,
            short(b"\xde\xad\xbe\xef"),
            b"\xde\xad\xbe\xef".into(),
            "correlation_id",
        ),
        (b"", MESSAGE_ID, short(b"nul\0id"), b"nul\0id".into(), "message_id"),
        (b"key\xff", 0, vec![], b"key\xff".into(), "routing_key"),
        (
            b"",
            HEADERS,
            long([entry(b"\xff", b't', [1]), kept.clone()].concat()),
            entry(b"\xff", b't', [1]),
            "headers",
        ),
        (b"", HEADERS, long([nested(70), kept.clone()].concat()), nested(70), "headers"),
    ];
    let mut client = RawClient::connect(world).await;
    for (key, flags, properties, ..) in &cases {
        world.send_numbers("q", 2).await;
        client.publish("amq.fanout", key, *flags, properties, b"unreadable").await;
    }

    let mut events = broker.events();
    let (consumer, other) = (
        consume(&broker, service.clone()),
        start(&broker, Consumer::new(&broker, "other"), service),
    );
    world.wait_for_depth("q.parked", cases.len()).await;
    world.send_numbers("other", 1).await;
    assert!(calls.take(11).await.into_iter().all(|call| !call.ack().redelivered()));
    let health = Health::new(&broker).report().await;
    assert!(
        health.detail().contains("parked a message with unreadable headers: nested too deep"),
        "{health:?}"
    );
    assert!(
        futures_util::FutureExt::now_or_never(events.recv()).is_none(),
        "no connection was lost"
    );
    tokio::join!(consumer.stop(), other.stop());

    let mut parked = Vec::new();
    for _ in &cases {
        parked.push(client.get("q.parked").await);
    }
    for (_, flags, _, raw, part) in cases {
        let (properties, body) = parked
            .iter()
            .find(|(properties, _)| contains(properties, &entry(part, b'x', long(&raw))))
            .unwrap();
        assert!(
            body == b"unreadable"
                && contains(
                    properties,
                    format!("could not be decoded: unreadable {part}").as_bytes()
                )
        );
        assert_eq!(contains(properties, &kept), flags == HEADERS);
    }
}
