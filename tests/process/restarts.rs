use crate::support::{
    ledger::Ledger,
    proxy::{Link, Proxy},
    *,
};

on_rabbitmq!(
    rolling_restarts_lose_nothing_and_run_nothing_twice,
    sigkill_loses_nothing,
    closed_connections_lose_nothing,
    a_silent_link_loses_nothing
);

async fn open(world: &World, url: &str) -> Ledger {
    world.with_queue(&Ledger::policy()).await;
    Ledger::open(url, true).await
}

async fn assert_none_set_aside(world: &World) {
    assert_eq!((world.depth("q.dlq").await, world.depth("q.parked").await), (0, 0));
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
    assert_none_set_aside(world).await;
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
    assert_none_set_aside(world).await;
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
    assert_none_set_aside(world).await;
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
    assert_none_set_aside(world).await;
}
