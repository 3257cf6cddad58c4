//! Replicas of a partitioned worker, under every fault.

use std::{collections::BTreeMap, time::Duration};

use tower_rabbitmq::simulation::Queues;

use crate::*;

type Changes = Vec<(u32, u32)>;

const KEYS: u32 = 4;

/// `key_of` gives what a change of an account is ordered by.
fn accounts(key_of: fn(u32, u32) -> u32) -> Simulation<Changes> {
    let change = move |place| {
        let (account, number) = (place % KEYS, place / KEYS);
        Outgoing::to_exchange("accounts", "changed", Json((account, number)))
            .ordered_by(key_of(account, number))
    };
    Simulation::new(Topology::new().partitioned_queue("accounts", 3), Changes::new)
        .messages(move || (0..5 * KEYS).map(change))
        .replicas(3)
        .process(|broker, changes: Remote<Changes>| {
            let apply =
                handler(move |Json(change): Json<(u32, u32)>, message: Message| async move {
                    if change.1 == 1 && message.envelope().attempt() == 1 {
                        return Err("not yet");
                    }
                    changes.call("apply", |all| all.push(change)).await;
                    Ok(())
                });
            let policy = RetryPolicy::fixed(3, Duration::from_secs(1));
            Worker::new("accounts", apply).partitions(3).concurrency(2).retry(policy).run(&broker)
        })
        .check(first_runs_are_in_order)
}

fn first_runs_are_in_order(changes: &Changes, queues: &Queues) {
    let by_account = |all: &mut dyn Iterator<Item = (u32, u32)>| {
        let mut numbers = BTreeMap::<_, Vec<_>>::new();
        for (account, number) in all {
            let known = numbers.entry(account).or_default();
            known.extend((!known.contains(&number)).then_some(number));
        }
        numbers
    };
    let mut sent = queues.sent().iter().map(|it| serde_json::from_slice(it.body()).unwrap());
    assert_eq!(by_account(&mut changes.iter().copied()), by_account(&mut sent));
}

#[test]
fn each_key_runs_first_in_order_whatever_happens_to_the_replicas() {
    let seeds = if std::env::var_os("TEST_LONG").is_some() { 10_000 } else { 300 };
    accounts(|account, _| account).most_faults(6).seeds(0..seeds).run();
}

#[test]
fn a_publisher_that_orders_by_the_wrong_key_is_found_out() {
    let failure = accounts(|_, number| number).try_run().unwrap_err();
    assert!(failure.to_string().contains("the check failed"), "{failure}");
}
