//! A reconnect that the broker refuses for a while.

use std::pin::pin;

use futures_util::FutureExt;
use reqwest::Method;
use serde_json::json;
use tower_rabbitmq::*;

use crate::support::{
    proxy::{Link, Proxy},
    *,
};

on_both!(
    a_publisher_comes_back_after_a_refused_login,
    a_declaration_that_is_refused_at_a_reconnect_stops_nothing_and_is_mended,
    a_refused_declaration_leaves_health_once_the_application_deletes_its_queue,
    a_consumer_that_rejects_waits_while_a_declaration_is_refused,
    only_the_consumer_of_an_exclusive_queue_waits_for_its_lock,
);
on_rabbitmq!(@real_only
    forwards_resume_after_a_login_refused_to_the_publishing_connection_alone,
    a_first_declare_that_is_cut_midway_waits_for_its_own_lock,
);

async fn refuse_logins(world: &World, refused: bool) {
    if let Some(memory) = &world.memory {
        return memory.refuse_logins(refused);
    }
    let password = if refused { "another" } else { PASSWORD };
    world.manage(Method::PUT, "users/$", json!({"password": password, "tags": ""})).await;
}

async fn wait_until_up(health: &Health) {
    eventually("health is up", async || health.report().await.status() == HealthStatus::Up).await;
}

async fn a_publisher_comes_back_after_a_refused_login(world: &World) {
    let broker = world.with_queue(&once()).await;
    let health = Health::new(&broker);
    let publish = async || broker.publisher().send(Outgoing::to_queue("q", "body")).await;
    let mut events = broker.events();

    refuse_logins(world, true).await;
    world.cut_connections().await;
    for _ in 0..2 {
        next_event(&mut events, |event| matches!(event, Event::Refused { .. })).await;
    }
    down_with(&health, "ACCESS_REFUSED").await;
    let refusal = publish().await.unwrap_err();
    assert_eq!(refusal.kind(), PublishErrorKind::NotSent);
    assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");

    refuse_logins(world, false).await;
    wait_until_up(&health).await;
    publish().await.unwrap();
    assert_eq!(broker.queue_status("q").await.unwrap().unwrap().messages, 1);
}

/// A broker that has declared `q` and `audit`, after an operator has made `audit` again as a classic queue.
async fn with_a_remade_queue(world: &World) -> Broker {
    let topology = Topology::new().queue("q").queue("audit").bind("audit", "amq.topic", "#");
    let broker = world.with(topology).await;
    world.delete_queue("audit").await;
    let operator = world.with(Topology::new().queue(Queue::classic("audit"))).await;
    operator.close().await.unwrap();
    broker
}

async fn a_declaration_that_is_refused_at_a_reconnect_stops_nothing_and_is_mended(world: &World) {
    let (broker, (service, mut calls)) = (with_a_remade_queue(world).await, scripted());
    let (health, mut events) = (Health::new(&broker), broker.events());
    let consumer = consume(&broker, service);
    broker.subscribed().await.unwrap();

    world.cut_connections().await;
    let is_back =
        |event: &Event| matches!(event, Event::Resubscribed { .. } | Event::Refused { .. });
    let event = next_event(&mut events, is_back).await;
    assert!(matches!(event, Event::Resubscribed { .. }), "{event:?}");
    degraded_with(&health, &["\"audit\"", "PRECONDITION_FAILED"]).await;
    broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap();
    calls.next().await.ack();

    // The binding goes with the operator's queue, and must come back with ours.
    world.delete_queue("audit").await;
    within(secs(20), "health is up", async || health.report().await.status() == HealthStatus::Up)
        .await;
    broker.publisher().send(Outgoing::to_exchange("amq.topic", "key", "body")).await.unwrap();
    world.wait_for_depth("audit", 1).await;
    consumer.stop().await;
}

async fn a_refused_declaration_leaves_health_once_the_application_deletes_its_queue(world: &World) {
    let broker = with_a_remade_queue(world).await;
    let health = Health::new(&broker);
    world.cut_connections().await;
    degraded_with(&health, &["PRECONDITION_FAILED"]).await;

    broker.delete_queue("audit").await.unwrap();
    assert_eq!(health.report().await.status(), HealthStatus::Up);
    if world.is_paused() {
        tokio::time::sleep(secs(60)).await;
    }
    assert_eq!(world.status("audit").await, None);
}

