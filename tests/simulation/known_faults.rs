//! Faults of the library that the audit finds, and that are not fixed yet.
//!
//! An entry excuses a violation only if its own cause is seen in the run. A test fails when an entry
//! no longer occurs, so whoever fixes a fault must take it off the list.

use std::time::Duration;

use tower::{load_shed::error::Overloaded, timeout::error::Elapsed};
use tower_rabbitmq::{Destination, Outcome, Verdict};

use crate::{
    audit::{
        Audit,
        Breach::{self, *},
        Violation,
        history::{Delivery, End, Place, Reply},
        order::MOVED_BACK_AFTER_RETURNS,
        waits::{LONG_WAIT, wait_asked_by},
    },
    probe::{Ending, Worker},
    scenario::{Layer, Scenario},
};

const LONGEST_HOLD: Duration = Duration::from_secs(15 * 60);

pub(crate) struct KnownFault {
    pub(crate) description: &'static str,
    breaches: &'static [Breach],
    has_its_cause: fn(&Case<'_>) -> bool,
}

/// A delivery that the audit blames, and its surroundings.
struct Case<'a> {
    scenario: &'a Scenario,
    audit: &'a Audit,
    delivery: &'a Delivery,
}

pub(crate) const KNOWN_FAULTS: &[KnownFault] = &[
    KnownFault {
        description: "the breaker does not find an error's type under anyhow",
        breaches: &[ChargedWithoutFailure, UndeservedDeadLetter, WrongReason, TooManyAttempts],
        has_its_cause: |case| case.scenario.uses_anyhow && case.had_a_free_outage(),
    },
    KnownFault {
        description: "the breaker's deferral keeps the destination of a dead letter",
        breaches: &[UndeservedDeadLetter, WrongReason],
        has_its_cause: |case| {
            case.had_a_free_outage()
                && case.delivery.verdict() == Some(Verdict::Defer)
                && case.delivery.place_asked_for() == Some(Place::DeadLetters)
        },
    },
    KnownFault {
        description: "deduplication records a success before its forward is confirmed",
        breaches: &[AckedWithoutSuccess, Lost],
        has_its_cause: |case| {
            case.scenario.layers.contains(&Layer::Dedup)
                && case.audit.history.deliveries.values().any(|other| {
                    let is_forwarded =
                        |run: &_| matches!(run, &Ending::Succeeded { forward_to: Some(_) });
                    other.id() == case.delivery.id()
                        && other.runs().any(|run| is_forwarded(&run.ending))
                        && !other
                            .forwards
                            .iter()
                            .any(|it| it.place != Place::Back && it.reply == Reply::Confirmed)
                })
        },
    },
    KnownFault {
        description: "an outer retry layer tries again what an inner one has given up",
        breaches: &[TooManyAttempts, WrongReason],
        has_its_cause: |case| {
            let promises = &case.audit.promises[&case.delivery.queue];
            let last_attempt = case.delivery.work.last().map_or(0, |work| work.attempt);
            let fewest =
                promises.timeout.map_or(u32::MAX, |it| it.max_attempts).min(promises.max_attempts);
            let retry_layers =
                case.scenario.layers.iter().filter(|it| matches!(it, Layer::Retry(_)));
            retry_layers.count() > 1 && last_attempt >= fewest
        },
    },
    KnownFault {
        description: "a timeout in a from_fn layer costs no attempt",
        breaches: &[FailedWithoutCharge],
        has_its_cause: |case| {
            case.delivery
                .work
                .iter()
                .any(|it| it.worker == Worker::Layer && it.ending == Ending::Interrupted)
        },
    },
    KnownFault {
        description: "a timeout outside a batch charges all its members",
        breaches: &[ChargedWithoutFailure, UndeservedDeadLetter, WrongReason, TooManyAttempts],
        has_its_cause: |case| {
            let promises = &case.audit.promises[&case.delivery.queue];
            case.delivery.runs().any(|run| {
                run.worker != Worker::Handler { batch_size: 1 }
                    && case.delivery.has_left_the_batch(run, promises)
            })
        },
    },
    KnownFault {
        description: "until a consumer has started a message, a timeout while queueing costs an attempt",
        breaches: &[ChargedWithoutFailure, UndeservedDeadLetter],
        has_its_cause: |case| {
            let Delivery { outcome, drain, answered, queue, .. } = case.delivery;
            let of_process = case
                .audit
                .history
                .deliveries
                .values()
                .filter(|it| it.drain == *drain && it.queue == *queue);
            let first_run = of_process.flat_map(Delivery::runs).map(|run| run.started).min();
            let timed_out = outcome.as_ref().is_some_and(|it| it.find_error::<Elapsed>().is_some());
            let is_charged_in_place = first_run.is_some_and(|first| {
                case.scenario.layers.contains(&Layer::Order) && case.delivery.calls[0].at < first.at
            });
            is_charged_in_place || (timed_out && first_run.is_none_or(|first| *answered < first))
        },
    },
    KnownFault {
        description: "a handler's own wait is cut to the longest rung or to 15 minutes, or by the drain",
        breaches: &[Early],
        has_its_cause: |case| {
            let delivery = case.delivery;
            let outcome = delivery.outcome.as_ref();
            let granted = match outcome.and_then(Outcome::destination) {
                Some(Destination::Rung(rung)) => Some(*rung),
                _ => outcome.and_then(Outcome::delay),
            };
            let is_cut_in_place = |wait| {
                case.audit.promises[&delivery.queue].order_by.is_some() && case.scenario.layers.iter().any(|layer| {
                    matches!(layer, Layer::Retry(policy) if wait > policy.build().rungs().last().unwrap_or(LONGEST_HOLD))
                })
            };
            delivery.runs().filter_map(wait_asked_by).any(|wait| {
                granted.is_some_and(|granted| granted < wait)
                    || is_cut_in_place(wait)
                    || (wait >= LONG_WAIT && delivery.drain < delivery.ended)
            })
        },
    },
    KnownFault {
        description: "a consumer that loses its channel while it waits for a shared permit keeps the permit",
        breaches: &[Unfinished],
        has_its_cause: |case| {
            case.shares_its_stack()
                && case.of_process().any(|it| it.lost_its_channel && it.calls.is_empty())
        },
    },
    KnownFault {
        description: "a paused consumer that hands back its last delivery keeps the next shared permit",
        breaches: &[Unfinished],
        has_its_cause: |case| {
            let is_handed_back_unrun =
                |it: &Delivery| it.calls.is_empty() && it.end == End::Acked && it.ended < it.drain;
            case.shares_its_stack() && case.of_process().any(is_handed_back_unrun)
        },
    },
    KnownFault {
        description: "tower's load shedding stays in line at a shared limit, and keeps the permit that it gets",
        breaches: &[Unfinished],
        has_its_cause: |case| {
            case.is_outside_the_shared_limit(|layer| *layer == Layer::LoadShed)
                && case.of_process().any(has_error::<Overloaded>)
        },
    },
    KnownFault {
        description: "tower's buffer keeps the shared permit that it awaited for a message that timed out",
        breaches: &[Unfinished],
        has_its_cause: |case| {
            case.is_outside_the_shared_limit(|layer| {
                matches!(layer, Layer::Buffer(_) | Layer::RateLimit)
            }) && case.of_process().any(has_error::<Elapsed>)
        },
    },
    KnownFault {
        description: "to run a suspect alone, an ordered consumer sends its neighbours to the back",
        breaches: &[Overtaken],
        has_its_cause: |case| {
            let of_queue = || {
                case.audit.history.deliveries.values().filter(|it| it.queue == case.delivery.queue)
            };
            let key = |delivery: &Delivery| delivery.message.envelope().message_type().to_owned();
            let mut moved = of_queue()
                .filter(|it| it.calls.is_empty() && key(it) == key(case.delivery))
                .flat_map(Delivery::stored_forwards)
                .filter(|forward| forward.sent < case.delivery.ended);
            moved.any(|forward| {
                let mut held =
                    of_queue().filter(|it| (it.delivered..it.ended).contains(&forward.sent));
                held.any(|it| it.returns >= MOVED_BACK_AFTER_RETURNS)
            })
        },
    },
];

