//! Restarts, replicas, and a store that is away.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::time::Instant;
use tower_rabbitmq::{stream::*, *};

use crate::*;

on_both!(
    a_rolling_deploy_runs_each_message_once,
    a_restart_keeps_the_start_of_a_reader_that_has_seen_nothing,
    a_replica_takes_over_after_a_crash,
    a_reader_whose_store_is_away_stops_starting_and_is_fenced,
);

/// One replica's way to a store.
#[derive(Clone, Default)]
pub(crate) struct Remote {
    pub(crate) store: MemoryCheckpoints,
    pub(crate) is_away: Arc<AtomicBool>,
}

impl Remote {
    pub(crate) fn reach(&self) -> Result<&MemoryCheckpoints, BoxError> {
        if self.is_away.load(SeqCst) { Err("no route".into()) } else { Ok(&self.store) }
    }
}

impl CheckpointStore for Remote {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        self.reach()?.claim(lease).await
    }

    async fn save(&self, lease: &Lease, checkpoint: Option<Checkpoint>) -> Result<Saved, BoxError> {
        self.reach()?.save(lease, checkpoint).await
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        self.reach()?.release(lease).await
    }
}

async fn replica(world: &World, reader: impl FnOnce(&Broker) -> Reader) -> (Running, Calls) {
    let broker = with_stream(world).await;
    let (service, calls) = scripted();
    let running = read(&broker, reader(&broker), service);
    broker.subscribed().await.unwrap();
    (running, calls)
}

async fn a_rolling_deploy_runs_each_message_once(world: &World) {
    let store = MemoryCheckpoints::new();
    // With so long a lease, only a release can let the next one in.
    let reader =
        |broker: &Broker| from_first(broker).checkpoint("r", store.clone()).lease(secs(3600));
    let (mut old, mut old_calls) = replica(world, reader).await;
    world.send_numbers("s", 9).await;
    for first in [0, 3, 6] {
        // Until the old one reads, a new one could be first to the lease.
        ack_all(&mut old_calls, first..first + 2).await;
        let (new, mut new_calls) = replica(world, reader).await;
        let last = expect(&mut old_calls, first + 2).await;
        assert_quiet(world, &mut new_calls).await;
        let health = Health::new(&new.broker);
        assert!(health.is_ready().await && health.report().await.status() == HealthStatus::Up);

        old.broker.shutdown().trigger();
        last.ack();
        assert!(!old.stop().await.in_doubt());
        old_calls.assert_none();
        (old, old_calls) = (new, new_calls);
    }
    append(world, "last").await;
    expect(&mut old_calls, 9).await.ack();
    old.stop().await;
}

async fn a_restart_keeps_the_start_of_a_reader_that_has_seen_nothing(world: &World) {
    for written in [0, 1] {
        let store = MemoryCheckpoints::new();
        let reader = |it: &Broker| Reader::new(it, "s", Start::Next).checkpoint("r", store.clone());
        replica(world, reader).await.0.stop().await;
        append(world, "between two deploys").await;
        let (running, mut calls) = replica(world, reader).await;
        expect(&mut calls, written).await.ack();
        running.stop().await;
    }
}

async fn a_replica_takes_over_after_a_crash(world: &World) {
    let store = MemoryCheckpoints::new();
    let reader = |broker: &Broker| from_first(broker).checkpoint("r", store.clone()).lease(secs(3));
    let (crashing, mut calls) = replica(world, reader).await;
    world.send_numbers("s", 3).await;
    ack_all(&mut calls, 0..2).await;
    eventually("it is saved", async || store.get("s", "r").is_some_and(|it| it.next_offset == 2))
        .await;
    crashing.task.abort();

    let (running, mut calls) = replica(world, reader).await;
    expect(&mut calls, 2).await.ack();
    running.stop().await;
}

async fn a_reader_whose_store_is_away_stops_starting_and_is_fenced(world: &World) {
    let remote = Remote::default();
    let (cut_off, mut calls) =
        replica(world, |it| from_first(it).checkpoint("r", remote.clone()).lease(secs(1))).await;
    world.send_numbers("s", 4).await;
    let slow = expect(&mut calls, 0).await;
    remote.is_away.store(true, SeqCst);
    degraded_with(&Health::new(&cut_off.broker), &["the checkpoint store is away"]).await;

    let (other, mut other_calls) =
        replica(world, |it| from_first(it).checkpoint("r", remote.store.clone())).await;
    ack_all(&mut other_calls, 0..2).await;
    let last = expect(&mut other_calls, 2).await;
    slow.ack();
    assert_quiet(world, &mut calls).await;

    // It finds that it is fenced, stands by, and in the end goes on from the other's checkpoint.
    remote.is_away.store(false, SeqCst);
    other.broker.shutdown().trigger();
    last.ack();
    other.stop().await;
    expect(&mut calls, 3).await.ack();
    assert_eq!(Health::new(&cut_off.broker).report().await.status(), HealthStatus::Up);
    cut_off.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_goes_on_where_it_was_when_its_store_is_back() {
    let world = World::memory();
    let remote = Remote::default();
    remote.is_away.store(true, SeqCst);
    let broker = with_stream(&world).await;
    world.send_numbers("s", 4).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).checkpoint("r", remote.clone()), service);
    assert_quiet(&world, &mut calls).await;
    assert!(!Health::new(&broker).is_ready().await);

    remote.is_away.store(false, SeqCst);
    let first = expect(&mut calls, 0).await;
    remote.is_away.store(true, SeqCst);
    first.ack();
    let within_the_lease = expect(&mut calls, 1).await;
    tokio::time::sleep(secs(16)).await;
    within_the_lease.ack();
    assert_quiet(&world, &mut calls).await;

    remote.is_away.store(false, SeqCst);
    let unsaved = expect(&mut calls, 2).await;
    remote.is_away.store(true, SeqCst);
    broker.shutdown().trigger();
    unsaved.ack();
    assert!(running.stop().await.in_doubt());
    assert_eq!(remote.store.get("s", "r").unwrap().next_offset, 2);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_does_not_hang_the_drain() {
    struct Hanging;

    impl CheckpointStore for Hanging {
        async fn claim(&self, _: &Lease) -> Result<Claim, BoxError> {
            Ok(Claim::Granted(None))
        }

        async fn save(&self, _: &Lease, _: Option<Checkpoint>) -> Result<Saved, BoxError> {
            std::future::pending().await
        }

        async fn release(&self, _: &Lease) -> Result<(), BoxError> {
            std::future::pending().await
        }
    }

    let world = World::memory();
    let (running, mut calls) = replica(&world, |it| from_first(it).checkpoint("r", Hanging)).await;
    append(&world, "a").await;
    calls.next().await.ack();
    let start = Instant::now();
    assert!(running.stop().await.in_doubt());
    assert_eq!(start.elapsed().as_secs(), 5);
}
