//! Faults of the library that the audit finds, and that are not fixed yet.
//!
//! An entry excuses a violation only if its own cause is seen in the run. A test fails when an entry
//! no longer occurs, so whoever fixes a fault must take it off the list.

use crate::{
    audit::{
        Audit,
        Breach::{self, *},
        Violation,
        history::Delivery,
        order::MOVED_BACK_AFTER_RETURNS,
    },
    scenario::Scenario,
};

pub(crate) struct KnownFault {
    pub(crate) description: &'static str,
    breaches: &'static [Breach],
    has_its_cause: fn(&Case<'_>) -> bool,
}

/// A delivery that the audit blames, and its surroundings.
struct Case<'a> {
    audit: &'a Audit,
    delivery: &'a Delivery,
}

pub(crate) const KNOWN_FAULTS: &[KnownFault] = &[KnownFault {
    description: "to run a suspect alone, an ordered consumer sends its neighbours to the back",
    breaches: &[Overtaken],
    has_its_cause: |case| {
        let of_queue =
            || case.audit.history.deliveries.values().filter(|it| it.queue == case.delivery.queue);
        let key = |delivery: &Delivery| delivery.message.envelope().message_type().to_owned();
        let mut moved = of_queue()
            .filter(|it| it.calls.is_empty() && key(it) == key(case.delivery))
            .flat_map(Delivery::stored_forwards)
            .filter(|forward| forward.sent < case.delivery.ended);
        moved.any(|forward| {
            let mut held = of_queue().filter(|it| (it.delivered..it.ended).contains(&forward.sent));
            held.any(|it| it.returns >= MOVED_BACK_AFTER_RETURNS)
        })
    },
}];

impl KnownFault {
    pub(crate) fn explains(&self, violation: &Violation, _: &Scenario, audit: &Audit) -> bool {
        let Some(number) = violation.delivery else { return false };
        let case = Case { audit, delivery: &audit.history.deliveries[&number] };
        self.breaches.contains(&violation.breach) && (self.has_its_cause)(&case)
    }
}

/// The violations that no known fault explains.
pub(crate) fn unexplained(scenario: &Scenario, audit: &Audit) -> Vec<Violation> {
    let is_known =
        |violation| KNOWN_FAULTS.iter().any(|it| it.explains(violation, scenario, audit));
    audit.violations.iter().filter(|violation| !is_known(violation)).cloned().collect()
}
