//! Parts of a gauge that several consumers or brokers share.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::Gauge;

/// Adds 1 to a gauge until it is dropped.
#[derive(Debug)]
#[must_use]
pub(crate) struct Raised(Gauge);

impl Raised {
    pub(super) fn new(gauge: &Gauge) -> Self {
        gauge.increment(1);
        Self(gauge.clone())
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

/// Adds a changing number to a gauge until it is dropped.
pub(crate) struct Part {
    gauge: Gauge,
    value: AtomicUsize,
}

impl Part {
    pub(super) fn of(gauge: Gauge) -> Self {
        Self { gauge, value: AtomicUsize::new(0) }
    }

    pub(crate) fn set(&self, value: usize) {
        let before = self.value.swap(value, Relaxed);
        if before != value {
            self.gauge.increment(value as f64 - before as f64);
        }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.set(0);
    }
}
