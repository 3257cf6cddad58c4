use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{
            AtomicBool, AtomicU16, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::Context,
    time::Duration,
};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{Message, interrupted::InterruptedRuns};
use crate::{Shutdown, Verdict};

/// A reason may quote an error, so there is no end to the different ones.
const MOST_INCIDENTS: usize = 8;
/// Longer than the usual time between two health probes.
const TROUBLE_SHOWS_FOR: Duration = Duration::from_secs(60);
const DAMAGE_SHOWS_FOR: Duration = Duration::from_secs(5 * 60);
const SLOW_FROM: Duration = Duration::from_secs(5);

/// Something that a layer [reports](Source::report) for health, the metrics or the log. It decides nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Observation<'a> {
    /// Something is wrong for now. Health is degraded for a minute, with these words.
    Trouble(&'a str),
    /// Something went wrong once, and needs a person. Health is degraded for five minutes.
    Damage(&'a str),
    /// A run has ended, and the message waits to [run again in place](crate::settle::run_in_place).
    WaitsInPlace {
        message: &'a Message,
        verdict: Verdict,
        error_text: &'a str,
        wait: Duration,
        run_took: Duration,
    },
    /// The next run in place begins.
    RunsAgain { message: &'a Message },
    /// A message had been handled already, and is not run.
    Duplicate,
    /// A breaker is open, until a [`BreakerClosed`](Self::BreakerClosed). After a failed probe it
    /// is open `again`.
    BreakerOpened { again: bool },
    /// A breaker that this consumer saw open no longer is.
    BreakerClosed,
    /// The run of a [routing slip](crate::slip) has ended, at its last step or before.
    RunEnded { message: &'a Message, pipeline: Option<&'a str>, step: &'a str, is_early: bool },
}

/// Hears the [`Observation`]s of one [driver's](crate::driver::Driver::set_observer) stack.
pub trait Observer: Send + Sync {
    /// It is called in the layer's own task, and must not block.
    fn observe(&self, observation: Observation<'_>);
}

/// The consumer that a message came from, as layers see it. It owns no channel.
#[derive(Clone, Debug)]
pub struct Source(Arc<SourceInner>);

#[derive(Debug)]
struct SourceInner {
    queue: String,
    virtual_host: OnceLock<String>,
    scope: OnceLock<String>,
    prefetch: AtomicU16,
    subscriptions: usize,
    shutdown: Shutdown,
    is_paused: AtomicBool,
    on_resume: Notify,
    is_ordered: AtomicBool,
    /// False for the messages of a test, which nothing will settle.
    has_driver: bool,
    refusal: OnceLock<String>,
    degradations: Mutex<Vec<Weak<str>>>,
    max_message_size: AtomicUsize,
    incidents: Mutex<VecDeque<Incident>>,
    resting: AtomicUsize,
    interrupted: InterruptedRuns,
    driver_waker: AtomicWaker,
    /// Weak, since a message may outlive its consumer, and that one's gauges must not.
    observer: OnceLock<Weak<dyn Observer>>,
}

#[derive(Debug)]
struct Incident {
    reason: String,
    since: Instant,
    shows_for: Duration,
}

impl Source {
    /// A source for messages that a test builds.
    pub fn new(queue: impl Into<String>, prefetch: u16, shutdown: &Shutdown) -> Self {
        Self::in_group(queue.into(), prefetch, 1, shutdown.clone(), false)
    }

    pub(crate) fn in_group(
        queue: String,
        prefetch: u16,
        subscriptions: usize,
        shutdown: Shutdown,
        has_driver: bool,
    ) -> Self {
        Self(Arc::new(SourceInner {
            queue,
            virtual_host: OnceLock::new(),
            scope: OnceLock::new(),
            prefetch: prefetch.into(),
            subscriptions,
            shutdown,
            is_paused: AtomicBool::new(false),
            on_resume: Notify::new(),
            is_ordered: AtomicBool::new(false),
            has_driver,
            refusal: OnceLock::new(),
            degradations: Mutex::default(),
            max_message_size: AtomicUsize::new(crate::format::limits::DEFAULT_MAX_BODY_SIZE),
            incidents: Mutex::default(),
            resting: AtomicUsize::new(0),
            interrupted: InterruptedRuns::default(),
            driver_waker: AtomicWaker::new(),
            observer: OnceLock::new(),
        }))
    }

    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// The virtual host of the queue. It is `/` for a message that a test built.
    pub fn virtual_host(&self) -> &str {
        self.0.virtual_host.get().map_or("/", String::as_str)
    }

    pub(crate) fn set_virtual_host(&self, name: String) {
        let _ = self.0.virtual_host.set(name);
    }

    /// The name under which to record that a message has been handled. That is the queue's, but each
    /// reader of a stream gets every message, so one that has a name has a scope of its own.
    pub fn scope(&self) -> &str {
        self.0.scope.get().unwrap_or(&self.0.queue)
    }

    pub(crate) fn set_scope(&self, scope: String) {
        let _ = self.0.scope.set(scope);
    }

    pub(crate) fn has_driver(&self) -> bool {
        self.0.has_driver
    }

    pub(crate) fn refusal(&self) -> Option<&str> {
        self.0.refusal.get().map(String::as_str)
    }

    /// Only the first call counts.
    pub(crate) fn refuse(&self, why: &str) {
        self.0.refusal.get_or_init(|| why.to_owned());
        self.0.driver_waker.wake();
    }

    /// How many deliveries the consumer may hold at once. For the reader of a stream, its window.
    pub fn prefetch(&self) -> u16 {
        self.0.prefetch.load(Relaxed)
    }

    /// How many deliveries the consumer and the rest of its group may hold at once. They run clones
    /// of one stack, so this is what a layer that shares state among its clones can be given.
    pub fn group_prefetch(&self) -> usize {
        usize::from(self.prefetch()).saturating_mul(self.0.subscriptions)
    }

    /// The consumer's shutdown. It follows the shared one; triggering it stops this consumer alone,
    /// and triggering its [root](Shutdown::root) stops the process.
    pub fn shutdown(&self) -> &Shutdown {
        &self.0.shutdown
    }

    /// Whether the application has paused the consumer. No work [starts](crate::Message::try_start) then.
    pub fn is_paused(&self) -> bool {
        self.0.is_paused.load(SeqCst)
    }

    pub(crate) async fn resumed(&self) {
        while self.is_paused() {
            let resumed = self.0.on_resume.notified();
            if self.is_paused() {
                resumed.await;
            }
        }
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.0.is_paused.store(is_paused, SeqCst);
        self.0.on_resume.notify_waiters();
        self.0.driver_waker.wake();
    }

    pub(crate) fn set_prefetch(&self, prefetch: u16) {
        self.0.prefetch.store(prefetch, Relaxed);
        self.0.driver_waker.wake();
    }

    /// Tells the consumer, for good, that its deliveries must not overtake one another.
    ///
    /// It then stays subscribed until the end of the drain, through a pause too, and hands deliveries
    /// back all at once, in order, by closing its channel.
    pub fn keep_order(&self) {
        // This runs for every message, and a write would bounce the cache line between cores.
        if !self.is_ordered() {
            self.0.is_ordered.store(true, Relaxed);
        }
    }

    /// Whether a layer has called [`keep_order`](Self::keep_order).
    pub fn is_ordered(&self) -> bool {
        self.0.is_ordered.load(Relaxed)
    }

    pub(crate) fn interrupted_runs(&self) -> &InterruptedRuns {
        &self.0.interrupted
    }

    pub(super) fn rest(&self) -> impl Drop + Send + use<> {
        self.0.resting.fetch_add(1, Relaxed);
        self.0.driver_waker.wake();
        Rest(self.clone())
    }

    pub(crate) fn poll_resting(&self, cx: &mut Context<'_>) -> usize {
        self.0.driver_waker.register(cx.waker());
        self.0.resting.load(Relaxed)
    }

    /// Tells the operator of something, through the consumer's health, metrics or log.
    pub fn report(&self, observation: Observation<'_>) {
        match observation {
            Observation::Trouble(reason) => self.note_incident(reason, TROUBLE_SHOWS_FOR),
            Observation::Damage(reason) => self.note_incident(reason, DAMAGE_SHOWS_FOR),
            _ => {
                if let Some(observer) = self.0.observer.get().and_then(Weak::upgrade) {
                    observer.observe(observation);
                }
            }
        }
    }

    pub(crate) fn set_observer(&self, observer: Weak<dyn Observer>) {
        let _ = self.0.observer.set(observer);
    }

    /// The largest body that the consumer's broker takes, in bytes.
    pub fn max_message_size(&self) -> usize {
        self.0.max_message_size.load(Relaxed)
    }

    pub(crate) fn set_max_message_size(&self, bytes: usize) {
        self.0.max_message_size.store(bytes, Relaxed);
    }

    /// Makes health report this consumer as degraded, with `reason`, until the guard is dropped.
    pub fn degrade(&self, reason: impl Into<String>) -> Degradation {
        let reason: Arc<str> = reason.into().into();
        let mut degradations = self.0.degradations.lock();
        degradations.retain(|reason| reason.strong_count() > 0);
        degradations.push(Arc::downgrade(&reason));
        Degradation { _reason: reason }
    }

    /// Awaits `call`, and once that has taken 5 s, has health say so until it ends. `what` names it there,
    /// as in `"the price service"`. It sets no bound. Dropping the future drops `call`.
    pub async fn watch<T>(&self, what: &str, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        if let Ok(answer) = timeout(SLOW_FROM, &mut call).await {
            return answer;
        }
        let _slow = self.degrade(format!("{what} is taking over {SLOW_FROM:?}"));
        call.await
    }

    fn note_incident(&self, reason: &str, shows_for: Duration) {
        let mut incidents = self.0.incidents.lock();
        incidents.retain(|incident| incident.reason != reason);
        if incidents.len() == MOST_INCIDENTS {
            incidents.pop_front();
        }
        incidents.push_back(Incident { reason: reason.into(), since: Instant::now(), shows_for });
    }

    /// The reasons for which the consumer is [degraded](Self::degrade) now.
    pub fn degradations(&self) -> Vec<String> {
        let guards = self.0.degradations.lock();
        let lasting = guards.iter().filter_map(Weak::upgrade).map(|reason| reason.to_string());
        let incidents = self.0.incidents.lock();
        let recent = incidents.iter().filter(|it| it.since.elapsed() < it.shows_for);
        lasting.chain(recent.map(|incident| incident.reason.clone())).collect()
    }
}

struct Rest(Source);

impl Drop for Rest {
    fn drop(&mut self) {
        self.0.0.resting.fetch_sub(1, Relaxed);
    }
}

/// Keeps a consumer degraded until it is dropped. See [`Source::degrade`].
#[derive(Debug)]
#[must_use = "the consumer is degraded only while this lives"]
pub struct Degradation {
    _reason: Arc<str>,
}
