use std::{error::Error, fmt, time::Duration};

use super::{
    audit::{Breach, Violation},
    text::printable_lines,
    timeline::Timeline,
};

pub(super) const SEED_VARIABLE: &str = "SIMULATION_SEED";

/// A seed that fails, shrunk to the least that still shows it.
///
/// It prints as what went wrong, a short timeline, and how to run it again. With `{:#}` the timeline
/// lists every event.
pub struct Failure(Box<Found>);

struct Found {
    seed: u64,
    violation: Violation,
    /// What the scenario was at first, and what is left of it.
    scenario: Option<(String, String)>,
    timeline: Timeline,
    unrepeatable: Option<String>,
}

impl Failure {
    pub(super) fn new(seed: u64, violation: Violation) -> Self {
        let timeline = Timeline::default();
        Self(Box::new(Found { seed, violation, scenario: None, timeline, unrepeatable: None }))
    }

    pub(super) fn blocked(seed: u64, limit: Duration) -> Self {
        let detail = format!(
            "a run has taken over {limit:?} by the real clock. Something blocks its thread, waits \
             for the world outside, holds on to a connection to a real server, or loops without \
             waiting. If it only needs longer, raise `time_limit`."
        );
        Self::new(seed, Violation { breach: Breach::Blocked, detail, location: None })
    }

    pub(super) fn shrunk(
        mut self,
        from: String,
        to: String,
        timeline: Timeline,
        unrepeatable: Option<String>,
    ) -> Self {
        self.0.scenario = Some((from, to));
        self.0.timeline = timeline;
        self.0.unrepeatable = unrepeatable;
        self
    }

    /// The seed, which shrinks in the same way each time.
    pub fn seed(&self) -> u64 {
        self.0.seed
    }

    /// What kind of failure it is.
    pub fn breach(&self) -> Breach {
        self.0.violation.breach
    }

    /// What happened in the shrunk run. It is empty if the run was blocked, or only did not repeat.
    pub fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Found { seed, violation, scenario, timeline, unrepeatable } = &*self.0;
        writeln!(f, "Seed {seed} fails with {violation}")?;
        match scenario {
            Some((from, to)) if from != to => {
                writeln!(f, "It had {from}\nIt still fails with {to}")?
            }
            Some((whole, _)) => writeln!(f, "It has {whole}")?,
            None => {}
        }
        fmt::Display::fmt(timeline, f)?;
        if let Some(difference) = unrepeatable {
            writeln!(f, "The seed may not fail again: {}", printable_lines(difference))?;
        }
        write!(f, "To run it again, set {SEED_VARIABLE}={seed}")
    }
}

/// As `Display`, so that `unwrap` and `?` in a test show the timeline.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Failure {}
