//! Faults of the library that the audit finds, and that are not fixed yet.
//!
//! An entry excuses a violation only if its own cause is seen in the run. A test fails when an entry
//! no longer occurs, so whoever fixes a fault must take it off the list.

use tower::{load_shed::error::Overloaded, timeout::error::Elapsed};

use crate::{
    audit::{
        Audit,
        Breach::{self, *},
        Violation,
        history::Delivery,
        order::MOVED_BACK_AFTER_RETURNS,
    },
    scenario::{Layer, Scenario},
};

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

    fn is_outside_the_shared_limit(&self, is_wanted: fn(&Layer) -> bool) -> bool {
        let layers = &self.scenario.layers;
        let limit = layers.iter().position(|layer| matches!(layer, Layer::SharedLimit(_)));
        limit.is_some_and(|limit| layers[..limit].iter().any(is_wanted))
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
