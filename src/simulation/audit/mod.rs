//! The guarantees, as checks on the timeline of a run.
//!
//! `any_stack` and the checks of processes hold whatever the stack is. The others hold for a queue
//! that has [`Promises`], which are all that the audit knows of a scenario. Most checks look at one
//! delivery. A copy names the delivery that it was made from, so what holds for each delivery holds
//! for the whole life of a message, and a fault excuses only the deliveries that it touched.

mod any_stack;
mod attempts;
mod breach;
mod duplicates;
mod ends;
mod excuses;
mod give_ups;
mod history;
mod order;
mod process;
mod progress;
mod promises;
mod reader;
mod set_aside;
mod waits;

use std::{collections::BTreeMap, fmt};

use tower_rabbitmq_layers::Message;

pub use self::{
    breach::{Breach, Violation},
    promises::{Promises, Timeout},
};
use self::{
    history::{Delivery, History},
    process::Standard,
};
use super::{event::Event, names::Names, timeline::Timeline};

/// So long after the bound of its shutdown, a process is killed. Kubernetes' 30 s leave as much
/// after the default bound.
pub(super) const KILLED_AFTER: std::time::Duration = std::time::Duration::from_secs(10);

/// `promises` is by the queue that each stack consumes. What explains the most comes first.
pub(super) fn audit(timeline: &Timeline, promises: &BTreeMap<String, Promises>) -> Vec<Violation> {
    let history = reader::read(timeline);
    let mut findings = Findings { timeline, names: None, violations: Vec::new() };
    findings.add_panics(Breach::Panicked);
    any_stack::check(&history, &timeline.census, promises, &mut findings);
    for (queue, promises) in promises {
        check_promises(queue, &history, promises, &mut findings);
    }
    let standard = if promises.is_empty() { Standard::AnyProgram } else { Standard::Supervisor };
    process::check_timeline(timeline, standard, &mut findings);
    findings.add_panics(Breach::CheckFailed);
    findings.violations
}

fn check_promises(queue: &str, history: &History, promises: &Promises, findings: &mut Findings) {
    let deliveries: Vec<_> = history.deliveries.iter().filter(|it| it.queue == queue).collect();
    for delivery in &deliveries {
        ends::check_delivery(delivery, &deliveries, promises, findings);
        duplicates::check_delivery(delivery, promises, findings);
        attempts::check_delivery(delivery, &deliveries, promises, findings);
        set_aside::check_delivery(delivery, promises, findings);
        waits::check_not_late(delivery, findings);
        process::check_delivery(delivery, promises, findings);
        process::check_pauses(delivery, history, promises, findings);
        progress::check_timeout(delivery, promises, findings);
    }
    give_ups::check(queue, history, promises, findings);
    ends::check_messages(queue, history, &deliveries, findings);
    duplicates::check_deduplication(&deliveries, promises, findings);
    waits::check_not_early(history, &deliveries, promises, findings);
    order::check(queue, history, &deliveries, promises, findings);
    progress::check_health(queue, findings.timeline, history, &deliveries, promises, findings);
}

struct Findings<'a> {
    timeline: &'a Timeline,
    /// Most runs have nothing to name.
    names: Option<Names>,
    violations: Vec<Violation>,
}

impl Findings<'_> {
    fn add(&mut self, breach: Breach, detail: impl fmt::Display) {
        let detail = self.timeline.without_url(&detail.to_string());
        self.violations.push(Violation { breach, detail, location: None });
    }

    /// `what` continues a sentence about the delivery.
    fn blame(&mut self, delivery: &Delivery, breach: Breach, what: impl fmt::Display) {
        let name = self.name(&delivery.message);
        self.add(breach, format_args!("{name} (delivery {}) {what}", delivery.number));
    }

    fn name(&mut self, message: &Message) -> String {
        self.names.get_or_insert_with(|| Names::of(self.timeline)).message(message)
    }

    fn add_panics(&mut self, breach: Breach) {
        for (_, event) in &self.timeline.events {
            let (what, panic) = match (event, breach) {
                (Event::Panicked(panic), Breach::Panicked) => ("the code panicked", panic),
                (Event::CheckFailed(panic), Breach::CheckFailed) => ("the check failed", panic),
                _ => continue,
            };
            let detail = self.timeline.without_url(&format!("{what}{panic}"));
            self.violations.push(Violation { breach, detail, location: panic.location.clone() });
        }
    }
}
