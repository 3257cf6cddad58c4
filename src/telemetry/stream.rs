//! The metrics that the reader of a stream has beside a consumer's.

use metrics::{Counter, Gauge, counter, gauge};

use super::names;

pub(crate) struct StreamMetrics {
    /// It and `stopped` are set, not added to, so that they outlast a reader that has failed.
    pub(crate) lag: Gauge,
    pub(crate) stopped: Gauge,
    pub(crate) active: Gauge,
    pub(crate) missed: Counter,
    pub(crate) store_failures: Counter,
}

impl StreamMetrics {
    pub(crate) fn new(stream: &str, reader: &str) -> Self {
        let labels = [("queue", stream.to_owned()), ("reader", reader.to_owned())];
        let metrics = Self {
            lag: gauge!(names::STREAM_LAG, &labels),
            stopped: gauge!(names::STREAM_STOPPED, &labels),
            active: gauge!(names::STREAM_ACTIVE, &labels),
            missed: counter!(names::STREAM_MISSED, &labels),
            store_failures: counter!(names::STREAM_STORE_FAILURES, &labels),
        };
        metrics.stopped.set(0);
        metrics
    }
}
