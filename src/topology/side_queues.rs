//! The queues beside a source queue. Their names and arguments are shared with AceMQ: one argument
//! more or less and the broker refuses whoever declares second.

use std::time::Duration;

use tower_rabbitmq_layers::{Destination, RetryPolicy};

use super::{DELIVERY_LIMIT, Declaration, Exchange, Queue, Role, SideNames};
use crate::wire::{Error, Result};

const DEAD_LETTER_EXCHANGE: &str = "acemq.dlx";
pub(crate) const RETRY_EXCHANGE: &str = "acemq.retry";
const DEAD_LETTER_SUFFIX: &str = ".dlq";
const PARKED_SUFFIX: &str = ".parked";
const RUNG_INFIX: &str = ".retry.";
const MOST_RUNGS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct SideQueues {
    pub(crate) source: String,
    pub(crate) names: SideNames,
    pub(crate) replicated: bool,
    /// Whether failures that have no queue named for them are rejected, and so left to the source's
    /// own dead-letter exchange.
    pub(crate) rejects: bool,
    pub(crate) has_rungs: bool,
}

impl SideQueues {
    pub(crate) fn of(source: impl Into<String>) -> Self {
        let names = SideNames::default();
        Self { source: source.into(), names, replicated: false, rejects: false, has_rungs: true }
    }

    pub(crate) fn of_declared(source: &Queue) -> Self {
        let is_temporary = source.role == Role::Temporary;
        Self {
            names: source.side_names.clone(),
            rejects: is_temporary,
            has_rungs: !is_temporary,
            ..Self::of(&source.name)
        }
    }

    pub(crate) fn dead_letter(&self) -> String {
        self.named(&self.names.dead_letter_queue, DEAD_LETTER_SUFFIX)
    }

    pub(crate) fn parked(&self) -> String {
        self.named(&self.names.parked_queue, PARKED_SUFFIX)
    }

    pub(crate) fn rung_prefix(&self) -> String {
        self.named(&self.names.rung_prefix, RUNG_INFIX)
    }

    fn named(&self, chosen: &Option<String>, suffix: &str) -> String {
        chosen.clone().unwrap_or_else(|| format!("{}{suffix}", self.source))
    }

    pub(crate) fn dead_letter_exchange(&self) -> &str {
        self.names.dead_letter_exchange.as_deref().unwrap_or(DEAD_LETTER_EXCHANGE)
    }

    pub(crate) fn retry_exchange(&self) -> &str {
        self.names.retry_exchange.as_deref().unwrap_or(RETRY_EXCHANGE)
    }

    /// Whether a message for `destination` is rejected, and not copied.
    pub(crate) fn is_rejected(&self, destination: &Destination) -> bool {
        match destination {
            Destination::DeadLetter => self.rejects && self.names.dead_letter_queue.is_none(),
            Destination::Parked => self.rejects && self.names.parked_queue.is_none(),
            _ => false,
        }
    }

    /// The dead-letter and parked queues, as far as they are used.
    pub(crate) fn set_aside_queues(&self) -> Vec<String> {
        let both =
            [(Destination::DeadLetter, self.dead_letter()), (Destination::Parked, self.parked())];
        let used = both.into_iter().filter(|(destination, _)| !self.is_rejected(destination));
        let mut names: Vec<_> = used.map(|(_, name)| name).collect();
        names.dedup();
        names
    }

    /// A message that is set aside in its own queue would fail there for ever.
    pub(crate) fn check_names(&self) -> Result<()> {
        if self.set_aside_queues().contains(&self.source) {
            return Err(Error::invalid(format_args!(
                "{:?} is named as its own side queue",
                self.source
            )));
        }
        Ok(())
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
        self.rung_prefix() + &suffix
    }

    /// Whether `queue` is named as one of the rungs, whatever its delay.
    pub(crate) fn is_rung(&self, queue: &str) -> bool {
        let suffix = queue.strip_prefix(&self.rung_prefix());
        suffix.is_some_and(|suffix| {
            let unit = suffix.trim_start_matches(|it: char| it.is_ascii_digit());
            unit != suffix && ["ms", "s", "m", "h"].contains(&unit)
        })
    }

    /// The source queue, sending what the broker itself gives up on to the dead-letter queue.
    pub(crate) fn wire(&self, source: Queue) -> Queue {
        if self.is_rejected(&Destination::DeadLetter) {
            return source;
        }
        dead_letter_to(source, self.dead_letter_exchange(), self.dead_letter())
    }

    pub(crate) fn declare_set_aside(&self) -> Vec<Declaration> {
        let queues = self.set_aside_queues();
        let exchange =
            Some(self.dead_letter_exchange()).filter(|it| !it.is_empty() && !queues.is_empty());
        let mut steps =
            Vec::from_iter(exchange.map(|name| Declaration::Exchange(Exchange::direct(name))));
        for name in queues {
            // Without a limit, so that looking at a message and putting it back costs nothing.
            let queue = if self.replicated {
                Queue::quorum(&name).argument(DELIVERY_LIMIT, -1)
            } else {
                Queue::classic(&name)
            };
            steps.push(Declaration::Queue(Queue { role: Role::SetAside, ..queue }));
            steps.extend(exchange.map(|exchange| Declaration::binding(&name, exchange, &name)));
        }
        steps
    }

    /// The route from every rung back to the source queue.
    pub(crate) fn declare_return_binding(&self) -> Vec<Declaration> {
        let exchange = self.retry_exchange();
        if exchange.is_empty() || !self.has_rungs {
            return Vec::new();
        }
        vec![
            Declaration::Exchange(Exchange::direct(exchange)),
            Declaration::binding(&self.source, exchange, &self.source),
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
        let queue = dead_letter_to(queue, self.retry_exchange(), self.source.clone());
        Declaration::Queue(Queue { role: Role::Rung, ..queue })
    }

    pub(crate) fn declare_rungs(&self, policy: &RetryPolicy) -> Result<Vec<Declaration>> {
        Ok(self.rungs_of(policy)?.into_iter().map(|delay| self.declare_rung(delay)).collect())
    }

    pub(crate) fn rungs_of(&self, policy: &RetryPolicy) -> Result<Vec<Duration>> {
        if !self.has_rungs {
            return Ok(Vec::new());
        }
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
