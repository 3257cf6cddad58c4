use std::{
    fmt,
    future::ready,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::FutureExt;
use tower_rabbitmq_layers::{BoxError, Outgoing};

use super::{
    audit::Breach,
    case::{Case, Extent},
    failure::Failure,
    fault::Fault,
    queues::Queues,
    remote::Remote,
    search::Search,
    setup::{RealIo, Setup},
};
use crate::{broker::Broker, topology::Topology};

/// Runs your worker on many seeds, each with its own faults, and checks every run.
///
/// `T` is your state outside the processes, such as a fake database. The [module](super) has an
/// example. Every closure is called anew for each run, on another thread, so none should keep state
/// of its own.
#[must_use = "a simulation does nothing until it is run"]
pub struct Simulation<T> {
    setup: Setup<T>,
    search: Search,
}

impl<T: Send + 'static> Simulation<T> {
    /// A simulation each of whose runs begins with `topology` declared, and with a new `state`.
    pub fn new(topology: Topology, state: impl Fn() -> T + Send + Sync + 'static) -> Self {
        let setup = Setup {
            topology,
            state: Box::new(state),
            real_io: None,
            messages: Box::new(Vec::new),
            processes: Vec::new(),
            clients: Vec::new(),
            checks: Vec::new(),
            replicas: 1,
            faults: Fault::DEFAULT_WEIGHTS.into(),
            most_faults: 3,
            most_steps: None,
            linger: Duration::from_secs(60),
            allowed: Vec::new(),
        };
        Self { setup, search: Search::new(0..200) }
    }

    /// The messages that are sent, in order, before the first process starts. A handful finds most
    /// mistakes. They are made inside each run, so that their ids and dates repeat.
    pub fn messages<I>(mut self, messages: impl Fn() -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item = Outgoing>,
    {
        self.setup.messages = Box::new(move || messages().into_iter().collect());
        self
    }

    /// Your `main`, from its connect on. It is called for each lifetime, and its future should run
    /// until the broker's shutdown, as those of [`Consumer::run`](crate::Consumer::run) and
    /// [`Supervisor::run`](crate::Supervisor::run) do. A process that ends is started again.
    ///
    /// Call this again to add another service, which has deploys and crashes of its own.
    pub fn process<F, R, E>(
        mut self,
        main: impl Fn(Broker, Remote<T>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.setup.processes.push(Box::new(move |broker, remote| {
            main(broker, remote).map(|result| result.map(drop).map_err(Into::into)).boxed()
        }));
        self
    }

    /// Adds a caller from outside, such as one that makes requests or sends messages over time.
    ///
    /// It runs once, beside the processes, and the run lasts until it has returned. It is never
    /// deployed or crashed. The other faults do reach it, so its publishes can fail.
    pub fn client<F>(
        mut self,
        client: impl Fn(Broker, Remote<T>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.setup
            .clients
            .push(Box::new(move |broker, remote| client(broker, remote).map(Ok).boxed()));
        self
    }

    /// Adds a check of your state and the queues, once the work is done and the processes have shut
    /// down. It fails by panicking, as an `assert!` does.
    pub fn check(mut self, check: impl Fn(&T, &Queues) + Send + Sync + 'static) -> Self {
        self.setup.checks.push(Box::new(move |state, queues| {
            check(state, &queues);
            ready(()).boxed_local()
        }));
        self
    }

    /// As [`check`](Self::check), for one that has to ask a [real server](Self::real_io).
    pub fn check_async<F>(mut self, check: impl Fn(T, Queues) -> F + Send + Sync + 'static) -> Self
    where
        T: Clone,
        F: Future<Output = ()> + 'static,
    {
        self.setup
            .checks
            .push(Box::new(move |state, queues| check(state.clone(), queues).boxed_local()));
        self
    }

    /// Lets the state be a handle to a real server, as `TestDatabase` of the PostgreSQL crate is. Each run
    /// begins with `prepare`. The clock runs at its real speed while `is_busy` is true, which must be
    /// whenever an answer of the server is awaited. Such runs begin on today's date, and
    /// [do not repeat](Breach::NotRepeatable).
    pub fn real_io<F>(
        mut self,
        prepare: impl Fn(T) -> F + Send + Sync + 'static,
        is_busy: fn(&T) -> bool,
    ) -> Self
    where
        T: Clone,
        F: Future<Output = Result<(), BoxError>> + 'static,
    {
        let prepare = Box::new(move |state: &T| prepare(state.clone()).boxed_local());
        self.setup.real_io = Some(RealIo { prepare, is_busy });
        self.allow(Breach::NotRepeatable)
    }

    /// How many of each process run at once: one by default, and at least.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.setup.replicas = replicas.max(1);
        self
    }

    /// The faults to choose from, each with its weight. The default is all of them, with crashes the
    /// most frequent. With none, only the timing varies.
    pub fn faults(mut self, weighted: impl IntoIterator<Item = (Fault, u32)>) -> Self {
        self.setup.faults = weighted.into_iter().filter(|&(_, weight)| weight > 0).collect();
        self
    }

    /// How many faults a run has at most, up to 1,000. The default is 3.
    pub fn most_faults(mut self, most: usize) -> Self {
        self.setup.most_faults = most.min(1000);
        self
    }

    /// The seeds to play. The default is `0..200`. The variable `SIMULATION_SEED` overrides it.
    pub fn seeds(mut self, seeds: Range<u64>) -> Self {
        self.search.seeds = seeds;
        self
    }

    /// How long the processes run on after the queues are empty, for tasks such as an outbox's relay.
    /// The default is a minute, and the most a year.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.setup.linger = linger.min(Duration::from_secs(365 * 24 * 3600));
        self
    }

    /// After how many steps a run counts as one that never ends. A step is an event, an await or a jump
    /// of the clock. The default is 100,000, and 1,000 more for each message.
    pub fn most_steps(mut self, most: usize) -> Self {
        self.setup.most_steps = Some(most);
        self
    }

    /// How long one run may take by the real clock before it counts as [blocked](Breach::Blocked).
    /// The default is a minute.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.search = self.search.time_limit(limit);
        self
    }

    /// Lets runs pass in spite of this finding, where it is what you intend. A run that is
    /// [blocked](Breach::Blocked) fails all the same. Your check does not run after one that is
    /// [unfinished](Breach::Unfinished).
    pub fn allow(mut self, breach: Breach) -> Self {
        self.setup.allowed.push(breach);
        self
    }

    /// Plays the seeds, and blocks until it is done. That works in a `#[tokio::test]` too.
    ///
    /// # Panics
    /// With the [`Failure`], if a seed fails. Otherwise as [`try_run`](Self::try_run).
    #[track_caller]
    pub fn run(self) {
        if let Err(failure) = self.try_run() {
            panic!("{failure}");
        }
    }

    /// As [`run`](Self::run), for a test that expects a failure.
    ///
    /// # Errors
    /// The first seed that fails, shrunk.
    ///
    /// # Panics
    /// If there is no process or no seed, or `SIMULATION_SEED` is not a number.
    #[track_caller]
    pub fn try_run(self) -> Result<(), Failure> {
        assert!(
            !self.setup.processes.is_empty(),
            "the simulation has nothing to run: give it a `process`"
        );
        let setup = Arc::new(self.setup);
        // Measuring runs the user's code, so it belongs on the search's thread.
        let extent = OnceLock::new();
        self.search.run(move |seed| {
            Case::generate(&setup, *extent.get_or_init(|| Extent::measure(&setup)), seed)
        })
    }
}

impl<T> fmt::Debug for Simulation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation")
            .field("replicas", &self.setup.replicas)
            .field("faults", &self.setup.faults)
            .field("search", &self.search)
            .finish_non_exhaustive()
    }
}
