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
    subscriptions: usize,
    shutdown: Shutdown,
    is_ordered: AtomicBool,
    degradations: Mutex<Vec<Weak<str>>>,
}

impl Source {
    /// A source for messages that a test builds.
    pub fn new(queue: impl Into<String>, prefetch: u16, shutdown: &Shutdown) -> Self {
        Self::in_group(queue.into(), prefetch, 1, shutdown.clone())
    }

    pub(crate) fn in_group(
        queue: String,
        prefetch: u16,
        subscriptions: usize,
        shutdown: Shutdown,
    ) -> Self {
        Self(Arc::new(Inner {
            queue,
            prefetch,
            subscriptions,
            shutdown,
            is_ordered: AtomicBool::new(false),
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

    /// How many deliveries the consumer and the rest of its group may hold at once. They run clones
    /// of one stack, so this is what a layer that shares state among its clones can be given.
    pub fn group_prefetch(&self) -> usize {
        usize::from(self.0.prefetch).saturating_mul(self.0.subscriptions)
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
        // This runs for every message, and a write would bounce the cache line between cores.
        if !self.is_ordered() {
            self.0.is_ordered.store(true, Relaxed);
        }
    }

    /// Whether a layer has called [`keep_order`](Self::keep_order).
    pub fn is_ordered(&self) -> bool {
        self.0.is_ordered.load(Relaxed)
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
}

/// Keeps a consumer degraded until it is dropped. See [`Source::degrade`].
#[derive(Debug)]
#[must_use = "the consumer is degraded only while this lives"]
pub struct Degradation {
    _reason: Arc<str>,
}
