//! The metrics of requesters.

use std::sync::{Arc, OnceLock};

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower_rabbitmq_layers::format::ByRoute;

use super::names;

#[derive(Clone, Copy)]
pub(crate) enum RequestEnd {
    Answered,
    TimedOut,
    Failed,
    /// The call was dropped, as tower's timeout does.
    Cancelled,
}

impl RequestEnd {
    const ALL: [Self; 4] = [Self::Answered, Self::TimedOut, Self::Failed, Self::Cancelled];

    fn label(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::TimedOut => "timed_out",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Default)]
pub(crate) struct RequestMetrics(Mutex<ByRoute<Arc<RequestRoute>>>);

struct RequestRoute {
    in_flight: Gauge,
    by_end: [RequestSeries; RequestEnd::ALL.len()],
}

struct RequestSeries {
    labels: [(&'static str, String); 2],
    /// Made with the route, so that the first failure shows as an increase.
    total: Counter,
    /// Made at its first use, since it has a series for each bucket.
    duration: OnceLock<Histogram>,
}

/// One call, which is counted when this is dropped.
pub(crate) struct RequestRecord {
    route: Arc<RequestRoute>,
    start: Instant,
    end: RequestEnd,
}

impl RequestMetrics {
    pub(crate) fn start(&self, routing_key: &str) -> RequestRecord {
        let route = self.0.lock().get("", routing_key, |_, label| RequestRoute::new(label));
        route.in_flight.increment(1);
        RequestRecord { route, start: Instant::now(), end: RequestEnd::Cancelled }
    }
}

impl RequestRoute {
    fn new(routing_key: &str) -> Arc<Self> {
        let by_end = RequestEnd::ALL.map(|end| {
            let labels =
                [("routing.key", routing_key.to_owned()), ("outcome", end.label().to_owned())];
            let total = counter!(names::REQUEST_TOTAL, &labels);
            RequestSeries { labels, total, duration: OnceLock::new() }
        });
        let in_flight = gauge!(names::REQUEST_IN_FLIGHT, "routing.key" => routing_key.to_owned());
        Arc::new(Self { in_flight, by_end })
    }
}

impl RequestRecord {
    pub(crate) fn set_end(&mut self, end: RequestEnd) {
        self.end = end;
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let RequestSeries { labels, total, duration } = &self.route.by_end[self.end as usize];
        let duration = duration.get_or_init(|| histogram!(names::REQUEST_DURATION, labels));
        duration.record(self.start.elapsed());
        total.increment(1);
        self.route.in_flight.decrement(1);
    }
}

/// Why a reply reached no call.
#[derive(Clone, Copy)]
pub(crate) enum DroppedReply {
    /// It is late, or a duplicate.
    Unawaited,
    /// It has no correlation id.
    Uncorrelated,
}

pub(crate) struct DroppedReplies {
    unawaited: Counter,
    uncorrelated: Counter,
}

impl DroppedReplies {
    pub(crate) fn new() -> Self {
        names::describe();
        Self {
            unawaited: counter!(names::REPLIES_DROPPED, "reason" => "unawaited"),
            uncorrelated: counter!(names::REPLIES_DROPPED, "reason" => "uncorrelated"),
        }
    }

    pub(crate) fn count(&self, reason: DroppedReply) {
        match reason {
            DroppedReply::Unawaited => self.unawaited.increment(1),
            DroppedReply::Uncorrelated => self.uncorrelated.increment(1),
        }
    }
}
