//! Tokens that expire, against RabbitMQ's OAuth 2 plugin.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use futures_util::FutureExt;
use ring::hmac;
use serde_json::json;
use tokio::sync::watch;
use tower_rabbitmq::{credentials::Credentials, *};

use crate::{
    support::{node::Node, *},
    turn,
};

const KEY: &[u8] = b"a key that only this test and its node know";
const LIFETIME: Duration = secs(6);

/// A token that is good for at least [`LIFETIME`], and for less than a second more.
fn token() -> String {
    let expiry = (SystemTime::now() + LIFETIME).duration_since(UNIX_EPOCH).unwrap().as_secs() + 1;
    let header = json!({"alg": "HS256", "typ": "JWT", "kid": "test"});
    let scope = ["rabbitmq.configure:*/*", "rabbitmq.write:*/*", "rabbitmq.read:*/*"];
    let claims = json!({"sub": "worker", "aud": ["rabbitmq"], "exp": expiry, "scope": scope});
    let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY), signed.as_bytes());
    format!("{signed}.{}", BASE64.encode(signature))
}

async fn connect(
    world: &World,
    provide: impl Fn() -> Result<Credentials, &'static str> + Send + Sync + 'static,
) -> Broker {
    let url = format!("amqp://{}/{}", world.address(), world.name);
    let builder = Broker::builder(&url).credentials(move || std::future::ready(provide()));
    builder.connect(&Shutdown::new()).await.unwrap()
}

fn expiring() -> Result<Credentials, &'static str> {
    Ok(Credentials::new(token()).expires_in(LIFETIME))
}

/// The broker checks the token of the consuming connection at a declaration.
async fn declare(broker: &Broker) -> Result<(), Error> {
    broker.declare(Topology::new().queue(Queue::classic("q"))).await
}

async fn publish(broker: &Broker) -> Result<(), PublishError> {
    broker.publisher().send(Outgoing::to_queue("q", "body")).await
}

/// Waits until the broker refuses a client that does not renew, and returns that client. By then
/// every token that was signed before this call has expired.
async fn outlive_a_token(world: &World) -> Broker {
    let token = token();
    let unrenewed = connect(world, move || Ok(Credentials::new(&token))).await;
    declare(&unrenewed).await.unwrap();
    eventually("a declaration is refused", async || {
        declare(&unrenewed).await.is_err_and(|error| error.kind() == ErrorKind::AccessRefused)
    })
    .await;
    unrenewed
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn tokens_are_renewed_on_the_open_connections() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "").with_oauth2(&BASE64.encode(KEY));
    node.start().await;
    let world = node.world().await;

    both_connections_outlive_their_first_token(&world).await;
    a_consumer_outlasts_a_provider_that_is_away_past_the_expiry(&world).await;
    a_blocked_connection_is_renewed_after_an_alarm_that_outlasts_its_token(&node, &world).await;
}

async fn both_connections_outlive_their_first_token(world: &World) {
    let broker = connect(world, expiring).await;
    let mut events = broker.events();
    for _ in 0..2 {
        let unrenewed = outlive_a_token(world).await;
        let refusal = publish(&unrenewed).await.unwrap_err();
        assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");
        declare(&broker).await.unwrap();
        publish(&broker).await.unwrap();
    }
    let event = events.recv().now_or_never();
    assert!(event.is_none(), "{event:?}");
    broker.close().await.unwrap();
}

async fn a_consumer_outlasts_a_provider_that_is_away_past_the_expiry(world: &World) {
    let (set_away, is_away) = watch::channel(false);
    let broker =
        connect(world, move || if *is_away.borrow() { Err("away") } else { expiring() }).await;
    let mut events = broker.events();
    broker.declare(Topology::new().queue("work")).await.unwrap();
    let (service, mut calls) = scripted();
    let consumer = start(&broker, Consumer::new(&broker, "work"), service);
    broker.subscribed().await.unwrap();

    set_away.send_replace(true);
    let is_expiry = |event: &Event| matches!(event, Event::Disconnected { cause, .. } if cause.kind() == ErrorKind::Credentials);
    for _ in 0..2 {
        next_event(&mut events, is_expiry).await;
    }
    set_away.send_replace(false);
    broker.publisher().send(Outgoing::to_queue("work", "body")).await.unwrap();
    calls.next().await.ack();
    consumer.stop().await;
}

async fn a_blocked_connection_is_renewed_after_an_alarm_that_outlasts_its_token(
    node: &Node,
    world: &World,
) {
    let broker = connect(world, expiring).await;
    let mut events = broker.events();
    node.set_memory_alarm(true).await;
    eventually("the connection is blocked", async || {
        let _ = tokio::time::timeout(ms(100), publish(&broker)).await;
        matches!(broker.blocked(), Blocked::Yes(_))
    })
    .await;
    for _ in 0..2 {
        outlive_a_token(world).await;
    }
    declare(&broker).await.unwrap();

    node.set_memory_alarm(false).await;
    eventually("publishing works again", async || publish(&broker).await.is_ok()).await;
    while let Some(event) = events.recv().now_or_never().flatten() {
        assert!(matches!(event, Event::Blocked { .. } | Event::Unblocked), "{event:?}");
    }
    broker.close().await.unwrap();
}
