use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::Shutdown;

/// The consumer that a message came from, as layers see it. It owns no channel.
#[derive(Clone, Debug)]
pub struct Source(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    queue: String,
    prefetch: u16,
    shutdown: Shutdown,
    ordered: Latch,
    marks_starts: Latch,
    has_retry_layer: Latch,
    degradations: Mutex<Vec<Weak<str>>>,
}

impl Source {
    /// A source for messages that a test builds.
    pub fn new(queue: impl Into<String>, prefetch: u16, shutdown: &Shutdown) -> Self {
        Self::of_stack(queue.into(), prefetch, shutdown, Latch::default())
    }

    /// Consumers that run clones of one stack share `marks_starts`.
    pub(crate) fn of_stack(
        queue: String,
        prefetch: u16,
        shutdown: &Shutdown,
        marks_starts: Latch,
    ) -> Self {
        Self(Arc::new(Inner {
            queue,
            prefetch,
            shutdown: shutdown.clone(),
            ordered: Latch::default(),
            marks_starts,
            has_retry_layer: Latch::default(),
            degradations: Mutex::default(),
        }))
    }

    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// How many deliveries the consumer may hold at once.
    pub fn prefetch(&self) -> u16 {
        self.0.prefetch
    }

    /// The consumer's shutdown. It follows the shared one; triggering it stops this consumer alone.
    pub fn shutdown(&self) -> &Shutdown {
        &self.0.shutdown
    }

    /// Tells the consumer, for good, that its deliveries must not overtake one another.
    ///
    /// It then never pauses, stays subscribed until the end of the drain, and hands deliveries
    /// back all at once, in order, by closing its channel.
    pub fn keep_order(&self) {
        self.0.ordered.set();
    }

    /// Whether a layer has called [`keep_order`](Self::keep_order).
    pub fn is_ordered(&self) -> bool {
        self.0.ordered.get()
    }

    /// Makes health report this consumer as degraded, with `reason`, until the guard is dropped.
    pub fn degrade(&self, reason: impl Into<String>) -> Degradation {
        let reason: Arc<str> = reason.into().into();
        let mut degradations = self.0.degradations.lock();
        degradations.retain(|reason| reason.strong_count() > 0);
        degradations.push(Arc::downgrade(&reason));
        Degradation { _reason: reason }
    }

    /// The reasons of the [`degrade`](Self::degrade) guards that are alive.
    pub fn degradations(&self) -> Vec<String> {
        let degradations = self.0.degradations.lock();
        degradations.iter().filter_map(Weak::upgrade).map(|reason| reason.to_string()).collect()
    }

    /// Set once the stack is known to end in a service that says when it starts a message.
    pub(crate) fn marks_starts(&self) -> &Latch {
        &self.0.marks_starts
    }

    pub(crate) fn has_retry_layer(&self) -> &Latch {
        &self.0.has_retry_layer
    }
}

/// Keeps a consumer degraded until it is dropped. See [`Source::degrade`].
#[derive(Debug)]
#[must_use = "the consumer is degraded only while this lives"]
pub struct Degradation {
    _reason: Arc<str>,
}

/// A flag that is only ever set. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Latch(Arc<AtomicBool>);

impl Latch {
    pub(crate) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Reads first: this runs for every message, and a write would bounce the cache line.
    pub(crate) fn set(&self) {
        if !self.get() {
            self.0.store(true, Relaxed);
        }
    }
}
