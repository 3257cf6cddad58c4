use tower_rabbitmq_layers::Message;

use crate::transport::memory::MemoryBroker;

/// The broker at the end of a run, for your [check](super::Simulation::check).
#[derive(Clone, Debug)]
pub struct Queues {
    pub(super) memory: MemoryBroker,
    pub(super) sent: Vec<Message>,
}

impl Queues {
    /// Those of the simulation's [messages](super::Simulation::messages) that this run sent, in order.
    /// Shrinking leaves some out, so work out from these what you expect.
    pub fn sent(&self) -> &[Message] {
        &self.sent
    }

    /// The messages that are left in `queue`, oldest first.
    ///
    /// # Panics
    /// If there is no such queue, so that a misspelt name cannot pass for an empty queue.
    #[track_caller]
    pub fn messages(&self, queue: &str) -> Vec<Message> {
        self.memory.messages(queue)
    }
}