fn has_error<E: std::error::Error + 'static>(delivery: &Delivery) -> bool {
    delivery.outcome.as_ref().is_some_and(|outcome| outcome.find_error::<E>().is_some())
}

impl Case<'_> {
    /// The deliveries to the same process, from any queue.
    fn of_process(&self) -> impl Iterator<Item = &Delivery> {
        self.audit.history.deliveries.values().filter(|it| it.drain == self.delivery.drain)
    }

    /// Whether, in the last process, several subscriptions can wait for the same permit.
    fn shares_its_stack(&self) -> bool {
        self.scenario.lives.last().is_some_and(|life| life.subscriptions > 1)
            || self.scenario.layers.iter().any(|layer| matches!(layer, Layer::SharedLimit(_)))
    }

    fn is_outside_the_shared_limit(&self, is_wanted: fn(&Layer) -> bool) -> bool {
        let layers = &self.scenario.layers;
        let limit = layers.iter().position(|layer| matches!(layer, Layer::SharedLimit(_)));
        limit.is_some_and(|limit| layers[..limit].iter().any(is_wanted))
    }

    fn had_a_free_outage(&self) -> bool {
        self.audit.promises[&self.delivery.queue].outages_are_free
            && self.delivery.runs().any(|run| matches!(run.ending, Ending::Outage { .. }))
    }
}

impl KnownFault {
    pub(crate) fn explains(
        &self,
        violation: &Violation,
        scenario: &Scenario,
        audit: &Audit,
    ) -> bool {
        let Some(number) = violation.delivery else { return false };
        let case = Case { scenario, audit, delivery: &audit.history.deliveries[&number] };
        self.breaches.contains(&violation.breach) && (self.has_its_cause)(&case)
    }
}

/// The violations that no known fault explains.
pub(crate) fn unexplained(scenario: &Scenario, audit: &Audit) -> Vec<Violation> {
    let is_known =
        |violation| KNOWN_FAULTS.iter().any(|it| it.explains(violation, scenario, audit));
    audit.violations.iter().filter(|violation| !is_known(violation)).cloned().collect()
}
