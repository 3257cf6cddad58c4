//! Tries seeds until one fails, and shrinks that one.

use std::{
    ops::Range,
    panic::resume_unwind,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    audit::{Breach, Violation},
    failure::{Failure, SEED_VARIABLE},
    run::{Run, Scenario},
    shrink::{difference, shrink},
};

/// The first so many seeds are played twice, to see that they repeat, and then one in so many.
const FIRST_REPLAYED: u64 = 10;
const REPLAYED_ONE_IN: u64 = 50;
/// That of a main thread. The futures of a debug build are large.
const STACK_SIZE: usize = 8 << 20;

/// A search for a seed whose [`Scenario`] fails.
///
/// If the variable `SIMULATION_SEED` is set, that seed alone is played.
#[derive(Clone, Debug)]
#[must_use]
pub struct Search {
    pub(super) seeds: Range<u64>,
    threads: usize,
    time_limit: Duration,
}

/// What the threads of a search share.
struct Board {
    /// Those that nobody has taken yet.
    seeds: Mutex<Range<u64>>,
    first_seed: u64,
    /// By thread, the seed that it is at, and when it last began a run.
    playing: Mutex<Vec<Option<(u64, Instant)>>>,
    failures: Mutex<Vec<Failure>>,
}

impl Search {
    /// A search of these seeds, on one thread.
    pub fn new(seeds: Range<u64>) -> Self {
        Self { seeds, threads: 1, time_limit: Duration::from_secs(60) }
    }

    /// Plays this many seeds at once, at least one. The result is the same.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.max(1);
        self
    }

    /// How long one run may take by the real clock before it counts as [blocked](Breach::Blocked).
    /// The default is a minute. Its thread cannot be stopped, and is left behind.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Plays the scenario of each seed, on threads of its own, and blocks until it is done.
    ///
    /// # Errors
    /// The failure of the lowest seed that fails, shrunk. If none does, that of the lowest that was
    /// seen not to repeat.
    ///
    /// # Panics
    /// If there is no seed, or `SIMULATION_SEED` is not a number.
    pub fn run<S: Scenario>(
        self,
        generate: impl Fn(u64) -> S + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        let seeds = chosen_seed().map_or(self.seeds.clone(), |seed| seed..seed.saturating_add(1));
        assert!(!seeds.is_empty(), "the simulation has no seed to play in {seeds:?}");
        let board = Arc::new(Board {
            first_seed: seeds.start,
            seeds: Mutex::new(seeds),
            playing: Mutex::new(vec![None; self.threads]),
            failures: Mutex::default(),
        });
        let generate = Arc::new(generate);
        // Nothing is sent. The channel closes when the last thread ends.
        let (alive, all_ended) = mpsc::channel::<()>();
        let spawn = |index| {
            let board = board.clone();
            let generate = generate.clone();
            let alive = alive.clone();
            let builder = thread::Builder::new().name("simulation".into()).stack_size(STACK_SIZE);
            let searching = move || {
                board.search(index, &*generate);
                drop(alive);
            };
            builder.spawn(searching).expect("the simulation can start a thread")
        };
        let threads: Vec<_> = (0..self.threads).map(spawn).collect();
        drop(alive);

        let look_every = self.time_limit.clamp(Duration::from_millis(10), Duration::from_secs(1));
        while all_ended.recv_timeout(look_every) == Err(mpsc::RecvTimeoutError::Timeout) {
            if let Some(seed) = board.blocked_seed(self.time_limit) {
                board.fail(Failure::blocked(seed, self.time_limit));
                return board.result();
            }
        }
        for thread in threads {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
        board.result()
    }
}

fn chosen_seed() -> Option<u64> {
    let value = std::env::var_os(SEED_VARIABLE)?;
    let text = value.to_string_lossy();
    let text = Some(text.trim()).filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{SEED_VARIABLE} is {text:?}, which is no seed")))
}

impl Board {
    fn search<S: Scenario>(&self, thread: usize, generate: &impl Fn(u64) -> S) {
        while let Some(seed) = self.next_seed() {
            let note_start = || self.playing.lock()[thread] = Some((seed, Instant::now()));
            let play = |scenario: &S| {
                note_start();
                scenario.play()
            };
            note_start();
            let scenario = generate(seed);
            let run = play(&scenario);
            if let Some(violation) = run.violations().into_iter().next() {
                self.stop();
                self.fail(shrink(seed, scenario, run, violation, &play));
            } else if self.is_replayed(seed, &run)
                && let Some(difference) = difference(&run, &play(&scenario))
            {
                let violation =
                    Violation { breach: Breach::NotRepeatable, detail: difference, location: None };
                self.failures.lock().push(Failure::new(seed, violation));
            }
        }
        self.playing.lock()[thread] = None;
    }

    fn next_seed(&self) -> Option<u64> {
        self.seeds.lock().next()
    }

    fn is_replayed(&self, seed: u64, run: &Run) -> bool {
        let place = seed - self.first_seed;
        (place < FIRST_REPLAYED || place.is_multiple_of(REPLAYED_ONE_IN))
            && !run.allowed.contains(&Breach::NotRepeatable)
    }

    /// Seeds are taken in order, so all that are lower than one that fails have been taken.
    fn stop(&self) {
        *self.seeds.lock() = 0..0;
    }

    fn fail(&self, failure: Failure) {
        self.stop();
        self.failures.lock().push(failure);
    }

    fn blocked_seed(&self, limit: Duration) -> Option<u64> {
        let playing = self.playing.lock();
        playing.iter().flatten().find(|(_, since)| since.elapsed() > limit).map(|&(seed, _)| seed)
    }

    fn result(&self) -> Result<(), Failure> {
        let rank = |it: &Failure| (it.breach() == Breach::NotRepeatable, it.seed());
        self.failures.lock().drain(..).min_by_key(rank).map_or(Ok(()), Err)
    }
}
