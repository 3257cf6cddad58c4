//! Seeded runs on the memory broker under paused time, each held to the guarantees. They use
//! `tower_rabbitmq::simulation::custom`, and so the runner, the audit and the shrinker that users have.
//!
//! It runs the seeds from `SIMULATION_FROM` (0) up to `SIMULATION_SEEDS` (2,000). `SIMULATION_SEED`
//! replays one, shrinks it if it fails, and prints its scenario and its timeline. To keep a failure
//! as a test, save that scenario as a file in `scenarios/`, named for what it shows.
//! `SIMULATION_SCENARIO` prints the timeline of the file of that name.

mod actor;
mod faults;
mod generate;
mod planted;
mod run;
mod scenario;
mod shrink;
mod stack;
mod store;

use std::{fs, path::Path, thread, time::Instant};

use tower_rabbitmq::simulation::{
    Breach,
    custom::{Scenario as _, Search, Violation},
};

use self::scenario::Scenario;

const DEFAULT_SEEDS: u64 = 2000;
/// A search stops when this many seeds have failed.
const MOST_FAILURES: usize = 20;

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Prints all that is known of a scenario, and fails if it does.
fn replay(name: &str, scenario: &Scenario) {
    let run = scenario.play();
    println!("{name}\n{scenario}\n{:#}", run.timeline);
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
        if let Err(failure) = Search::new(seed..seed + 1).run(generate::scenario) {
            panic!("{failure:#}");
        }
        return replay(&format!("seed {seed}"), &generate::scenario(seed));
    }

    let first = setting("SIMULATION_FROM").unwrap_or(0);
    let end = setting("SIMULATION_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let threads = thread::available_parallelism().unwrap().get();
    let began = Instant::now();
    let mut failures = Vec::new();
    let mut next = first;
    while next < end && failures.len() < MOST_FAILURES {
        let Err(failure) = Search::new(next..end).threads(threads).run(generate::scenario) else {
            next = end;
            break;
        };
        // A long search shows this at once, under `--nocapture`.
        eprintln!("seed {} fails", failure.seed());
        // That one is reported only when all the seeds have been played.
        next = if failure.breach() == Breach::NotRepeatable { end } else { failure.seed() + 1 };
        failures.push(failure.to_string().lines().next().unwrap().to_owned());
    }

    let count = next - first;
    println!("{count} seeds, {:.0} a second", count as f64 / began.elapsed().as_secs_f64());
    assert!(
        failures.is_empty(),
        "{}\nreplay one: SIMULATION_SEED=<seed> cargo test --test simulation every_seed",
        failures.join("\n")
    );
}

/// The audit of a user's stack knows no promises, and these stacks are as odd as any.
#[test]
fn without_promises_the_audit_raises_no_false_alarm() {
    for seed in 0..500 {
        let scenario = generate::scenario(seed);
        let mut run = scenario.play();
        run.promises.clear();
        // Such a queue was told to drop messages, or has no return to spare for a crash.
        let may_lose = scenario.setup.length_limit.as_ref().is_some_and(|limit| limit.drops_head)
            || scenario.setup.delivery_limit.is_some_and(|limit| limit < 3);
        let mut violations = run.violations();
        violations.retain(|violation| !(may_lose && violation.breach == Breach::Lost));
        assert!(violations.is_empty(), "seed {seed}: {}", violations[0]);
    }
}

/// Each of these once broke a guarantee.
#[test]
fn stored_scenarios_keep_the_guarantees() {
    let stored = stored_scenarios();
    assert!(!stored.is_empty());
    let wanted = std::env::var("SIMULATION_SCENARIO").ok();
    for (name, scenario) in stored {
        if wanted.as_ref() == Some(&name) || !scenario.play().violations().is_empty() {
            replay(&name, &scenario);
        }
    }
}

#[test]
fn a_scenario_replays_exactly_even_from_its_json() {
    for seed in 0..200 {
        let scenario = generate::scenario(seed);
        let stored: Scenario = serde_json::from_str(&scenario.to_string()).unwrap();
        let first = format!("{:#}", scenario.play().timeline);
        let second = format!("{:#}", stored.play().timeline);
        let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
        assert!(first == second, "seed {seed}: {difference:#?}");
    }
}
