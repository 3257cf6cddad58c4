//! Seeded runs on the memory broker under paused time, each held to the promise.
//!
//! It runs the seeds from `SIMULATION_FROM` (0) up to `SIMULATION_SEEDS` (2,000). `SIMULATION_SEED`
//! replays one and prints its story.

mod audit;
mod run;
mod scenario;
mod stack;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::{audit::Record, scenario::Scenario};

const SCRIPTED_PANIC: &str = "the script says so";

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn simulate(seed: u64) -> (Scenario, Record) {
    fastrand::seed(seed);
    let scenario = Scenario::generate();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let record = runtime.block_on(run::run(&scenario));
    (scenario, record)
}

#[test]
fn nothing_is_lost() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload().downcast_ref() != Some(&SCRIPTED_PANIC) {
            report(panic);
        }
    }));

    if let Some(seed) = setting("SIMULATION_SEED") {
        let (scenario, record) = simulate(seed);
        println!("{scenario:#?}\n{}", record.story.join("\n"));
        return audit::check(&scenario, &record).unwrap();
    }

    let (seeds, next, runs) = (
        setting("SIMULATION_SEEDS").unwrap_or(2000),
        AtomicU64::new(setting("SIMULATION_FROM").unwrap_or(0)),
        AtomicU64::new(0),
    );
    std::thread::scope(|threads| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            threads.spawn(|| {
                for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&seed| seed < seeds) {
                    let verdict = std::panic::catch_unwind(|| {
                        let (scenario, record) = simulate(seed);
                        runs.fetch_add(record.starts.len() as u64, Relaxed);
                        audit::check(&scenario, &record)
                    });
                    if let Err(broken) = verdict.unwrap_or_else(|_| Err("it panicked".to_owned())) {
                        next.store(seeds, Relaxed);
                        panic!("{broken}\nreplay it: SIMULATION_SEED={seed} cargo test --test simulation");
                    }
                }
            });
        }
    });
    println!("{runs:?} handler runs, in the seeds up to {seeds}");
}

/// Each of these once broke the promise.
#[test]
fn old_failures_stay_fixed() {
    for seed in [1064, 5248, 14_736] {
        let (scenario, record) = simulate(seed);
        assert_eq!(audit::check(&scenario, &record), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..200 {
        assert_eq!(simulate(seed).1.story, simulate(seed).1.story, "seed {seed}");
    }
}
