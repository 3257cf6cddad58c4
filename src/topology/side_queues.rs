//! The queues beside a source queue. Their names and arguments are shared with AceMQ: one argument
//! more or less and the broker refuses whoever declares second.

use std::time::Duration;

use tower_rabbitmq_layers::RetryPolicy;

use super::{DELIVERY_LIMIT, Declaration, Exchange, Queue, Role};
use crate::wire::{Error, Result};

pub(crate) const DEAD_LETTER_EXCHANGE: &str = "acemq.dlx";
pub(crate) const RETRY_EXCHANGE: &str = "acemq.retry";
const DEAD_LETTER_SUFFIX: &str = ".dlq";
const PARKED_SUFFIX: &str = ".parked";
const RUNG_INFIX: &str = ".retry.";
const MOST_RUNGS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct SideQueues {
    pub(crate) source: String,
    pub(crate) replicated: bool,
}

impl SideQueues {
    pub(crate) fn of(source: impl Into<String>) -> Self {
        Self { source: source.into(), replicated: false }
    }

    pub(crate) fn dead_letter(&self) -> String {
        format!("{}{DEAD_LETTER_SUFFIX}", self.source)
    }

    pub(crate) fn parked(&self) -> String {
        format!("{}{PARKED_SUFFIX}", self.source)
    }

    /// Whether `queue` is the source, or one of its side queues.
    pub(crate) fn includes(&self, queue: &str) -> bool {
        [&self.source, &self.dead_letter(), &self.parked()].iter().any(|own| *own == queue)
            || self.is_rung(queue)
    }

    /// Whether `queue` is named as some queue's dead-letter or parked queue is.
    pub(crate) fn is_for_set_aside(queue: &str) -> bool {
        queue.ends_with(DEAD_LETTER_SUFFIX) || queue.ends_with(PARKED_SUFFIX)
    }

    pub(crate) fn rung(&self, delay: Duration) -> String {
        let suffix = match (delay.as_secs(), delay.subsec_millis()) {
            (_, 1..) | (0, _) => format!("{}ms", delay.as_millis()),
            (seconds, _) if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
            (seconds, _) if seconds % 60 == 0 => format!("{}m", seconds / 60),
            (seconds, _) => format!("{seconds}s"),
        };
        format!("{}{RUNG_INFIX}{suffix}", self.source)
    }

    /// Whether `queue` is named as one of the rungs, whatever its delay.
    pub(crate) fn is_rung(&self, queue: &str) -> bool {
        let suffix = queue.strip_prefix(&self.source).and_then(|it| it.strip_prefix(RUNG_INFIX));
        suffix.is_some_and(|suffix| {
            let unit = suffix.trim_start_matches(|it: char| it.is_ascii_digit());
            unit != suffix && ["ms", "s", "m", "h"].contains(&unit)
        })
    }

    /// The source queue, sending what the broker itself gives up on to the dead-letter queue.
    pub(crate) fn wire(&self, source: Queue) -> Queue {
        dead_letter_to(source, DEAD_LETTER_EXCHANGE, self.dead_letter())
    }

    pub(crate) fn declare_set_aside(&self) -> Vec<Declaration> {
        let mut steps = vec![Declaration::Exchange(Exchange::direct(DEAD_LETTER_EXCHANGE))];
        for name in [self.dead_letter(), self.parked()] {
            // Without a limit, so that looking at a message and putting it back costs nothing.
            let queue = if self.replicated {
                Queue::quorum(&name).argument(DELIVERY_LIMIT, -1)
            } else {
                Queue::classic(&name)
            };
            steps.extend([
                Declaration::Queue(Queue { role: Role::SetAside, ..queue }),
                Declaration::binding(&name, DEAD_LETTER_EXCHANGE, &name),
            ]);
        }
        steps
    }

    /// The route from every rung back to the source queue.
    pub(crate) fn declare_return_binding(&self) -> Vec<Declaration> {
        vec![
            Declaration::Exchange(Exchange::direct(RETRY_EXCHANGE)),
            Declaration::binding(&self.source, RETRY_EXCHANGE, &self.source),
        ]
    }

    pub(crate) fn declare_rung(&self, delay: Duration) -> Declaration {
        let queue = if self.replicated {
            Queue::quorum(self.rung(delay))
                .argument("x-dead-letter-strategy", "at-least-once")
                .argument("x-overflow", "reject-publish")
        } else {
            Queue::classic(self.rung(delay))
        };
        let queue =
            queue.argument("x-message-ttl", i64::try_from(delay.as_millis()).unwrap_or(i64::MAX));
        let queue = dead_letter_to(queue, RETRY_EXCHANGE, self.source.clone());
        Declaration::Queue(Queue { role: Role::Rung, ..queue })
    }

    pub(crate) fn declare_rungs(&self, policy: &RetryPolicy) -> Result<Vec<Declaration>> {
        Ok(self.rungs_of(policy)?.into_iter().map(|delay| self.declare_rung(delay)).collect())
    }

    pub(crate) fn rungs_of(&self, policy: &RetryPolicy) -> Result<Vec<Duration>> {
        let rungs: Vec<_> = policy.rungs().take(MOST_RUNGS + 1).collect();
        if rungs.len() > MOST_RUNGS {
            return Err(Error::invalid(format_args!(
                "the retry policy of {:?} needs more than {MOST_RUNGS} rung queues; cap its delay",
                self.source
            )));
        }
        Ok(rungs)
    }
}

fn dead_letter_to(queue: Queue, exchange: &str, key: String) -> Queue {
    queue.argument("x-dead-letter-exchange", exchange).argument("x-dead-letter-routing-key", key)
}
