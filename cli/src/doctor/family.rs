//! Sorts a virtual host's queues into those that are consumed, and those that stand beside them.

use std::collections::BTreeMap;

use tower_rabbitmq::{
    inspect::{BrokerVersion, Layout},
    topology::SideNames,
};

use super::QueueFacts;

/// Delayed messages enter here, and wait in the queues whose names go on from this. Those in
/// `.overdue` cannot be delivered, so that queue stands by itself.
pub(crate) const DELAYS: &str = "tower-rabbitmq.delay";

/// A queue and its side queues, as far as they exist and have the usual names.
#[derive(Clone, Debug, Default)]
pub(crate) struct Family {
    pub(crate) name: String,
    /// The queue, or its partitions. There is none if only its failures are left.
    pub(crate) sources: Vec<String>,
    pub(crate) dead: Option<String>,
    pub(crate) parked: Option<String>,
    pub(crate) rungs: Vec<String>,
}

impl Family {
    pub(super) fn all(version: BrokerVersion, queues: &BTreeMap<String, QueueFacts>) -> Vec<Self> {
        let mut families = BTreeMap::new();
        for queue in queues.keys() {
            let is_rung_of = |stem: &&str| {
                queues.contains_key(*stem)
                    && Layout::new(version, stem, SideNames::new(), false)
                        .is_ok_and(|it| it.is_rung(queue))
            };
            let aided = queue.strip_suffix(".returns").or(queue.strip_suffix(".turn"));
            let delays = Some(DELAYS).filter(|_| {
                queue.strip_prefix(DELAYS).is_some_and(|it| it.starts_with('.') && it != ".overdue")
            });
            let stem = queue.rsplit_once(".retry.").map(|(stem, _)| stem);
            if let Some(name) = queue.strip_suffix(".dlq") {
                Self::entry(&mut families, name).dead = Some(queue.clone());
            } else if let Some(name) = queue.strip_suffix(".parked") {
                Self::entry(&mut families, name).parked = Some(queue.clone());
            } else if let Some(stem) = stem.filter(is_rung_of).or(delays) {
                Self::entry(&mut families, whole_name(stem, queues)).rungs.push(queue.clone());
            } else if !aided.is_some_and(|name| is_an_aid(&queues[queue], name, queues)) {
                Self::entry(&mut families, whole_name(queue, queues)).sources.push(queue.clone());
            }
        }
        families.into_values().collect()
    }

    fn entry<'a>(families: &'a mut BTreeMap<String, Self>, name: &str) -> &'a mut Self {
        families
            .entry(name.to_owned())
            .or_insert_with(|| Self { name: name.to_owned(), ..Self::default() })
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = &String> {
        self.dead.iter().chain(&self.parked)
    }
}

/// An ordered consumer keeps a note or a lock there. An application's `orders.returns` would not be temporary.
fn is_an_aid(queue: &QueueFacts, of: &str, queues: &BTreeMap<String, QueueFacts>) -> bool {
    queue.is_temporary()
        && (queues.contains_key(of) || queues.contains_key(&format!("{of}.partition-0")))
}

/// The name of the partitioned queue that `queue` is a part of, or else its own.
fn whole_name<'a>(queue: &'a str, queues: &BTreeMap<String, QueueFacts>) -> &'a str {
    let whole = queue.rsplit_once(".partition-").filter(|(name, number)| {
        number.parse::<u8>().is_ok()
            && !queues.contains_key(*name)
            && queues.contains_key(&format!("{name}.partition-0"))
            && !queues.contains_key(&format!("{queue}.dlq"))
    });
    whole.map_or(queue, |(name, _)| name)
}
