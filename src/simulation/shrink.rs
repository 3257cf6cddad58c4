//! Takes out of a failing scenario all that it fails without, and sees whether it repeats.

use std::time::{Duration, Instant};

use super::{
    audit::Violation,
    failure::Failure,
    run::{Run, Scenario},
};

/// The steps of all the runs of one shrinking. Real time would not give the same result again.
const MOST_STEPS: usize = 3_000_000;
/// Runs that wait for a real server give another result each time in any case.
const LONGEST_WITH_REAL_IO: Duration = Duration::from_secs(20);
/// One random choice between two ways goes unseen in this many replays once in a thousand times.
const REPLAYS: usize = 10;
const MOST_REPLAYED_STEPS: usize = 200_000;

pub(super) fn shrink<S: Scenario>(
    seed: u64,
    mut scenario: S,
    mut run: Run,
    mut violation: Violation,
    play: &impl Fn(&S) -> Run,
) -> Failure {
    let at_first = scenario.to_string();
    let deadline = run.has_real_io.then(|| Instant::now() + LONGEST_WITH_REAL_IO);
    let replays = match deadline {
        Some(_) => 0,
        None => (MOST_REPLAYED_STEPS / run.steps.max(1)).clamp(1, REPLAYS),
    };
    let unrepeatable = (0..replays).find_map(|_| difference(&run, &play(&scenario)));

    let is_spent = |steps| steps >= MOST_STEPS || deadline.is_some_and(|at| Instant::now() > at);
    let mut steps = 0;
    while !is_spent(steps) {
        let mut found = None;
        for smaller in scenario.smaller() {
            let run = play(&smaller);
            steps += run.steps;
            let same = run.violations().into_iter().find(|it| it.is_like(&violation));
            found = same.map(|same| (smaller, run, same));
            if found.is_some() || is_spent(steps) {
                break;
            }
        }
        let Some(smaller) = found else { break };
        (scenario, run, violation) = smaller;
    }
    Failure::new(seed, violation).shrunk(at_first, scenario.to_string(), run.timeline, unrepeatable)
}

/// Where two runs of one scenario part, if they do.
pub(super) fn difference(one: &Run, other: &Run) -> Option<String> {
    let one = format!("{:#}the end", one.timeline);
    let other = format!("{:#}the end", other.timeline);
    let (one, other) = one.lines().zip(other.lines()).find(|(one, other)| one != other)?;
    Some(format!(
        "the code is not repeatable, since two runs of one seed part here:\n{}\n{}\n\
         The usual causes are the order of a HashMap, a select! that is not biased, random numbers, \
         the real clock, and state in a static.",
        one.trim_start(),
        other.trim_start()
    ))
}
