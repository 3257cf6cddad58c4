//! The steps before and after ours are a client that knows only the format.

use reqwest::Method;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_rabbitmq::{slip::SlipLayer, *};

use crate::{
    support::{raw::*, *},
    *,
};

on_rabbitmq!(a_route_goes_on_as_it_came, an_itinerary_goes_on_as_it_came);

fn string(name: &str, text: &str) -> Vec<u8> {
    entry(name, b'S', long(text))
}

async fn a_route_goes_on_as_it_came(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let declared = world.manage(Method::GET, "queues/$/p.b", json!({})).await;
    assert_eq!(declared["arguments"], json!({"x-queue-type": "quorum"}));
    assert_eq!(world.manage(Method::GET, "exchanges/$/p", json!({})).await["type"], "direct");
    let running = serve(&broker, "p.b", step(once(), handler(|| async { Json("out") })));

    let kept = [
        string("x-acemq-route-id", "run-1"),
        string("x-acemq-correlation", "talk"),
        entry("x-acemq-first-seen", b'l', 1_700_000_000_000_i64.to_be_bytes()),
        string("tenant", "north"),
    ];
    let own = [
        string("x-acemq-id", "hop-1"),
        string("x-acemq-type", "copied by Java"),
        entry("x-acemq-attempt", b'l', 3_i64.to_be_bytes()),
        string("x-acemq-route", "a, b,,c "),
        entry("x-acemq-route-position", b'b', [1]),
    ];
    let mut client = RawClient::connect(world).await;
    client.publish("p", b"b", HEADERS, &long([kept.concat(), own.concat()].concat()), b"in").await;

    world.wait_for_depth("p.c", 1).await;
    let (properties, body) = client.get("p.c").await;
    let new = [
        string("x-acemq-causation", "hop-1"),
        string("x-acemq-type", "c"),
        entry("x-acemq-attempt", b'I', 1_i32.to_be_bytes()),
        string("x-acemq-route", "a,b,c"),
        entry("x-acemq-route-position", b'I', 2_i32.to_be_bytes()),
    ];
    for wanted in kept.iter().chain(&new) {
        assert!(contains(&properties, wanted), "no {}", wanted.escape_ascii());
    }
    assert!(!contains(&properties, &own[0]));
    assert_eq!(body, br#""out""#);
    running.stop().await;
}

async fn an_itinerary_goes_on_as_it_came(world: &World) {
    let broker = world.with(Topology::new().work_queue("q", &once()).queue("mail")).await;
    let running = consume(&broker, SlipLayer::new().layer(handler(|| async { Json("out") })));
    let earlier = r#"{"exchange":"shop","routingKey":"pay","name":"pay","completedAt":"2026-05-04T10:20:30.123456+00:00"}"#;
    let slip = format!(
        r#"{{"steps": [{{"exchange": "", "routingKey": "q"}}, {{"exchange": "", "routingKey": "mail"}}], "done": [{earlier}]}}"#
    );
    let mut client = RawClient::connect(world).await;
    client.publish("", b"q", HEADERS, &long(string("acemq-routing-slip", &slip)), b"in").await;

    world.wait_for_depth("mail", 1).await;
    let (properties, _) = client.get("mail").await;
    let wanted = format!(
        r#"{{"steps":[{{"exchange":"","routingKey":"mail"}}],"done":[{earlier},{{"exchange":"","routingKey":"q","completedAt":"2"#
    );
    assert!(contains(&properties, wanted.as_bytes()), "{}", properties.escape_ascii());
    assert!(!contains(&properties, b"x-acemq-route"));
    running.stop().await;
}

/// The routing keys of what a step at `p.a` publishes for a message with these headers.
async fn hops_for(headers: &[(&str, HeaderValue)]) -> Vec<String> {
    let message = Message::builder().source(Source::new("p.a", 1, &Shutdown::new()));
    let message = headers.iter().fold(message, |it, (name, value)| it.header(name, value.clone()));
    let stack = SlipLayer::for_pipeline(&abc())
        .allow_itineraries(true)
        .layer(handler(|| async { Json(1) }));
    let outcome = stack.oneshot(message.build()).await.unwrap();
    assert_eq!(outcome.verdict(), Verdict::Ack, "{}", outcome.reason());
    outcome.publishes().iter().map(|hop| hop.routing_key().to_owned()).collect()
}

#[tokio::test]
async fn an_unreadable_position_is_the_first_and_one_past_the_end_is_finished() {
    let at = async |position: HeaderValue| {
        hops_for(&[("x-acemq-route", "a,b".into()), ("x-acemq-route-position", position)]).await
    };
    for unreadable in ["0".into(), "first".into(), (-1).into(), HeaderValue::Void] {
        assert_eq!(at(unreadable).await, ["b"]);
    }
    for past_the_end in [2.into(), i64::MAX.into()] {
        assert!(at(past_the_end).await.is_empty());
    }
}

#[tokio::test]
async fn an_empty_or_null_header_is_no_slip() {
    for nothing in ["".into(), HeaderValue::Void] {
        assert_eq!(hops_for(&[("acemq-routing-slip", nothing.clone())]).await, ["b"]);
        assert_eq!(hops_for(&[("x-acemq-route", nothing)]).await, ["b"]);
    }
}

#[tokio::test]
async fn an_itinerary_is_read_as_each_language_writes_it() {
    let hops = async |slip: Value| {
        hops_for(&[("acemq-routing-slip", Bytes::from(slip.to_string()).into())]).await
    };
    let steps =
        json!([{"routingKey": "a", "name": null, "new": 1}, {"exchange": null, "routingKey": "z"}]);
    assert_eq!(hops(json!({"steps": steps})).await, ["z"]);
    assert_eq!(hops(json!({"steps": steps, "done": []})).await, ["z"]);
    assert_eq!(hops(json!({"steps": steps, "done": null})).await, ["z"]);
    assert!(hops(json!({"steps": null})).await.is_empty());
}
