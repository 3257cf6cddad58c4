use std::collections::BTreeMap;

use parking_lot::Mutex;
use tower_rabbitmq_layers::format::topic_matches;

use crate::{
    topology::{Declaration, Partitions, Queue, Removal, SideNames, SideQueues, Topology},
    wire::Result,
};

/// All that the application has declared, to declare again after the broker may have lost it.
#[derive(Debug, Default)]
pub(crate) struct Declared(Mutex<Calls>);

#[derive(Debug, Default)]
struct Calls {
    /// The steps of each call.
    all: Vec<Vec<Declaration>>,
    /// The same steps, each once, by their [names](Declaration::names).
    by_names: BTreeMap<[String; 3], Vec<Declaration>>,
}

impl Calls {
    /// Gives whether any of them is new.
    fn index(&mut self, steps: &[Declaration]) -> bool {
        let mut is_any_new = false;
        for step in steps {
            let namesakes = self.by_names.entry(step.names().map(str::to_owned)).or_default();
            if !namesakes.contains(step) {
                namesakes.push(step.clone());
                is_any_new = true;
            }
        }
        is_any_new
    }

    fn retain(&mut self, edit: impl FnMut(&mut Vec<Declaration>) -> bool) {
        self.all.retain_mut(edit);
        self.by_names.clear();
        self.index(&self.all.concat());
    }

    /// The steps from these names on, for as long as their names pass `is_in_range`.
    fn from(
        &self,
        names: [&str; 3],
        is_in_range: impl Fn(&[String; 3]) -> bool,
    ) -> impl Iterator<Item = &Declaration> {
        let range = self.by_names.range(names.map(str::to_owned)..);
        range.take_while(move |(names, _)| is_in_range(names)).flat_map(|(_, steps)| steps)
    }
}

impl Declared {
    pub(crate) fn remember(&self, steps: &[Declaration]) {
        let mut calls = self.0.lock();
        if calls.index(steps) || !calls.all.iter().any(|earlier| earlier == steps) {
            calls.all.push(steps.to_vec());
        }
    }

    /// Forgets `source` or its partitions, its side queues and their bindings, and any exchange that was declared with
    /// nothing but these.
    pub(crate) fn forget_with_side_queues(&self, source: &str) {
        let has_partitions = self.queue(&Partitions::queue_at(source, 0)).is_some();
        self.0.lock().retain(|steps| {
            // Side queues with names of their own may be shared, and another call then keeps them.
            let is_the_source = |name: &str| {
                name == source || (has_partitions && Partitions::may_include(source, name))
            };
            let side = queues(steps.iter())
                .find(|queue| is_the_source(&queue.name))
                .map_or_else(|| SideQueues::of(source), SideQueues::of_declared);
            let includes = |name: &str| is_the_source(name) || side.includes(name);
            let is_its_own = |step: &mut Declaration| match step {
                Declaration::Queue(queue) => includes(&queue.name),
                Declaration::Binding(it) if it.is_to_exchange => {
                    has_partitions && it.destination == source
                }
                Declaration::Binding(it) => includes(&it.destination),
                Declaration::Exchange(_) => false,
            };
            let has_shrunk = steps.extract_if(.., is_its_own).count() > 0;
            !has_shrunk || steps.iter().any(|step| !matches!(step, Declaration::Exchange(_)))
        });
    }

    /// Forgets, and returns, what `removal` takes off the broker.
    pub(crate) fn forget(&self, removal: &Removal) -> Vec<Declaration> {
        let mut forgotten = Vec::new();
        self.0.lock().retain(|steps| {
            forgotten.extend(steps.extract_if(.., |step| removal.undoes(step)));
            !steps.is_empty()
        });
        forgotten
    }

    /// Each step once.
    pub(super) fn steps(&self) -> Result<Vec<Declaration>> {
        Topology::new().with(self.0.lock().all.concat()).checked_steps()
    }

    pub(super) fn has(&self, step: &Declaration) -> bool {
        let names = step.names();
        self.0.lock().from(names, |it| *it == names).any(|known| known == step)
    }

    pub(crate) fn queue(&self, name: &str) -> Option<Queue> {
        let names = ["", name, ""];
        queues(self.0.lock().from(names, |it| *it == names)).next().cloned()
    }

    pub(crate) fn rungs(&self, side: &SideQueues) -> Vec<String> {
        let (calls, prefix) = (self.0.lock(), side.rung_prefix());
        let steps = calls.from(["", &prefix, ""], |[exchange, queue, _]| {
            exchange.is_empty() && queue.starts_with(&prefix)
        });
        queues(steps).filter(|it| side.is_rung(&it.name)).map(|it| it.name.clone()).collect()
    }

    pub(crate) fn queues_that(&self, test: impl Fn(&Queue) -> bool) -> Vec<Queue> {
        queues(self.0.lock().all.iter().flatten()).filter(|it| test(it)).cloned().collect()
    }

    /// Whether a declared binding leads from `exchange` to `queue` for `key`, or may do so.
    pub(crate) fn may_route(&self, exchange: &str, key: &str, queue: &str) -> bool {
        let calls = self.0.lock();
        let to = |queue| calls.from([exchange, queue, ""], move |it| it[..2] == [exchange, queue]);
        let kind = to("").find_map(|step| match step {
            Declaration::Exchange(it) if it.name == exchange => Some(it.kind.as_str()),
            _ => None,
        });
        let matches = |pattern: &str| match kind.or(exchange.strip_prefix("amq.")) {
            Some("direct") => pattern == key,
            Some("topic") => topic_matches(pattern, key),
            Some(_) => true,
            // Its type is unknown. A binding without a key is how one that ignores keys is bound.
            None => pattern.is_empty() || topic_matches(pattern, key),
        };
        to(queue).any(|step| {
            matches!(step, Declaration::Binding(it)
                if it.exchange == exchange && it.leads_to_queue(queue) && matches(&it.key))
        })
    }

    /// The side queues of `source`, as the application declared them, but with `names` if given.
    pub(crate) fn side_queues(&self, source: &str, names: Option<&SideNames>) -> SideQueues {
        let mut side = self
            .queue(source)
            .map_or_else(|| SideQueues::of(source), |it| SideQueues::of_declared(&it));
        side.names = names.cloned().unwrap_or(side.names);
        side.replicated = self.queue(&side.dead_letter()).is_some_and(|queue| queue.is_quorum());
        side
    }
}

fn queues<'a>(steps: impl Iterator<Item = &'a Declaration>) -> impl Iterator<Item = &'a Queue> {
    steps.filter_map(|step| match step {
        Declaration::Queue(queue) => Some(queue),
        _ => None,
    })
}
