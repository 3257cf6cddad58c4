use std::time::Duration;

use tower_rabbitmq_layers::Message;

use crate::transport::memory::Overflow;

/// What a queue's stack says that it does, which turns on the whole audit for that queue.
///
/// That audit accounts for every run, attempt, wait and copy. So the handler has to
/// [report its work](crate::simulation::custom::World::start_work), and the side queues must have their
/// default names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Promises {
    /// How often a message whose handler fails is tried.
    pub max_attempts: u32,
    /// The stack's timeout.
    pub timeout: Option<Timeout>,
    /// Messages with the same key run in the order in which they were published.
    pub order_by: Option<fn(&Message) -> String>,
    /// The handler takes several messages at once, in a task of its own.
    pub batches: bool,
    /// A message that has succeeded does not run again.
    pub deduplicates: bool,
    /// A failure in an outage costs no attempt.
    pub outages_are_free: bool,
    /// Work that is running when the drain begins is dropped.
    pub interrupts: bool,
    /// The queue's delivery limit, if it has one.
    pub delivery_limit: Option<u32>,
    /// How many messages the queue holds, and what it does with more.
    pub length_limit: Option<(u64, Overflow)>,
    /// The queue goes with its consumer's channel or connection.
    pub is_temporary: bool,
}

/// A timeout in a stack that makes [`Promises`].
#[derive(Clone, Debug)]
pub struct Timeout {
    /// How long it allows.
    pub after: Duration,
    /// How often a message that times out in its handler is tried.
    pub max_attempts: u32,
    /// The same for one that times out on its way there, which may have passed any of the retry layers.
    pub max_attempts_on_the_way: Vec<u32>,
}
