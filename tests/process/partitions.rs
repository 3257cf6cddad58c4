//! The `partitions` example, with 16 partitions and 1,000 keys under steady load.

use std::collections::HashMap;

use serde_json::json;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tower_rabbitmq::*;

use crate::support::{
    process::{Lines, Process, example},
    *,
};

on_rabbitmq!(
    keys_stay_in_order_through_scaling_and_rolling_restarts,
    first_runs_stay_in_order_under_sigkill
);

const KEYS: usize = 1000;
const RAN: &str = " account ";

struct Service<'a> {
    world: &'a World,
    outputs: Vec<Lines>,
    stop: CancellationToken,
    load: JoinHandle<usize>,
}

impl<'a> Service<'a> {
    /// A burst has each of its keys several times, so that a key's changes are often held together.
    async fn under_load(world: &'a World) -> Self {
        let broker = world.with(Topology::new().partitioned_queue("accounts", 16)).await;
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let load = tokio::spawn(async move {
            let (mut next, mut pace) = (vec![0; KEYS], tokio::time::interval(ms(200)));
            pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            for burst in (0..).take_while(|&burst| burst < KEYS / 25 || !stopped.is_cancelled()) {
                pace.tick().await;
                let changes = (0..100).map(|place| {
                    let account = (burst * 25 + place % 25) % KEYS;
                    let body = json!({"account": account, "number": next[account]});
                    next[account] += 1;
                    Outgoing::to_exchange("accounts", "changed", Json(body)).ordered_by(account)
                });
                let results = broker.publisher().send_all(changes.collect::<Vec<_>>()).await;
                results.into_iter().for_each(Result::unwrap);
            }
            next.iter().sum()
        });
        Self { world, outputs: Vec::new(), stop, load }
    }

    async fn replica(&mut self) -> Process {
        let replica = Process::spawn(example("partitions").env("ACEMQ_URL", &self.world.url));
        replica.wait_for(1, "ready").await;
        self.outputs.push(replica.out.clone());
        replica
    }

    /// The runs that have finished, in the order in which they began: an account and a number.
    fn runs(outputs: &[Lines]) -> Vec<(u64, u64)> {
        let lines = outputs.iter().flat_map(Lines::all).filter(|line| line.contains(RAN));
        let numbers =
            |line: String| Vec::from_iter(line.split(' ').filter_map(|it| it.parse::<u64>().ok()));
        let mut runs: Vec<_> = lines.map(numbers).collect();
        runs.sort();
        runs.iter().map(|run| (run[1], run[2])).collect()
    }

    /// Checks the order of the first runs, and gives how many ran again.
    async fn close(self, replicas: Vec<Process>, scenario: &str) -> usize {
        self.stop.cancel();
        let sent = self.load.await.unwrap();
        let distinct =
            || std::collections::HashSet::<_>::from_iter(Self::runs(&self.outputs)).len();
        eventually("every change has run", async || distinct() == sent).await;
        for mut replica in replicas {
            replica.terminate().await;
        }
        let (runs, mut next) = (Self::runs(&self.outputs), HashMap::new());
        for &(account, number) in &runs {
            let expected = next.entry(account).or_insert(0);
            assert!(number <= *expected, "change {number} of {account} ran before {expected}");
            *expected += u64::from(number == *expected);
        }
        assert_eq!(next.len(), KEYS);
        for side in ["accounts.dlq", "accounts.parked"] {
            assert_eq!(self.world.depth(side).await, 0, "{side}");
        }
        println!("{scenario}: {sent} confirmed, all in order, {} run twice", runs.len() - sent);
        runs.len() - sent
    }

    async fn progress(&self) {
        let lines = || self.outputs.iter().map(Lines::count).sum::<usize>();
        let before = lines();
        eventually("the replicas handle more", async || lines() > before + 130).await;
    }
}

async fn keys_stay_in_order_through_scaling_and_rolling_restarts(world: &World) {
    let (mut service, mut replicas) = (Service::under_load(world).await, Vec::new());
    while replicas.len() < 4 {
        replicas.push(service.replica().await);
        service.progress().await;
    }
    for _ in 0..size(8, 50) {
        replicas.push(service.replica().await);
        replicas.remove(0).terminate().await;
        service.progress().await;
    }
    while replicas.len() > 1 {
        replicas.remove(0).terminate().await;
        service.progress().await;
    }
    assert_eq!(service.close(replicas, "partitions, rolling restarts").await, 0);
}

async fn first_runs_stay_in_order_under_sigkill(world: &World) {
    let mut service = Service::under_load(world).await;
    let mut replicas = vec![service.replica().await, service.replica().await];
    for _ in 0..size(4, 20) {
        service.progress().await;
        replicas.remove(0).kill().await;
        replicas.push(service.replica().await);
    }
    service.close(replicas, "partitions, SIGKILL").await;
}
