//! Streams that another client declares, writes and reads, byte by byte.

use tower_rabbitmq::{stream::*, *};

use crate::{
    support::raw::{HEADERS, RawClient, contains, entry, long},
    *,
};

on_rabbitmq!(
    a_stream_is_declared_as_acemq_declares_it,
    another_clients_messages_are_read,
    another_client_reads_ours_and_finds_no_retry,
);

const AGES: [(u64, &str); 5] =
    [(48 * 3600, "2D"), (36 * 3600, "36h"), (3600, "1h"), (90 * 60, "90m"), (90, "90s")];

#[test]
fn an_age_is_written_in_its_largest_exact_unit() {
    let plan = |age| Topology::new().queue(Queue::stream("s").max_age(age)).to_string();
    let exact = AGES.map(|(seconds, text)| (secs(seconds), text));
    for (age, text) in exact.into_iter().chain([(ms(59_001), "1m"), (ms(0), "1s")]) {
        assert_eq!(plan(age), format!("stream \"s\" x-max-age={text:?}\n"));
    }
}

async fn a_stream_is_declared_as_acemq_declares_it(world: &World) {
    let broker = world.observer().await;
    let kind = entry("x-queue-type", b'S', long("stream"));
    let theirs = |age: &str| {
        let age = entry("x-max-age", b'S', long(age));
        let size = entry("x-max-length-bytes", b'l', 5_000_000_000_i64.to_be_bytes());
        let segment = entry("x-stream-max-segment-size-bytes", b'I', 1_000_000_i32.to_be_bytes());
        [kind.clone(), age, size, segment].concat()
    };
    let mut client = RawClient::connect(world).await;
    for (seconds, age) in AGES {
        assert!(client.declare(age, &theirs(age)).await);
        let ours = Queue::stream(age).max_age(secs(seconds)).max_bytes(5_000_000_000);
        broker.declare(Topology::new().queue(ours.segment_bytes(1_000_000))).await.unwrap();
    }
    broker.declare(Topology::new().queue(Queue::stream("bare"))).await.unwrap();
    assert!(client.declare("bare", &kind).await);
    assert!(!client.declare("1h", &theirs("3600s")).await, "the broker compares the text");
}

async fn another_clients_messages_are_read(world: &World) {
    let broker = with_stream(world).await;
    let mut client = RawClient::connect(world).await;
    let with_headers = [
        entry("x-acemq-id", b'S', long("order-7")),
        // As on a message that was moved here from another stream.
        entry("x-stream-offset", b'l', 999_i64.to_be_bytes()),
        entry("x-stream-offset", b'S', long("nonsense")),
    ];
    client.publish("", b"s", 0, &[], b"bare").await;
    for header in with_headers {
        client.publish("", b"s", HEADERS, &long(header), b"body").await;
    }

    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker), service);
    assert_eq!(text(&expect(&mut calls, 0).await.ack()), "bare");
    assert_eq!(expect(&mut calls, 1).await.ack().envelope().id(), "order-7");
    ack_all(&mut calls, 2..4).await;
    running.stop().await;
}

async fn another_client_reads_ours_and_finds_no_retry(world: &World) {
    let broker = with_stream(world).await;
    world.send([Outgoing::to_queue("s", "first").id("order-7")]).await;
    let (service, mut calls) = scripted();
    let reader = from_first(&broker).on_failure(OnFailure::SetAside);
    let running = read(&broker, reader, full_stack(RetryPolicy::fixed(2, ms(10)), 1, service));
    calls.next().await.fail("no");
    calls.next().await.fail("no");
    world.wait_for_depth("s.dlq", 1).await;
    running.stop().await;
    append(world, "second").await;

    let from_zero = entry("x-stream-offset", b'l', 0_i64.to_be_bytes());
    let read = RawClient::connect(world).await.consume("s", &from_zero, 2).await;
    assert_eq!([&read[0].1[..], &read[1].1[..]], [&b"first"[..], b"second"]);
    assert!(contains(&read[0].0, &entry("x-acemq-id", b'S', long("order-7"))));
    assert!(contains(&read[1].0, &entry("x-stream-offset", b'l', 1_i64.to_be_bytes())));

    let (properties, _) = RawClient::connect(world).await.get("s.dlq").await;
    assert!(contains(&properties, &entry("x-acemq-error", b'S', long("exhausted 2 attempts: no"))));
}
