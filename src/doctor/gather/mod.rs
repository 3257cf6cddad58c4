//! Reads the facts: through the management API if there is one, and otherwise as far as AMQP can.

mod access;
mod amqp;
mod keys;
mod management;
mod rejected;

use std::collections::BTreeSet;

pub(super) use self::management::Management;
use super::{
    Doctor,
    facts::{
        AccessFacts, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DeadLetterRouting, Facts, Kind,
        QueueFacts,
    },
};
use crate::{
    broker::Broker,
    topology::{Declaration, Queue, SideQueues, rung::other_name},
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

/// A source queue and its side queues.
#[derive(Default)]
pub(super) struct Found {
    pub(super) queues: Vec<QueueFacts>,
    /// Those that may exist, and whose arguments could not be read.
    unread: BTreeSet<String>,
    highest_priority: Option<i64>,
    not_checked: Vec<String>,
}

impl Found {
    fn lacks(&self, name: &str) -> bool {
        !self.unread.contains(name) && self.queues.iter().all(|queue| queue.name != name)
    }
}

pub(super) async fn facts(doctor: &Doctor, broker: &Broker, mut side: SideQueues) -> Result<Facts> {
    let connection = &*broker.consuming().current()?;
    let source = &side.source.clone();
    let mut found = match &doctor.management {
        Some(management) => management.queues(&side).await?,
        None if !connection.can_refuse(source) => {
            return Err(Error::invalid(
                "before RabbitMQ 4.0, examining a queue whose name is not in Latin-1 takes --management",
            ));
        }
        None => amqp::queues(connection, source, &expected(doctor, &side)?).await?,
    };
    if found.lacks(source) {
        return Err(Error::new(ErrorKind::NotFound, format_args!("there is no queue {source:?}")));
    }

    for queue in &mut found.queues {
        queue.route = dead_letter_route(doctor, connection, queue).await?;
    }
    let return_route = route(doctor, connection, "", side.retry_exchange(), source).await?;

    // A side queue that is missing should be like those that exist.
    side.replicated = found.queues.iter().all(|it| it.name == *source || it.kind == Kind::Quorum);
    let expected = expected(doctor, &side)?;
    let names = queues_of(&expected).map(|queue| queue.name.clone());
    let missing =
        names.filter(|name| found.lacks(name) && found.lacks(&other_name(name))).collect();

    let mut facts = Facts {
        version: connection.version(),
        virtual_host: doctor.login.virtual_host.clone(),
        access: AccessFacts { username: doctor.login.username.clone(), ..AccessFacts::default() },
        side,
        queues: found.queues,
        missing,
        expected,
        return_route,
        highest_priority: found.highest_priority,
        not_checked: found.not_checked,
    };
    keys::follow(doctor, &mut facts).await?;
    if facts.workers_reject() {
        rejected::follow(doctor, connection, &mut facts).await?;
    }
    access::try_out(broker, &mut facts).await?;
    access::add_patterns(doctor, &mut facts).await?;
    Ok(facts)
}

/// One queue and where its dead letters go; `None` if it is missing or cannot be read.
pub(super) async fn queue(
    doctor: &Doctor,
    broker: &Broker,
    name: &str,
) -> Result<Option<QueueFacts>> {
    let connection = &*broker.consuming().current()?;
    let mut queues = match &doctor.management {
        Some(management) => management.queues_named(&[name.to_owned()]).await?,
        None if !connection.can_refuse(name) => Vec::new(),
        None => amqp::queues(connection, name, &[]).await?.queues,
    };
    let Some(queue) = queues.pop() else { return Ok(None) };
    Ok(Some(QueueFacts { route: dead_letter_route(doctor, connection, &queue).await?, ..queue }))
}

async fn dead_letter_route(
    doctor: &Doctor,
    connection: &dyn Connection,
    queue: &QueueFacts,
) -> Result<DeadLetterRouting> {
    let Some(exchange) = queue.text(DEAD_LETTER_EXCHANGE) else {
        return Ok(DeadLetterRouting::NoExchange);
    };
    // With no key set, a message keeps its own. That of one sent by name is the queue's name.
    let key = queue.text(DEAD_LETTER_KEY).unwrap_or(&queue.name);
    route(doctor, connection, &queue.name, exchange, key).await
}

async fn route(
    doctor: &Doctor,
    connection: &dyn Connection,
    from: &str,
    exchange: &str,
    key: &str,
) -> Result<DeadLetterRouting> {
    match &doctor.management {
        Some(management) => management.route(from, exchange, key).await,
        None => amqp::route(connection, from, exchange, key).await,
    }
}

fn expected(doctor: &Doctor, side: &SideQueues) -> Result<Vec<Declaration>> {
    let rungs = side.declare_rungs(&doctor.settings.retry_policy())?;
    let steps = [side.declare_set_aside(), side.declare_return_binding(), rungs].concat();
    steps.iter().try_for_each(Declaration::check)?;
    Ok(steps)
}

fn queues_of(steps: &[Declaration]) -> impl Iterator<Item = &Queue> {
    steps.iter().filter_map(|step| match step {
        Declaration::Queue(queue) => Some(queue),
        _ => None,
    })
}
