//! The queues beside a source queue. Their names are AceMQ's, and in the shared layout so are their
//! arguments: one more or less and the broker refuses whoever declares second.

use std::time::Duration;

use tower_rabbitmq_layers::{Destination, RetryPolicy};

use super::{
    DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DELIVERY_LIMIT, Declaration, Exchange, MESSAGE_TTL,
    Queue, Role, SideNames,
    rung::{SAFE_SUFFIX, declare_inlet, inlet_of, under_other_name},
};
use crate::wire::{Error, Result};

const USUAL_DEAD_LETTER_EXCHANGE: &str = "acemq.dlx";
pub(crate) const RETRY_EXCHANGE: &str = "acemq.retry";
const DEAD_LETTER_SUFFIX: &str = ".dlq";
const PARKED_SUFFIX: &str = ".parked";
const RUNG_INFIX: &str = ".retry.";
const MOST_RUNGS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(crate) struct SideQueues {
    pub(crate) source: String,
    pub(crate) names: SideNames,
    /// Whether the dead-letter and parked queues are quorum queues. Our rungs always are.
    pub(crate) replicated: bool,
    /// Whether the usual names of the rungs are AceMQ's.
    pub(crate) is_shared: bool,
    /// Whether failures that have no queue named for them are rejected, and so left to the source's
    /// own dead-letter exchange.
    pub(crate) rejects: bool,
    /// A temporary queue has no rungs, which would outlive it.
    pub(crate) is_temporary: bool,
    /// Whether copies go back through [inlets](super::rung).
    pub(crate) keeps_keys: bool,
}

impl SideQueues {
    pub(crate) fn of(source: impl Into<String>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    pub(crate) fn of_declared(source: &Queue) -> Self {
        Self {
            names: source.side_names.clone(),
            is_shared: source.is_shared,
            is_temporary: source.role == Role::Temporary,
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
        let stem = match self.source.rsplit_once('.') {
            Some((prefix, _random)) if self.is_temporary => prefix,
            _ => &self.source,
        };
        chosen.clone().unwrap_or_else(|| format!("{stem}{suffix}"))
    }

    pub(crate) fn dead_letter_exchange(&self) -> &str {
        // Nothing is shared with AceMQ there, so it need not take a permission on that exchange.
        let usual = if self.is_temporary { "" } else { USUAL_DEAD_LETTER_EXCHANGE };
        self.names.dead_letter_exchange.as_deref().unwrap_or(usual)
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
            let suffix = suffix.strip_suffix(SAFE_SUFFIX).unwrap_or(suffix);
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
        self.declare_holders(self.set_aside_queues())
    }

    pub(crate) fn declare_dead_letter_queue(&self) -> Vec<Declaration> {
        self.declare_holders(vec![self.dead_letter()])
    }

    fn declare_holders(&self, queues: Vec<String>) -> Vec<Declaration> {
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
        if exchange.is_empty() || self.is_temporary {
            return Vec::new();
        }
        vec![
            Declaration::Exchange(Exchange::direct(exchange)),
            Declaration::binding(&self.source, exchange, &self.source),
        ]
    }

    /// The route by which a copy returns to the source queue with its routing key.
    pub(crate) fn declare_inlet(&self) -> [Declaration; 2] {
        declare_inlet(&inlet_of(&self.source), &self.source)
    }

    /// The rung that keeps each message until the source queue has confirmed it.
    pub(crate) fn safe_rung(&self, delay: Duration) -> Queue {
        let rung = waiting_for(Queue::quorum(self.rung(delay)), delay);
        let rung = if self.keeps_keys {
            rung.argument(DEAD_LETTER_EXCHANGE, inlet_of(&self.source))
        } else {
            self.leading_back(rung)
        };
        let rung = Queue { role: Role::SafeRung, ..rung.dead_lettering_at_least_once() };
        if self.is_shared { under_other_name(&rung) } else { rung }
    }

    fn acemq_rung(&self, delay: Duration) -> Queue {
        let rung = self.leading_back(waiting_for(Queue::classic(self.rung(delay)), delay));
        Queue { role: Role::Rung, ..rung }
    }

    fn leading_back(&self, rung: Queue) -> Queue {
        dead_letter_to(rung, self.retry_exchange(), self.source.clone())
    }

    pub(crate) fn declare_rungs(&self, policy: &RetryPolicy) -> Result<Vec<Declaration>> {
        let delays = self.rungs_of(policy)?;
        let acemq = delays.iter().filter(|_| self.is_shared).map(|&delay| self.acemq_rung(delay));
        let ours = delays.iter().map(|&delay| self.safe_rung(delay));
        Ok(acemq.chain(ours).map(Declaration::Queue).collect())
    }

    pub(crate) fn rungs_of(&self, policy: &RetryPolicy) -> Result<Vec<Duration>> {
        if self.is_temporary {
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

fn waiting_for(rung: Queue, delay: Duration) -> Queue {
    rung.argument(MESSAGE_TTL, i64::try_from(delay.as_millis()).unwrap_or(i64::MAX))
}

pub(super) fn dead_letter_to(queue: Queue, exchange: &str, key: String) -> Queue {
    queue.argument(DEAD_LETTER_EXCHANGE, exchange).argument(DEAD_LETTER_KEY, key)
}
