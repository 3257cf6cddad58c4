//! Plays one script under paused time.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tower_rabbitmq_layers::format::make_repeatable;

use super::{
    audit::{Breach, Promises, Violation, audit},
    event::Event,
    pace::Pace,
    panics,
    timeline::Timeline,
    world::{Steps, World},
};

const MOST_STEPS: usize = 2_000_000;
/// The start of 2025, since the Unix epoch.
const FIRST_DATE: Duration = Duration::from_secs(1_735_689_600);

/// What a script came to.
#[derive(Clone, Debug)]
pub struct Run {
    /// What happened.
    pub timeline: Timeline,
    /// By queue, what was [promised](World::promise).
    pub promises: BTreeMap<String, Promises>,
    pub(super) allowed: Vec<Breach>,
    pub(super) steps: usize,
    /// If so, its steps say little of how long it takes, and it does not repeat.
    pub(super) has_real_io: bool,
}

impl Run {
    /// Plays `script` on this thread, in a new runtime whose time is paused, with a new broker.
    ///
    /// `seed` decides this crate's ids and jitter, and what `fastrand` gives. A panic becomes an event.
    /// The run is given up after two million steps, each an event, an await or a jump of the clock.
    ///
    /// # Panics
    /// Inside an async runtime. A [`Search`](super::custom::Search) has threads of its own.
    pub fn of(seed: u64, script: impl AsyncFnOnce(World)) -> Self {
        Self::at_pace(seed, None, script)
    }

    /// Only a run that has a `pace` can use sockets.
    pub(super) fn at_pace(
        seed: u64,
        pace: Option<Arc<Pace>>,
        script: impl AsyncFnOnce(World),
    ) -> Self {
        let is_in_a_runtime = tokio::runtime::Handle::try_current().is_ok();
        assert!(!is_in_a_runtime, "a run makes a runtime of its own, so it cannot start in one");
        let steps = Arc::new(Steps::new(MOST_STEPS));
        let counted = steps.clone();
        let has_real_io = pace.is_some();
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if has_real_io {
            builder.enable_all();
        }
        // An idle runtime parks, and under paused time that is a jump to its next timer.
        let on_park = move || {
            if pace.as_deref().is_none_or(Pace::adjust) {
                counted.take(1);
            }
        };
        let runtime = builder.enable_time().start_paused(true).on_thread_park(on_park).build();
        let runtime = runtime.expect("the simulation can start a runtime");

        let _keeping = panics::keep();
        let inside = runtime.enter();
        fastrand::seed(seed);
        let first_date = if has_real_io { SystemTime::now() } else { UNIX_EPOCH + FIRST_DATE };
        let _repeatable = make_repeatable(seed, first_date);
        let world = World::new(steps.clone());
        let bounded = async {
            let script = std::pin::pin!(script(world.clone()));
            tokio::select! {
                biased;
                () = steps.used_up.cancelled() => {
                    world.give_up("the run does not end: it has used up its steps. If a task only polls during a \
                         long wait, shorten the wait or raise `most_steps`");
                }
                () = script => {}
            }
            // The script's tasks are still alive, so what they do as they are dropped is left out.
            world.finish()
        };
        let finished = panics::catch(|| runtime.block_on(bounded));
        let (timeline, promises) = finished.unwrap_or_else(|panic| {
            world.add(Event::Panicked(panic));
            world.finish()
        });
        drop(inside);
        // Dropping it would wait for whatever was given to `spawn_blocking`.
        runtime.shutdown_background();
        Self { timeline, promises, allowed: Vec::new(), steps: steps.taken(), has_real_io }
    }

    /// What the audit finds.
    pub fn violations(&self) -> Vec<Violation> {
        let mut violations = audit(&self.timeline, &self.promises);
        violations.retain(|violation| !self.allowed.contains(&violation.breach));
        violations
    }
}

/// All that decides a run. `Display` says in a line what it is.
pub trait Scenario: std::fmt::Display + Sized {
    /// Plays it, with [`Run::of`].
    fn play(&self) -> Run;

    /// The scenarios that have one thing less, the most promising first. Each must be smaller by some
    /// measure, so that shrinking ends.
    fn smaller(&self) -> impl Iterator<Item = Self>;
}
