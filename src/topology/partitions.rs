//! Several queues behind one name, each with the messages of some keys.
//!
//! The name is that of a direct exchange, which routes by a key's slot. What has no slot goes through its
//! alternate exchange to the first partition. RabbitMQ compares the names of alternate exchanges when one
//! is declared again, and this one has the number of partitions in it, so another number is refused.

use std::time::Duration;

use tower_rabbitmq_layers::{
    RetryPolicy,
    format::partition::{SLOTS, routing_key},
};

use super::{Binding, Exchange, Queue, SideNames, SideQueues, Topology};
use crate::wire::{Error, ErrorKind, Result};

pub(super) const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
const INFIX: &str = ".partition-";

#[derive(Clone, Debug)]
pub(crate) struct Partitions {
    name: String,
    count: usize,
}

impl Partitions {
    pub(crate) fn new(name: impl Into<String>, count: usize) -> Result<Self> {
        let name = name.into();
        if !(1..=SLOTS.into()).contains(&count) {
            return Err(Error::invalid(format_args!(
                "{name:?} cannot have {count} partitions, only from 1 to {SLOTS}"
            )));
        }
        Ok(Self { name, count })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn queue_at(name: &str, number: usize) -> String {
        format!("{name}{INFIX}{number}")
    }

    /// Whether `queue` is named as a partition of `name`, whatever their number.
    pub(crate) fn may_include(name: &str, queue: &str) -> bool {
        let number = queue.strip_prefix(name).and_then(|rest| rest.strip_prefix(INFIX));
        number.is_some_and(|number| number.parse::<u8>().is_ok())
    }

    pub(crate) fn queues(&self) -> Vec<String> {
        (0..self.count).map(|number| Self::queue_at(&self.name, number)).collect()
    }

    pub(crate) fn queue_of_slot(&self, slot: u8) -> String {
        Self::queue_at(&self.name, usize::from(slot) % self.count)
    }

    pub(crate) fn alternate_exchange(&self) -> String {
        format!("{}.partitions-{}", self.name, self.count)
    }

    /// `names`, under which all partitions share one dead-letter and one parked queue.
    pub(crate) fn side_names(&self, names: SideNames) -> SideNames {
        let whole = SideQueues { names: names.clone(), ..SideQueues::of(&self.name) };
        names.dead_letter_queue(whole.dead_letter()).parked_queue(whole.parked())
    }

    /// For a declaration that the broker has refused.
    pub(crate) fn explain(&self, refusal: Error) -> Error {
        match refusal.difference() {
            Some(it) if it.argument == ALTERNATE_EXCHANGE => {
                refusal.context(self.has_another_number())
            }
            _ => refusal,
        }
    }

    pub(crate) fn has_another_number(&self) -> Error {
        let Self { name, count } = self;
        let text = format_args!(
            "{name:?} exists, but not with {count} partitions; the manual's page on order says how to change their number"
        );
        Error::new(ErrorKind::Conflict, text)
    }
}

impl Topology {
    /// Adds `count` quorum queues like `queue`, from 1 to 96, and an exchange with its name that deals
    /// messages out to them by their [keys](crate::Outgoing::ordered_by). They share `{queue}.dlq` and
    /// `{queue}.parked`. [`Worker::partitions`](crate::Worker::partitions) declares and consumes this.
    pub fn partitioned_queue(self, queue: impl Into<Queue>, count: usize) -> Self {
        let model = queue.into();
        let partitions = match Partitions::new(&model.name, count) {
            Ok(_) if !model.is_quorum() || model.needs_a_consumer() => Err(Error::invalid(
                format_args!("the partitions of {:?} must be lasting quorum queues", model.name),
            )),
            partitions => partitions,
        };
        match partitions {
            Ok(partitions) => self.with_partitions(&partitions, &model),
            Err(error) => Self { error: Some(error), ..self },
        }
    }

    fn with_partitions(mut self, partitions: &Partitions, model: &Queue) -> Self {
        let (name, alternate) = (partitions.name(), partitions.alternate_exchange());
        let side_names = partitions.side_names(model.side_names.clone());
        // An ordered message waits in place, so there are no rungs.
        let policy = RetryPolicy::fixed(1, Duration::ZERO);
        for name in partitions.queues() {
            let queue = Queue { name, side_names: side_names.clone(), ..model.clone() };
            self = self.replicated_work_queue(queue.single_active_consumer(), &policy);
        }
        for slot in 0..SLOTS {
            let binding = Binding::queue(partitions.queue_of_slot(slot), name);
            self = self.binding(binding.key(routing_key(slot)));
        }
        let for_the_rest = Binding::queue(partitions.queue_of_slot(0), &alternate);
        self.exchange(Exchange::direct(name).argument(ALTERNATE_EXCHANGE, alternate.as_str()))
            .exchange(Exchange::fanout(alternate))
            .binding(Binding { comes_last: true, ..for_the_rest })
    }
}
