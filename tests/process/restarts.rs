use serde_json::json;

use crate::support::{
    ledger::{Ledger, SHORT_PROGRAMS, assert_none_set_aside, queues_of_short_programs},
    process::{drill, order},
    proxy::{Link, Proxy},
    *,
};

on_rabbitmq!(
    rolling_restarts_lose_nothing_and_run_nothing_twice,
    sigkill_loses_nothing,
    closed_connections_lose_nothing,
    a_silent_link_loses_nothing,
    the_shortest_programs_park_a_message_that_crashes_them_and_run_the_others
);

async fn open(world: &World, url: &str) -> Ledger {
    world.with_queue(&Ledger::policy()).await;
    Ledger::open(url).await
}

async fn rolling_restarts_lose_nothing_and_run_nothing_twice(world: &World) {
    let mut ledger = open(world, &world.url).await;
    let mut replicas = [ledger.replica(true).await, ledger.replica(true).await];
    for restart in 0..size(20, 50) {
        let old = &mut replicas[restart % 2];
        old.wait_for(100, r#""start""#).await;
        old.terminate().await;
        *old = ledger.replica(true).await;
    }
    assert_eq!(ledger.close(replicas, "rolling restarts").await.duplicates, 0);
    assert_eq!(world.resting_depth("q").await, 0);
    assert_none_set_aside(world.observer().await).await;
}

async fn sigkill_loses_nothing(world: &World) {
    let mut ledger = open(world, &world.url).await;
    let mut replica = ledger.replica(true).await;
    for _ in 0..size(4, 20) {
        ledger.progress().await;
        replica.kill().await;
        replica = ledger.replica(true).await;
    }
    ledger.close([replica], "SIGKILL").await;
    assert_none_set_aside(world.observer().await).await;
}

async fn closed_connections_lose_nothing(world: &World) {
    let mut ledger = open(world, &world.url).await;
    let replicas = [ledger.replica(true).await, ledger.replica(true).await];
    for _ in 0..size(3, 10) {
        ledger.progress().await;
        world.cut_connections().await;
    }
    ledger.progress().await;
    ledger.close(replicas, "connections closed by the broker").await;
    assert_none_set_aside(world.observer().await).await;
}

async fn a_silent_link_loses_nothing(world: &World) {
    let proxy = Proxy::to(world.address()).await;
    let mut ledger = open(world, &format!("{}?heartbeat=2", world.url_at(&proxy.address))).await;
    let replica = ledger.replica(true).await;
    for outage in 1..=size(1, 3) {
        ledger.progress().await;
        proxy.set(Link::Silent);
        replica.err.nth(2 * outage, "connection lost").await.unwrap();
        proxy.set(Link::Up);
        replica.err.nth(2 * outage, "reconnected").await.unwrap();
    }
    ledger.progress().await;
    ledger.close([replica], "a silent link").await;
    assert_none_set_aside(world.observer().await).await;
}

async fn the_shortest_programs_park_a_message_that_crashes_them_and_run_the_others(world: &World) {
    let broker = world.with(queues_of_short_programs()).await;
    for (option, queue) in SHORT_PROGRAMS {
        let start = || drill(&world.url, &[], &[option, queue]);
        start().ready().await.terminate().await;
        let healthy = |number: usize| json!({"id": format!("ok {number}"), "sleep_ms": 20});
        let crashing = json!({"id": "crashing", "then": "abort"});
        for body in (0..10).map(healthy).chain([crashing]).chain((10..20).map(healthy)) {
            broker.publisher().send(order(queue, body)).await.unwrap();
        }

        let (parked, mut output) = (format!("{queue}.parked"), String::new());
        let has_run =
            |output: &str, number| output.contains(&format!(r#""end","id":"ok {number}""#));
        for crashes in 0.. {
            assert!(crashes <= 25, "{queue} keeps crashing");
            let mut process = start();
            let out = process.out.clone();
            let is_done = async || {
                let so_far = format!("{output}{}", out.text());
                world.depth(&parked).await > 0 && (0..20).all(|number| has_run(&so_far, number))
            };
            tokio::select! {
                _ = process.exit() => {}
                () = eventually("the healthy ones have run", is_done) => {
                    process.terminate().await;
                    break;
                }
            }
            output += &out.text();
        }
        assert_eq!(world.depth(&parked).await, 1, "{queue}");
        assert_eq!(world.depth(&format!("{queue}.dlq")).await, 0, "{queue}");
        assert_eq!(world.resting_depth(queue).await, 0, "{queue}");
    }
}
