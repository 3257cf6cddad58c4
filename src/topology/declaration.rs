use std::fmt;

use tower_rabbitmq_layers::{
    Headers,
    format::{
        delay,
        limits::{check_name, table_size},
    },
};

use super::{Binding, Exchange, Queue, Role, partitions::ALTERNATE_EXCHANGE};
use crate::wire::{Error, Result};

/// One step of a topology.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Declaration {
    Exchange(Exchange),
    Queue(Queue),
    Binding(Binding),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Exchange(String),
    Queue(String),
}

impl Declaration {
    pub(crate) fn binding(
        queue: impl Into<String>,
        exchange: impl Into<String>,
        key: impl Into<String>,
    ) -> Self {
        Self::Binding(Binding::queue(queue, exchange).key(key))
    }

    /// What equal steps have in common, and few others do.
    pub(crate) fn names(&self) -> [&str; 3] {
        match self {
            Self::Exchange(it) => [&it.name, "", ""],
            Self::Queue(it) => ["", &it.name, ""],
            Self::Binding(it) => [&it.exchange, &it.destination, &it.key],
        }
    }

    /// The queues and exchanges that it makes or joins.
    pub(crate) fn subjects(&self) -> Vec<Subject> {
        match self {
            Self::Exchange(it) => vec![Subject::Exchange(it.name.clone())],
            Self::Queue(it) => {
                let of_its_route = it.added_route.iter().flat_map(Self::subjects);
                of_its_route.chain([Subject::Queue(it.name.clone())]).collect()
            }
            Self::Binding(it) => {
                let to = if it.is_to_exchange { Subject::Exchange } else { Subject::Queue };
                vec![Subject::Exchange(it.exchange.clone()), to(it.destination.clone())]
            }
        }
    }

    /// It is declared once the steps of all earlier stages have been.
    pub(crate) fn stage(&self) -> u8 {
        match self {
            Self::Binding(it) if it.comes_last => 5,
            Self::Binding(_) => 4,
            // A dead-letter queue that the application names comes before one that we would add. And no
            // delayed message is taken before the queues in which it waits exist.
            Self::Queue(it) if !it.added_route.is_empty() || it.name == delay::QUEUE => 3,
            // A queue that is refused gets no side queues.
            Self::Queue(it) if matches!(it.role, Role::SetAside | Role::Rung | Role::SafeRung) => 2,
            // A partitioned queue that is refused for its number gets no partitions.
            Self::Exchange(it) if it.arguments.contains_key(ALTERNATE_EXCHANGE) => 0,
            Self::Exchange(_) | Self::Queue(_) => 1,
        }
    }

    /// Refuses what AMQP cannot carry, before anything is sent.
    pub(crate) fn check(&self) -> Result<()> {
        let refusal = |why| Err(Error::invalid(format_args!("cannot declare {self}: {why}")));
        self.objection().map_or(Ok(()), refusal)
    }

    pub(super) fn objection(&self) -> Option<String> {
        let named = |name: &str| {
            if name.is_empty() { Err("a name is empty".to_owned()) } else { check_name(name) }
        };
        match self {
            Self::Exchange(it) => {
                named(&it.name).and(named(&it.kind)).and(table_size(&it.arguments).map(drop))
            }
            Self::Queue(it) => named(&it.name).and(table_size(&it.arguments).map(drop)),
            Self::Binding(it) => named(&it.destination)
                .and(named(&it.exchange))
                .and(check_name(&it.key))
                .and(table_size(&it.arguments).map(drop)),
        }
        .err()
    }
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(it) => {
                write!(f, "{} exchange {:?}", it.kind.escape_debug(), it.name)?;
                write_arguments(f, &it.arguments)
            }
            Self::Queue(it) => {
                let kind = match it.text(super::QUEUE_TYPE) {
                    Some("quorum") => "quorum queue",
                    Some("stream") => "stream",
                    _ => "classic queue",
                };
                write!(f, "{kind} {:?}", it.name)?;
                write_arguments(f, &it.arguments)
            }
            Self::Binding(it) => {
                let kind = if it.is_to_exchange { "exchange " } else { "" };
                write!(
                    f,
                    "binding {:?} -> {kind}{:?} for key {:?}",
                    it.exchange, it.destination, it.key
                )?;
                write_arguments(f, &it.arguments)
            }
        }
    }
}

fn write_arguments(f: &mut fmt::Formatter<'_>, arguments: &Headers) -> fmt::Result {
    for (name, value) in arguments.iter().filter(|(name, _)| *name != super::QUEUE_TYPE) {
        write!(f, " {}=", name.escape_debug())?;
        match (value.as_str(), value.as_i64()) {
            (Some(text), _) => write!(f, "{text:?}"),
            (_, Some(number)) => write!(f, "{number}"),
            _ => write!(f, "{value:?}"),
        }?;
    }
    Ok(())
}
