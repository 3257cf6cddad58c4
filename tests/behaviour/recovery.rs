use tower_rabbitmq::*;

use crate::support::{
    proxy::{Link, Proxy},
    *,
};

on_both!(
    a_cut_connection_comes_back_with_its_prefetch_and_confirms,
    a_source_queue_that_is_deleted_is_made_again_with_its_way_home,
    a_consumer_waits_for_an_operator_to_make_its_queue_again,
);
on_rabbitmq!(@real_only a_revoked_login_ends_the_consumer, the_topology_is_restored_on_another_url, a_silent_link_does_not_hold_up_the_close);

async fn a_cut_connection_comes_back_with_its_prefetch_and_confirms(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 5).await;
    let (consumer, mut events) =
        (start(&broker, Consumer::new(&broker, "q").prefetch(2), service), broker.events());
    let stale = calls.take(2).await;

    world.cut_connections().await;
    let lost = next_event(&mut events, |event| matches!(event, Event::Disconnected { .. })).await;
    assert!(format!("{lost:?}").contains("CONNECTION_FORCED"), "{lost:?}");
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;

    // Their tags are the same as those of the new channel's deliveries, and must settle nothing.
    for call in stale {
        call.settlement().await;
        call.answer(Outcome::reject("stale"));
    }
    let again = calls.take(2).await;
    assert!(again.iter().all(|call| call.redelivered() && call.attempt() == 1));
    broker.publisher().send(Outgoing::to_queue("q", "after")).await.unwrap();
    assert_eq!(world.depth("q").await, 4);
    again.into_iter().for_each(|call| drop(call.ack()));
    for _ in 0..4 {
        calls.next().await.ack();
    }
    consumer.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
}

async fn resumes_after_deletion(world: &World, broker: Broker, make_again: impl AsyncFnOnce()) {
    let (policy, (service, mut calls)) =
        (RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100)), scripted());
    let (consumer, mut events) =
        (consume(&broker, full_stack(policy, 1, service)), broker.events());
    broker.subscribed().await.unwrap();

    world.delete_queue("q").await;
    next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. })).await;
    make_again().await;
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;

    world.send_numbers("q", 1).await;
    calls.next().await.fail("no");
    assert_eq!(calls.next().await.ack().envelope().attempt(), 2);
    consumer.stop().await;
}

async fn a_source_queue_that_is_deleted_is_made_again_with_its_way_home(world: &World) {
    resumes_after_deletion(world, world.with_queue(&once()).await, async || {}).await;
}

async fn a_consumer_waits_for_an_operator_to_make_its_queue_again(world: &World) {
    let declare = async || drop(world.with(Topology::new().queue("q")).await);
    declare().await;
    let broker = world.connect(Shutdown::new()).await;
    let health = Health::new(&broker);
    resumes_after_deletion(world, broker, async || {
        eventually("health says why", async || {
            health.report().await.detail().contains("no queue 'q'")
        })
        .await;
        declare().await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_a_day_is_waited_out_and_the_shutdown_ends_the_next() {
    let (world, (service, mut calls)) = (World::memory(), scripted());
    let broker = world.with_queue(&once()).await;
    let (consumer, memory) = (consume(&broker, service), broker.memory().unwrap());
    let outage = async |length| {
        memory.set_reachable(false);
        memory.cut_connections();
        tokio::time::sleep(length).await;
    };
    outage(secs(24 * 3600)).await;
    memory.set_reachable(true);
    world.send_numbers("q", 1).await;
    calls.next().await.ack();
    memory.idle().await;

    outage(secs(60)).await;
    let start = tokio::time::Instant::now();
    assert!(consumer.stop().await.finished() && start.elapsed().is_zero());
}

async fn a_revoked_login_ends_the_consumer(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, handler(|| async {}));
    broker.subscribed().await.unwrap();
    world
        .manage(
            reqwest::Method::PUT,
            "users/$",
            serde_json::json!({"password": "changed", "tags": ""}),
        )
        .await;
    world.cut_connections().await;

    let error = consumer.task.await.unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::AccessRefused && error.to_string().contains("ACCESS_REFUSED"),
        "{error}"
    );
    assert!(broker.shutdown().is_triggered());
}

async fn the_topology_is_restored_on_another_url(world: &World) {
    let proxy = Proxy::to(world.address()).await;
    let broker = Broker::connect(
        &format!("{},{}", world.url_at(&proxy.address), world.url),
        &Shutdown::new(),
    )
    .await
    .unwrap();
    broker
        .declare(
            Topology::new().exchange(Exchange::topic("shop")).queue("q").bind("q", "shop", "#"),
        )
        .await
        .unwrap();
    let mut events = broker.events();

    world.delete_queue("q").await;
    proxy.set(Link::Down);
    for _ in 0..2 {
        next_event(&mut events, |event| matches!(event, Event::Reconnected { .. })).await;
    }
    broker.publisher().send(Outgoing::to_exchange("shop", "any", "body")).await.unwrap();
    assert_eq!(world.depth("q").await, 1);
}

async fn a_silent_link_does_not_hold_up_the_close(world: &World) {
    let (proxy, (service, mut calls)) = (Proxy::to(world.address()).await, scripted());
    world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    // With a heartbeat of a minute, only our own bounds end this.
    let url = format!("{}?heartbeat=60", world.url_at(&proxy.address));
    let broker = Broker::connect(&url, &Shutdown::builder().bound(ms(100)).build()).await.unwrap();
    let consumer = consume(&broker, service);
    let call = calls.next().await;

    proxy.set(Link::Silent);
    assert!(Health::new(&broker).report().await.detail().contains("did not answer within 3s"));
    call.ack();
    assert_eq!(consumer.end().await.unwrap_err().kind(), ErrorKind::DrainCutShort);
    drop(proxy);
    world.wait_for_depth("q", 1).await;
}
