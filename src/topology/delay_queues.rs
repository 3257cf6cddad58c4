//! The queues in which delayed messages wait. Every process that declares them must agree on their
//! arguments, in every release.

use std::time::Duration;

use tower_rabbitmq_layers::format::delay::QUEUE;

use super::{
    DELIVERY_LIMIT, Declaration, MESSAGE_TTL, Queue, Role, SideNames, SideQueues, Topology,
    side_queues::dead_letter_to,
};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;

/// Shortest first. A message expires only at the head of its queue, so each has one fixed wait.
pub(crate) const RUNGS: [Duration; 10] = [
    Duration::from_millis(500),
    Duration::from_secs(2),
    Duration::from_secs(8),
    Duration::from_secs(30),
    Duration::from_secs(2 * MINUTE),
    Duration::from_secs(8 * MINUTE),
    Duration::from_secs(30 * MINUTE),
    Duration::from_secs(3 * HOUR),
    Duration::from_secs(24 * HOUR),
    Duration::from_secs(7 * 24 * HOUR),
];

/// Where a message waits between tries, once its target has kept refusing it.
pub(crate) const OVERDUE: &str = "tower-rabbitmq.delay.overdue";
pub(crate) const OVERDUE_WAIT: Duration = Duration::from_secs(30);

/// A relay reads no body, so a message that keeps coming back is not what ends its process. Before
/// RabbitMQ 4.0, -1 would not mean that there is no limit.
const RETURNS_ALLOWED: i32 = 1_000_000;

/// They lead back through the default exchange, so that there is no binding to lose.
pub(crate) fn side_queues() -> SideQueues {
    let names = SideNames::new()
        .rung_prefix(format!("{QUEUE}.wait."))
        .retry_exchange("")
        .dead_letter_exchange("");
    SideQueues { names, replicated: true, ..SideQueues::of(QUEUE) }
}

impl Topology {
    /// Adds the queues that [delayed messages](crate::delay) need. They are 14 quorum queues, whose
    /// names begin with `tower-rabbitmq.delay`, and all services of a virtual host share them.
    pub fn delay_queues(self) -> Self {
        let side = side_queues();
        let relayed = losing_nothing(QUEUE, &side.dead_letter())
            .argument(DELIVERY_LIMIT, RETURNS_ALLOWED)
            .side_names(side.names.clone());
        let overdue_millis = i64::try_from(OVERDUE_WAIT.as_millis()).unwrap_or(i64::MAX);
        let overdue = losing_nothing(OVERDUE, QUEUE).argument(MESSAGE_TTL, overdue_millis);
        // A relay knows each rung by one name.
        let rung = |wait| Queue { role: Role::Rung, ..side.safe_rung(wait) };
        self.with(side.declare_set_aside())
            .with(RUNGS.map(rung).map(Declaration::Queue))
            .with([overdue, relayed].map(Declaration::Queue))
    }
}

/// A queue that keeps what it gives up until the queue `next` has confirmed it.
fn losing_nothing(name: &str, next: &str) -> Queue {
    dead_letter_to(Queue::quorum(name), "", next.to_owned()).dead_lettering_at_least_once()
}
