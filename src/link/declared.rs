use parking_lot::Mutex;

use super::queues::declare_queue;
use crate::{
    topology::{Declaration, Queue, SideQueues, Topology},
    transport::Connection,
    wire::{ErrorKind, Result},
};

/// All that the application has declared, to declare again after the broker may have lost it.
#[derive(Debug, Default)]
pub(crate) struct Declared(Mutex<Topology>);

impl Declared {
    pub(crate) fn remember(&self, steps: &[Declaration]) {
        let mut topology = self.0.lock();
        *topology = std::mem::take(&mut *topology).with(steps.iter().cloned());
    }

    pub(crate) async fn restore(&self, connection: &dyn Connection) -> Result<()> {
        let topology = self.0.lock().clone();
        declare_available(connection, topology.checked_steps()?).await
    }

    pub(crate) fn queue(&self, name: &str) -> Option<Queue> {
        self.0.lock().queues().find(|queue| queue.name == name).cloned()
    }

    pub(crate) fn rungs(&self, side: &SideQueues) -> Vec<String> {
        let topology = self.0.lock();
        topology.queues().map(|queue| &queue.name).filter(|it| side.is_rung(it)).cloned().collect()
    }

    /// The side queues of `source`, in the shape that the application gave them.
    pub(crate) fn side_queues(&self, source: &str) -> SideQueues {
        let side = SideQueues::of(source);
        let dead_letter = side.dead_letter();
        let replicated =
            self.0.lock().queues().any(|queue| queue.name == dead_letter && queue.is_quorum());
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
