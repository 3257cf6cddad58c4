//! The metrics of one consumer.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use tower_rabbitmq_layers::{Message, Observation, Verdict, driver::Observer};
use tracing::Span;

use super::{Disposition, Raised, log::log_retry, names, parts::Part, process::record_end};

pub(crate) fn consumer_down(queue: &str) -> Raised {
    Raised::new(&gauge!(names::CONSUMER_DOWN, "queue" => queue.to_owned()))
}

/// Why a consumer starts nothing. It can be paused for several reasons at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PauseReason {
    Unready,
    User,
}

impl PauseReason {
    const ALL: [Self; 2] = [Self::Unready, Self::User];

    fn label(self) -> &'static str {
        match self {
            Self::Unready => "unready",
            Self::User => "user",
        }
    }
}

struct PauseMetrics {
    is_paused: AtomicBool,
    paused: Gauge,
    pauses: Counter,
}

/// Every series whose labels are known is made at once, since an alert on an increase cannot see
/// one that first appears with a count. Dropping it takes back its pauses and open breakers.
pub(crate) struct ConsumeMetrics {
    queue: String,
    by_disposition: [(Counter, Histogram, Option<Counter>); Disposition::ALL.len()],
    by_pause_reason: [PauseMetrics; PauseReason::ALL.len()],
    attempts: Histogram,
    age: Histogram,
    duplicates: Counter,
    stranded: Counter,
    drain_duration: Histogram,
    breaker_opened: Counter,
    breaker_open: Gauge,
    /// This consumer's part of `breaker_open`.
    open_breakers: AtomicU32,
    pub(crate) in_flight: Gauge,
    pub(crate) held: Gauge,
    pub(crate) waiting: Part,
    pub(crate) settling: Part,
}

impl ConsumeMetrics {
    pub(crate) fn new(queue: &str) -> Self {
        names::describe();
        let by_queue = [("queue", queue.to_owned())];
        gauge!(names::CONSUMER_DOWN, &by_queue).increment(0);
        let by_queue_and =
            |key, value: &str| [("queue", queue.to_owned()), (key, value.to_owned())];
        let by_disposition = Disposition::ALL.map(|disposition| {
            let labels = by_queue_and("outcome", disposition.outcome());
            (
                counter!(names::CONSUME_TOTAL, &labels),
                histogram!(names::CONSUME_DURATION, &labels),
                disposition.own_counter(queue),
            )
        });
        let by_pause_reason = PauseReason::ALL.map(|reason| {
            let labels = by_queue_and("reason", reason.label());
            PauseMetrics {
                is_paused: AtomicBool::new(false),
                paused: gauge!(names::PAUSED, &labels),
                pauses: counter!(names::PAUSES, &labels),
            }
        });
        Self {
            queue: queue.to_owned(),
            by_disposition,
            by_pause_reason,
            attempts: histogram!(names::CONSUME_ATTEMPTS, &by_queue),
            age: histogram!(names::MESSAGE_AGE, &by_queue),
            duplicates: counter!(names::DUPLICATES, &by_queue),
            stranded: counter!(names::STRANDED, &by_queue),
            drain_duration: histogram!(names::DRAIN_DURATION, &by_queue),
            breaker_opened: counter!(names::BREAKER_OPENED, &by_queue),
            breaker_open: gauge!(names::BREAKER_OPEN, &by_queue),
            open_breakers: AtomicU32::new(0),
            in_flight: gauge!(names::IN_FLIGHT, &by_queue),
            held: gauge!(names::HELD, &by_queue),
            waiting: Part::of(gauge!(names::UNSETTLED, &by_queue_and("stage", "waiting"))),
            settling: Part::of(gauge!(names::UNSETTLED, &by_queue_and("stage", "settling"))),
        }
    }

    pub(crate) fn started(&self, message: &Message) {
        self.attempts.record(message.envelope().attempt());
        self.age.record(message.envelope().age());
    }

    pub(crate) fn settled(&self, disposition: Disposition, took: Option<Duration>, span: &Span) {
        self.count(disposition, took);
        record_end(span, disposition);
    }

    fn count(&self, disposition: Disposition, took: Option<Duration>) {
        let (total, duration, own) = &self.by_disposition[disposition as usize];
        total.increment(1);
        own.iter().for_each(|own| own.increment(1));
        took.into_iter().for_each(|took| duration.record(took));
    }

    /// Only a change counts, so the consumer's task may say it at every poll.
    pub(crate) fn set_paused(&self, reason: PauseReason, is_paused: bool) {
        let pause = &self.by_pause_reason[reason as usize];
        if pause.is_paused.load(Relaxed) == is_paused {
            return;
        }
        pause.is_paused.store(is_paused, Relaxed);
        if is_paused {
            pause.paused.increment(1);
            pause.pauses.increment(1);
        } else {
            pause.paused.decrement(1);
        }
    }

    /// The first call for a target makes its series, at 0.
    pub(crate) fn failed_forwards(&self, target: String) -> Counter {
        counter!(names::SET_ASIDE_FAILED, "queue" => self.queue.clone(), "target" => target)
    }

    /// The first call for a rung makes its series, at 0.
    pub(crate) fn missed_rungs(&self, rung: String) -> Counter {
        counter!(names::RUNG_MISSING, "queue" => self.queue.clone(), "rung" => rung)
    }

    /// Every consumer of the queue sees the same depth, so they set this and do not add to it.
    pub(crate) fn depth(&self, part: &'static str) -> Gauge {
        gauge!(names::QUEUE_DEPTH, "queue" => self.queue.clone(), "part" => part)
    }

    pub(crate) fn drained(&self, took: Duration, stranded: usize) {
        self.drain_duration.record(took);
        self.stranded.increment(stranded as u64);
    }
}

impl Observer for ConsumeMetrics {
    fn observe(&self, observation: Observation<'_>) {
        match observation {
            Observation::WaitsInPlace { message, verdict, error_text, wait, run_took } => {
                if verdict == Verdict::Retry {
                    log_retry(message, error_text, wait, true);
                }
                self.count(Disposition::in_place(verdict), Some(run_took));
            }
            Observation::RunsAgain { message } => self.started(message),
            Observation::Duplicate => self.duplicates.increment(1),
            Observation::BreakerOpened { again } => {
                self.open_breakers.fetch_add(1, Relaxed);
                self.breaker_open.increment(1);
                self.breaker_opened.increment((!again).into());
            }
            Observation::BreakerClosed => {
                self.open_breakers.fetch_sub(1, Relaxed);
                self.breaker_open.decrement(1);
            }
            Observation::RunEnded { message, pipeline, step, is_early } => {
                let labels = [
                    ("pipeline", pipeline.unwrap_or("none").to_owned()),
                    ("step", step.to_owned()),
                    ("outcome", if is_early { "ended_early" } else { "completed" }.to_owned()),
                ];
                counter!(names::PIPELINE_RUNS, &labels).increment(1);
                histogram!(names::PIPELINE_RUN_DURATION, &labels).record(message.envelope().age());
            }
            _ => {}
        }
    }
}

impl Drop for ConsumeMetrics {
    fn drop(&mut self) {
        self.breaker_open.decrement(*self.open_breakers.get_mut());
        for reason in PauseReason::ALL {
            self.set_paused(reason, false);
        }
    }
}
