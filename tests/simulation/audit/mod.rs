//! The guarantees, as checks on the timeline of a run.
//!
//! The audit knows nothing of a scenario but its stacks' [`Promises`]. Most checks look at one
//! delivery. A copy names the delivery that it was made from, so what holds for each delivery holds
//! for the whole life of a message, and a fault excuses only the deliveries that it touched.

mod attempts;
mod duplicates;
mod ends;
mod excuses;
mod give_ups;
mod history;
mod order;
mod process;
mod progress;
mod reader;
mod set_aside;
mod waits;

use std::{collections::BTreeMap, fmt, time::Duration};

use tower_rabbitmq::Message;

use self::history::Delivery;
use crate::{probe::Timeline, scenario::LengthLimit};

/// What a stack says that it does.
#[derive(Clone, Debug)]
pub(crate) struct Promises {
    pub(crate) queue: QueueRules,
    /// How often a message whose handler fails is tried.
    pub(crate) max_attempts: u32,
    pub(crate) timeout: Option<Timeout>,
    /// Messages with the same key run in the order in which they were published.
    pub(crate) order_by: Option<fn(&Message) -> String>,
    /// The handler takes several messages at once, in a task of its own.
    pub(crate) batches: bool,
    /// A message that has succeeded does not run again.
    pub(crate) deduplicates: bool,
    /// A failure in an outage costs no attempt.
    pub(crate) outages_are_free: bool,
    /// Work that is running when the drain begins is dropped.
    pub(crate) interrupts: bool,
}

/// The ways in which the queue itself gives messages up, each of which the guarantees list.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueRules {
    /// Its delivery limit is 0.
    pub(crate) allows_no_return: bool,
    pub(crate) length_limit: Option<LengthLimit>,
    pub(crate) is_classic: bool,
    /// It goes with its consumer's channel or connection.
    pub(crate) is_temporary: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout {
    pub(crate) after: Duration,
    /// How often a message that times out is tried.
    pub(crate) max_attempts: u32,
}

/// The ways to break a guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Breach {
    Lost,
    AckedBeforeConfirm,
    AckedWithoutSuccess,
    WrongQueue,
    SettledTwice,
    RepeatedRun,
    ExtraCopy,
    UndeservedDeadLetter,
    UndeservedParking,
    WrongReason,
    ChargedWithoutFailure,
    FailedWithoutCharge,
    TooManyAttempts,
    Early,
    Late,
    Overtaken,
    StartedInDrain,
    StartedInPause,
    SlowClose,
    LeftOpen,
    ConsumerFailed,
    Unfinished,
    Stalled,
    HiddenStall,
    TimedOutWaiting,
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) breach: Breach,
    pub(crate) detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.breach, self.detail)
    }
}

/// `promises` is by the queue that each stack consumes.
pub(crate) fn audit(timeline: &Timeline, promises: &BTreeMap<String, Promises>) -> Vec<Violation> {
    let history = reader::read(timeline);
    let mut findings = Findings::default();
    for (queue, promises) in promises {
        let deliveries: Vec<_> =
            history.deliveries.iter().filter(|it| it.queue == *queue).collect();
        for delivery in &deliveries {
            ends::check_delivery(delivery, &deliveries, promises, &mut findings);
            duplicates::check_delivery(delivery, promises, &mut findings);
            attempts::check_delivery(delivery, promises, &mut findings);
            set_aside::check_delivery(delivery, promises, &mut findings);
            waits::check_not_late(delivery, &mut findings);
            process::check_delivery(delivery, promises, &mut findings);
            process::check_pauses(delivery, &history, promises, &mut findings);
            progress::check_timeout(delivery, promises, &mut findings);
        }
        give_ups::check(queue, &history, promises, &mut findings);
        ends::check_messages(queue, &history, &deliveries, &mut findings);
        duplicates::check_deduplication(&deliveries, promises, &mut findings);
        waits::check_not_early(&history, &deliveries, promises, &mut findings);
        order::check(queue, &history, &deliveries, promises, &mut findings);
        progress::check_health(queue, timeline, &history, &deliveries, promises, &mut findings);
    }
    process::check_timeline(timeline, &history, &mut findings);
    findings.0
}

#[derive(Default)]
struct Findings(Vec<Violation>);

impl Findings {
    fn add(&mut self, breach: Breach, detail: impl fmt::Display) {
        self.0.push(Violation { breach, detail: detail.to_string() });
    }

    /// `what` continues a sentence about the delivery.
    fn blame(&mut self, delivery: &Delivery, breach: Breach, what: impl fmt::Display) {
        let detail = format!("message {} (delivery {}) {what}", delivery.id(), delivery.number);
        self.0.push(Violation { breach, detail });
    }
}
