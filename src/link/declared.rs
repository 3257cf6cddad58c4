use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tower_rabbitmq_layers::format::topic_matches;

use super::queues::declare_queue;
use crate::{
    topology::{Declaration, Queue, Removal, SideNames, SideQueues, Topology},
    transport::Connection,
    wire::{ErrorKind, Result},
};

/// All that the application has declared, to declare again after the broker may have lost it.
#[derive(Debug, Default)]
pub(crate) struct Declared {
    /// The steps of each call.
    calls: Mutex<Vec<Vec<Declaration>>>,
    /// Rises whenever steps are forgotten.
    edition: AtomicUsize,
}

impl Declared {
    pub(crate) fn remember(&self, steps: &[Declaration]) {
        let mut calls = self.calls.lock();
        if !calls.iter().any(|earlier| earlier == steps) {
            calls.push(steps.to_vec());
        }
    }

    /// Forgets `source`, its side queues and their bindings, and any exchange that was declared with
    /// nothing but these.
    pub(crate) fn forget_with_side_queues(&self, source: &str) {
        self.calls.lock().retain_mut(|steps| {
            // Side queues with names of their own may be shared, and another call then keeps them.
            let side = queues(steps)
                .find(|queue| queue.name == source)
                .map_or_else(|| SideQueues::of(source), SideQueues::of_declared);
            let is_its_own = |step: &mut Declaration| match step {
                Declaration::Queue(queue) => side.includes(&queue.name),
                Declaration::Binding(binding) => {
                    !binding.is_to_exchange && side.includes(&binding.destination)
                }
                Declaration::Exchange(_) => false,
            };
            let has_shrunk = steps.extract_if(.., is_its_own).count() > 0;
            !has_shrunk || steps.iter().any(|step| !matches!(step, Declaration::Exchange(_)))
        });
        self.edition.fetch_add(1, Relaxed);
    }

    /// Forgets, and returns, what `removal` takes off the broker.
    pub(crate) fn forget(&self, removal: &Removal) -> Vec<Declaration> {
        let mut forgotten = Vec::new();
        self.calls.lock().retain_mut(|steps| {
            forgotten.extend(steps.extract_if(.., |step| removal.undoes(step)));
            !steps.is_empty()
        });
        self.edition.fetch_add(1, Relaxed);
        forgotten
    }

    /// Each step once, in the order in which they are declared. One that is forgotten before its turn is
    /// passed over, or it would undo the application's delete.
    pub(super) fn steps(&self) -> Result<impl Iterator<Item = Declaration>> {
        let edition = self.edition.load(Relaxed);
        let steps = Topology::new().with(self.calls.lock().concat()).checked_steps()?;
        Ok(steps
            .into_iter()
            .filter(move |step| self.edition.load(Relaxed) == edition || self.has(step)))
    }

    pub(super) fn has(&self, step: &Declaration) -> bool {
        self.calls.lock().iter().any(|steps| steps.contains(step))
    }

    pub(crate) fn queue(&self, name: &str) -> Option<Queue> {
        self.queues_that(|queue| queue.name == name).into_iter().next()
    }

    pub(crate) fn rungs(&self, side: &SideQueues) -> Vec<String> {
        self.queues_that(|queue| side.is_rung(&queue.name)).into_iter().map(|it| it.name).collect()
    }

    pub(crate) fn queues_that(&self, test: impl Fn(&Queue) -> bool) -> Vec<Queue> {
        self.calls
            .lock()
            .iter()
            .flat_map(|steps| queues(steps))
            .filter(|it| test(it))
            .cloned()
            .collect()
    }

    /// Whether a declared binding leads from `exchange` to `queue` for `key`, or may do so.
    pub(crate) fn may_route(&self, exchange: &str, key: &str, queue: &str) -> bool {
        let calls = self.calls.lock();
        let mut steps = calls.iter().flatten();
        let kind = steps.clone().find_map(|step| match step {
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
        steps.any(|step| {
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

fn queues(steps: &[Declaration]) -> impl Iterator<Item = &Queue> {
    steps.iter().filter_map(|step| match step {
        Declaration::Queue(queue) => Some(queue),
        _ => None,
    })
}

pub(crate) async fn declare(connection: &dyn Connection, step: &Declaration) -> Result<()> {
    step.check()?;
    let declared = match step {
        Declaration::Queue(queue) => declare_queue(connection, queue).await,
        _ => connection.declare(step).await,
    };
    declared.map_err(|error| error.context(format_args!("cannot declare {step}")))
}

/// Passes over a classic queue whose node is down, which must not stop work on the others.
pub(crate) async fn declare_available(
    connection: &dyn Connection,
    steps: &[Declaration],
) -> Result<()> {
    for step in steps {
        match declare(connection, step).await {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                tracing::warn!(%cause, "going on without it")
            }
            other => other?,
        }
    }
    Ok(())
}
