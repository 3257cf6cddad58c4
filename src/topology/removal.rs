use std::fmt;

use tower_rabbitmq_layers::format::limits::check_name;

use super::{Binding, Declaration};
use crate::wire::{Error, Result};

/// Something to take off the broker.
#[derive(Clone, Debug)]
pub(crate) enum Removal {
    Queue(String),
    Exchange(String),
    Binding(Binding),
    /// Those that wait in this queue.
    Messages(String),
}

impl Removal {
    /// Refuses what AMQP cannot carry, before anything is sent.
    pub(crate) fn check(&self) -> Result<()> {
        let why = match self {
            Self::Binding(binding) => Declaration::Binding(binding.clone()).objection(),
            // AMQP reads the empty name as "the queue last declared on this channel".
            Self::Queue(name) | Self::Exchange(name) | Self::Messages(name) if name.is_empty() => {
                Some("a name is empty".to_owned())
            }
            Self::Queue(name) | Self::Exchange(name) | Self::Messages(name) => {
                check_name(name).err()
            }
        };
        why.map_or(Ok(()), |why| Err(Error::invalid(format_args!("cannot {self}: {why}"))))
    }

    /// Whether the broker loses what `step` declared.
    pub(crate) fn undoes(&self, step: &Declaration) -> bool {
        match (self, step) {
            (Self::Queue(name), Declaration::Queue(queue)) => queue.name == *name,
            (Self::Queue(name), Declaration::Binding(binding)) => binding.leads_to_queue(name),
            (Self::Exchange(name), Declaration::Exchange(exchange)) => exchange.name == *name,
            (Self::Exchange(name), Declaration::Binding(binding)) => {
                binding.involves_exchange(name)
            }
            (Self::Binding(removed), Declaration::Binding(binding)) => removed.is_same_as(binding),
            _ => false,
        }
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => write!(f, "delete the queue {name:?}"),
            Self::Exchange(name) => write!(f, "delete the exchange {name:?}"),
            Self::Binding(binding) => {
                write!(f, "remove the {}", Declaration::Binding(binding.clone()))
            }
            Self::Messages(name) => write!(f, "purge the queue {name:?}"),
        }
    }
}
