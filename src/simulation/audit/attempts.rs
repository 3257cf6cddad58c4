//! An attempt is charged for work that ran and failed, for nothing else, and within the policy.

use tower_rabbitmq_layers::{HeaderValue, Verdict};

use super::{
    Breach, Findings, Promises,
    history::{Delivery, Work},
};
use crate::simulation::event::{Ending, Worker};

/// A timeout in a queue that does not say so, such as tower's buffer, is free this many times.
const FREE_TIMEOUTS: u32 = 10;
/// A timeout outside a batch is free this many times, while the batches narrow down to one message.
const FREE_BATCH_TIMEOUTS: usize = 3;
const TIMEOUTS_HEADER: &str = "tower-rabbitmq-timeouts";

/// Something for which an attempt may be charged.
pub(super) struct Failure {
    /// How often the message may be tried if it fails in this way.
    pub(super) max_attempts: u32,
    /// What the reason of a dead letter must mention.
    pub(super) error: &'static str,
}

pub(super) fn check_delivery(
    delivery: &Delivery,
    all: &[&Delivery],
    promises: &Promises,
    findings: &mut Findings,
) {
    let first = delivery.message.envelope().attempt();
    if delivery.call.is_some_and(|(_, attempt)| attempt < first) {
        findings.blame(delivery, Breach::FailedWithoutCharge, "was run as an earlier attempt");
    }
    let copied = delivery.forwards.iter().map(|forward| forward.message.envelope().attempt());
    if copied.clone().any(|attempt| attempt < first) {
        findings.blame(delivery, Breach::FailedWithoutCharge, "was copied with an earlier attempt");
    }
    let worked = delivery.work.iter().map(|work| work.attempt);
    // In order, a process goes on with the attempts that it made before it lost its channel.
    let is_resumed = |earlier: &&&Delivery| {
        promises.order_by.is_some()
            && earlier.delivered < delivery.delivered
            && (earlier.id(), &earlier.process) == (delivery.id(), &delivery.process)
    };
    for attempt in first..copied.chain(worked).max().unwrap_or(first) {
        let rounds = all.iter().filter(is_resumed).chain([&delivery]);
        let failures: Vec<_> = rounds.flat_map(|it| failures_at(attempt, it, promises)).collect();
        if failures.is_empty() {
            let what = format_args!("was charged attempt {attempt}, at which nothing failed");
            findings.blame(delivery, Breach::ChargedWithoutFailure, what);
        } else if failures.iter().all(|failure| attempt >= failure.max_attempts) {
            let what = format_args!("was tried again after attempt {attempt}, which was its last");
            findings.blame(delivery, Breach::TooManyAttempts, what);
        }
    }

    for (index, work) in delivery.work.iter().enumerate() {
        let is_charged = match delivery.work.get(index + 1) {
            Some(next) => next.attempt > work.attempt,
            None => delivery.verdict() != Some(Verdict::Defer),
        };
        if !is_charged && must_be_charged(work, delivery, promises) {
            let what =
                format_args!("ended attempt {} with {:?} at no cost", work.attempt, work.ending);
            findings.blame(delivery, Breach::FailedWithoutCharge, what);
        }
    }
}

/// All that may have failed at `attempt` of this delivery. The probe cannot always tell which did.
pub(super) fn failures_at(attempt: u32, delivery: &Delivery, promises: &Promises) -> Vec<Failure> {
    let own = |error| Failure { max_attempts: promises.max_attempts, error };
    let timed_out = |max_attempts| Failure { max_attempts, error: "timed out" };
    let timeout = || promises.timeout.as_ref().map(|it| timed_out(it.max_attempts));
    let timeout_on_the_way = || {
        promises.timeout.iter().flat_map(|it| &it.max_attempts_on_the_way).copied().map(timed_out)
    };
    let mut failures = Vec::new();
    for (index, work) in delivery.work.iter().enumerate().filter(|(_, it)| it.attempt == attempt) {
        let is_alone = is_alone(work);
        match work.ending {
            Ending::Failed { error, .. } => failures.push(own(error)),
            Ending::Outage { error } if !promises.outages_are_free => failures.push(own(error)),
            Ending::Panicked if is_alone => failures.push(own("panicked")),
            Ending::Interrupted if work.worker == Worker::Layer => {
                failures.extend(timeout_on_the_way())
            }
            Ending::Interrupted if is_alone => failures.extend(timeout()),
            // A layer has had the message, so a timeout counts even if no handler has it yet.
            Ending::PassedOn
                if delivery.work.get(index + 1).is_none_or(|it| it.worker == Worker::Layer) =>
            {
                failures.extend(timeout_on_the_way());
            }
            _ => {}
        }
        if work.worker == (Worker::Handler { batch_size: 1 })
            && delivery.has_left_the_batch(work, promises)
        {
            failures.extend(timeout());
        }
    }
    if has_used_its_free_timeouts(delivery, promises) {
        failures.extend(timeout_on_the_way());
    }
    failures
}

fn is_alone(work: &Work) -> bool {
    matches!(work.worker, Worker::Layer | Worker::Handler { batch_size: 1 })
}

fn has_used_its_free_timeouts(delivery: &Delivery, promises: &Promises) -> bool {
    let (Some(timeout), Some(called)) = (&promises.timeout, delivery.called()) else {
        return false;
    };
    let remaining = FREE_TIMEOUTS.saturating_sub(earlier_timeouts(delivery));
    // Only an ordered stack times out more than once in a delivery, and the probe sees only the time.
    let can_reach_the_limit = remaining == 0 || promises.order_by.is_some();
    can_reach_the_limit && delivery.answered.at >= called.at + timeout.after * (remaining + 1)
}

fn earlier_timeouts(delivery: &Delivery) -> u32 {
    let header = delivery.message.properties().headers.get(TIMEOUTS_HEADER);
    header.and_then(HeaderValue::as_i64).and_then(|count| count.try_into().ok()).unwrap_or(0)
}

fn is_a_free_batch_timeout(work: &Work, delivery: &Delivery, promises: &Promises) -> bool {
    // A batch that is halved runs again at once, and one that has timed out only after a pause.
    let in_place = delivery.runs().zip(delivery.runs().skip(1)).filter(|(run, next)| {
        run.ending == Ending::Interrupted
            && run.started < work.started
            && run.ended.at < next.started.at
    });
    promises.batches
        && work.worker != Worker::Layer
        && earlier_timeouts(delivery) as usize + in_place.count() < FREE_BATCH_TIMEOUTS
}

fn must_be_charged(work: &Work, delivery: &Delivery, promises: &Promises) -> bool {
    let has_failed = match work.ending {
        Ending::Failed { .. } => !delivery.has_left_the_batch(work, promises),
        Ending::Outage { .. } => {
            !promises.outages_are_free && !delivery.has_left_the_batch(work, promises)
        }
        Ending::Panicked => is_alone(work) && !delivery.has_left_the_batch(work, promises),
        Ending::Interrupted => {
            is_alone(work)
                && promises.timeout.is_some()
                && !is_a_free_batch_timeout(work, delivery, promises)
        }
        _ => false,
    };
    // The drain hands back what fails in it, and a lost channel has done so already.
    has_failed && work.ended < delivery.withdrawn()
}
