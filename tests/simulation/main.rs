//! Seeded runs on the memory broker under paused time, each held to the guarantees.
//!
//! It runs the seeds from `SIMULATION_FROM` (0) up to `SIMULATION_SEEDS` (2,000). `SIMULATION_SEED`
//! replays one, shrinks it if it fails, and prints its scenario and its timeline. To keep a failure
//! as a test, save that scenario as a file in `scenarios/`, named for what it shows.
//! `SIMULATION_SCENARIO` prints the timeline of the file of that name.

mod actor;
mod audit;
mod faults;
mod generate;
mod planted;
mod probe;
mod run;
mod scenario;
mod shrink;
mod stack;

use std::{
    fs,
    panic::catch_unwind,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Instant,
};

use parking_lot::Mutex;

use self::{audit::Violation, run::Run, scenario::Scenario, shrink::shrink};

const DEFAULT_SEEDS: u64 = 2000;
/// A search stops when this many seeds have failed.
const MOST_FAILURES: usize = 20;

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn violations(scenario: &Scenario) -> Vec<Violation> {
    Run::of(scenario).violations()
}

/// Prints all that is known of a scenario, and fails if it does.
fn replay(name: &str, scenario: &Scenario) {
    let run = Run::of(scenario);
    println!("{name}\n{}\n{}", serde_json::to_string(scenario).unwrap(), run.timeline);
    let violations: Vec<_> = run.violations().iter().map(Violation::to_string).collect();
    assert!(violations.is_empty(), "{name}:\n{}", violations.join("\n"));
}

fn stored_scenarios() -> Vec<(String, Scenario)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/simulation/scenarios");
    let read = |file: fs::DirEntry| {
        let name = file.file_name().to_string_lossy().into_owned();
        let scenario = serde_json::from_slice(&fs::read(file.path()).unwrap());
        let scenario = scenario.unwrap_or_else(|error| panic!("{name}: {error}"));
        (name, scenario)
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).map(read).collect()
}

#[test]
fn every_seed_keeps_the_guarantees() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        let mut scenario = generate::scenario(seed);
        if let Some(first) = violations(&scenario).first() {
            println!("{first}; shrinking\n{}", serde_json::to_string(&scenario).unwrap());
            scenario =
                shrink(scenario, |it| violations(it).iter().any(|it| it.breach == first.breach));
        }
        return replay(&format!("seed {seed}"), &scenario);
    }

    let first = setting("SIMULATION_FROM").unwrap_or(0);
    let end = setting("SIMULATION_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let next = AtomicU64::new(first);
    let failures = Mutex::new(Vec::new());
    let search = || {
        while failures.lock().len() < MOST_FAILURES {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= end {
                break;
            }
            let failure = match catch_unwind(|| violations(&generate::scenario(seed))) {
                Ok(violations) => violations.first().map(Violation::to_string),
                Err(_) => Some("it panicked".to_owned()),
            };
            if let Some(failure) = failure {
                // A long search shows this at once, under `--nocapture`.
                eprintln!("seed {seed} fails");
                failures.lock().push(format!("seed {seed}: {failure}"));
            }
        }
    };
    let began = Instant::now();
    thread::scope(|threads| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            threads.spawn(search);
        }
    });

    let count = next.into_inner().min(end).saturating_sub(first);
    println!("{count} seeds, {:.0} a second", count as f64 / began.elapsed().as_secs_f64());
    let failures = failures.into_inner();
    assert!(
        failures.is_empty(),
        "{}\nreplay one: SIMULATION_SEED=<seed> cargo test --test simulation every_seed",
        failures.join("\n")
    );
}

/// Each of these once broke a guarantee.
#[test]
fn stored_scenarios_keep_the_guarantees() {
    let stored = stored_scenarios();
    assert!(!stored.is_empty());
    let wanted = std::env::var("SIMULATION_SCENARIO").ok();
    for (name, scenario) in stored {
        if wanted.as_ref() == Some(&name) || !violations(&scenario).is_empty() {
            replay(&name, &scenario);
        }
    }
}

#[test]
fn a_scenario_replays_exactly_even_from_its_json() {
    for seed in 0..200 {
        let scenario = generate::scenario(seed);
        let stored = serde_json::from_str(&serde_json::to_string(&scenario).unwrap()).unwrap();
        let first = Run::of(&scenario).timeline.to_string();
        let second = Run::of(&stored).timeline.to_string();
        let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
        assert!(first == second, "seed {seed}: {difference:#?}");
    }
}