async fn a_consumer_that_rejects_waits_while_a_declaration_is_refused(world: &World) {
    let (broker, (service, mut calls)) = (with_a_remade_queue(world).await, scripted());
    let mut events = broker.events();
    let consumer = start(&broker, Consumer::new(&broker, "q").reject_failures(true), service);
    broker.subscribed().await.unwrap();

    world.cut_connections().await;
    degraded_with(&Health::new(&broker), &["its rejects may have no route"]).await;
    world.send_numbers("q", 1).await;
    assert_eq!(world.status("q").await.unwrap().consumers, 0);

    broker.delete_queue("audit").await.unwrap();
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
    calls.next().await.ack();
    consumer.stop().await;
}

async fn forwards_resume_after_a_login_refused_to_the_publishing_connection_alone(world: &World) {
    let broker = world.with_queue(&once()).await;
    let health = Health::new(&broker);
    let (service, mut calls) = scripted();
    let mut name = None;
    eventually("the connection is listed", async || {
        let listed = world.manage(Method::GET, "vhosts/$/connections", json!({})).await;
        let is_publishing = |it: &&serde_json::Value| {
            it["client_properties"]["connection_name"] == "acemq (publishing)"
        };
        let found = listed.as_array().unwrap().iter().find(is_publishing);
        name = found.and_then(|it| it["name"].as_str()).map(str::to_owned);
        name.is_some()
    })
    .await;
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(once(), 1, service));
    let running = calls.next().await;

    refuse_logins(world, true).await;
    world.manage(Method::DELETE, &format!("connections/{}", name.unwrap()), json!({})).await;
    down_with(&health, "ACCESS_REFUSED").await;
    refuse_logins(world, false).await;
    wait_until_up(&health).await;

    running.answer(Outcome::reject("no"));
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;
}

async fn only_the_consumer_of_an_exclusive_queue_waits_for_its_lock(world: &World) {
    let topology = Topology::new().queue(Queue::classic("q").exclusive());
    let proxy = match world.memory {
        Some(_) => None,
        None => Some(Proxy::to(world.address()).await),
    };
    let urls = match &proxy {
        Some(proxy) => format!("{},{}", world.url_at(&proxy.address), world.url),
        None => world.url.clone(),
    };
    let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
    broker.declare(&topology).await.unwrap();
    let health = Health::new(&broker);
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service.clone());
    broker.declare(Topology::new().queue("other")).await.unwrap();
    let _other = start(&broker, Consumer::new(&broker, "other"), service);
    broker.subscribed().await.unwrap();
    let mut events = broker.events();

    // The memory broker sees every loss at once, so another connection stands in for the old one.
    let mut stand_in = None;
    match &proxy {
        Some(proxy) => proxy.set(Link::HalfOpen),
        None => {
            world.cut_connections().await;
            stand_in = Some(world.with(topology).await);
        }
    }
    let back = next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
    assert!(matches!(back, Event::Resubscribed { queue, .. } if queue == "other"));
    degraded_with(&health, &["RESOURCE_LOCKED"]).await;
    if world.is_paused() {
        tokio::time::sleep(secs(60)).await;
    }
    assert!(!broker.shutdown().is_triggered(), "{:?}", consumer.task.await);

    drop((proxy, stand_in));
    wait_until_up(&health).await;
    world.send_numbers("q", 1).await;
    calls.next().await.ack();
    consumer.stop().await;
}

async fn a_first_declare_that_is_cut_midway_waits_for_its_own_lock(world: &World) {
    let topology =
        Topology::new().queue(Queue::classic("q").exclusive()).bind("q", "amq.topic", "key");
    let proxy = Proxy::to(world.address()).await;
    let urls = format!("{},{}", world.url_at(&proxy.address), world.url);
    let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
    let mut events = broker.events();

    // One poll sends the first step, and the second is not sent until the next.
    let mut declaring = pin!(broker.declare(&topology));
    assert!(declaring.as_mut().now_or_never().is_none());
    let observer = world.observer().await;
    eventually("the queue is locked", async || observer.queue_status("q").await.is_err()).await;
    proxy.set(Link::HalfOpen);
    for _ in 0..2 {
        next_event(&mut events, |event| matches!(event, Event::Reconnected { .. })).await;
    }
    let early = tokio::time::timeout(secs(1), declaring.as_mut()).await;
    assert!(early.is_err(), "{early:?}");

    drop(proxy);
    declaring.await.unwrap();
    broker.publisher().send(Outgoing::to_exchange("amq.topic", "key", "body")).await.unwrap();

    let foreign = observer.declare(&topology).await.unwrap_err();
    assert_eq!(foreign.kind(), ErrorKind::Conflict);
}
