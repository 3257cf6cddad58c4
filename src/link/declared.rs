use parking_lot::Mutex;

use super::queues::declare_queue;
use crate::{
    topology::{Declaration, Queue, SideQueues, Topology},
    transport::Connection,
    wire::{ErrorKind, Result},
};

/// All that the application has declared, to declare again after the broker may have lost it.
#[derive(Debug, Default)]
pub(crate) struct Declared {
    /// The steps of each call.
    calls: Mutex<Vec<Vec<Declaration>>>,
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
        let side = SideQueues::of(source);
        let is_its_own = |step: &Declaration| match step {
            Declaration::Queue(queue) => side.includes(&queue.name),
            Declaration::Binding(binding) => side.includes(&binding.queue),
            Declaration::Exchange(_) => false,
        };
        self.calls.lock().retain_mut(|steps| {
            let has_shrunk = steps.extract_if(.., |step| is_its_own(step)).count() > 0;
            !has_shrunk || steps.iter().any(|step| !matches!(step, Declaration::Exchange(_)))
        });
    }

    pub(crate) async fn restore(&self, connection: &dyn Connection) -> Result<()> {
        let topology = Topology::new().with(self.calls.lock().concat());
        declare_available(connection, topology.checked_steps()?).await
    }

    pub(crate) fn queue(&self, name: &str) -> Option<Queue> {
        self.calls.lock().iter().flatten().find_map(|step| match step {
            Declaration::Queue(queue) if queue.name == name => Some(queue.clone()),
            _ => None,
        })
    }

    pub(crate) fn rungs(&self, side: &SideQueues) -> Vec<String> {
        let calls = self.calls.lock();
        let rungs = calls.iter().flatten().filter_map(|step| match step {
            Declaration::Queue(queue) if side.is_rung(&queue.name) => Some(queue.name.clone()),
            _ => None,
        });
        rungs.collect()
    }

    /// The side queues of `source`, in the shape that the application gave them.
    pub(crate) fn side_queues(&self, source: &str) -> SideQueues {
        let side = SideQueues::of(source);
        let replicated = self.queue(&side.dead_letter()).is_some_and(|queue| queue.is_quorum());
        SideQueues { replicated, ..side }
    }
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
