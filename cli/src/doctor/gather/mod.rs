//! Reads the facts: through the management API if there is one, and otherwise as far as AMQP can.

mod access;
mod amqp;
mod keys;
mod management;
mod rejected;
mod routes;

use std::collections::BTreeSet;

use tower_rabbitmq::{
    Broker,
    inspect::{Declaration, Layout, Probe, QueueShape},
};

pub(super) use self::management::Management;
use super::{
    Doctor,
    facts::{
        AccessFacts, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DeadLetterRouting, Facts, Kind,
        QueueFacts,
    },
};
use crate::failed::{Exit, Failed, Result};

#[derive(Clone, Copy)]
pub(super) enum Depth {
    Thorough,
    /// The settings may not be those of its workers. Unless it `is_ours`, it is meant to have no side queues.
    Glance {
        is_ours: bool,
    },
}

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

pub(super) async fn facts(
    doctor: &Doctor,
    broker: &Broker,
    mut side: Layout,
    depth: Depth,
) -> Result<Facts> {
    let probe = &Probe::new(broker)?;
    let source = &side.source().to_owned();
    let mut found = match &doctor.management {
        Some(management) => management.queues(probe.version(), &side).await?,
        None if !probe.can_ask_of(source) => {
            return Err(Failed::bad_input(
                "before RabbitMQ 4.0, examining a queue whose name is not in Latin-1 takes --management",
            ));
        }
        None => {
            let expected = expected(doctor, &side, depth)?;
            let rungs = queues_of(&expected).filter(|queue| side.is_rung(&queue.name));
            let twins =
                rungs.map(|rung| QueueShape { name: Layout::twin_of(&rung.name), ..rung.clone() });
            let of_a_worker = doctor.workers_rungs(broker, &side).await?.into_iter().map(|it| it.0);
            let guesses = queues_of(&expected).cloned().chain(twins).chain(of_a_worker);
            amqp::queues(probe, source, guesses.collect()).await?
        }
    };
    if found.lacks(source) {
        return Err(Failed(Exit::NoSuchQueue, format!("there is no queue {source:?}")));
    }

    for queue in &mut found.queues {
        if queue.is_down {
            found.not_checked.push(format!("the policies of {:?}, which is down", queue.name));
        }
        queue.route = dead_letter_route(doctor, broker, queue).await?;
        if queue.ready.is_none() && !queue.length_limits().is_empty() && queue.can_be_asked() {
            queue.ready =
                broker.queue_status(&queue.name).await.ok().flatten().map(|it| it.messages.into());
        }
    }
    let return_route = route(doctor, broker, "", side.retry_exchange(), source).await?;

    // A side queue that is missing should be like those that exist.
    side.set_replicated(
        found.queues.iter().all(|it| it.name == *source || it.kind == Kind::Quorum),
    );
    let is_a_stream = found.queues.iter().any(|it| it.name == *source && it.is_stream());
    let expected = if is_a_stream { Vec::new() } else { expected(doctor, &side, depth)? };
    let names = queues_of(&expected).map(|queue| queue.name.clone());
    let missing =
        names.filter(|name| found.lacks(name) && found.lacks(&Layout::twin_of(name))).collect();

    let mut facts = Facts {
        version: probe.version(),
        management_url: doctor.management.as_ref().map(|it| it.http.base.clone()),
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
    if facts.side.rejects() {
        rejected::follow(doctor, broker, &mut facts).await?;
    }
    if let Depth::Thorough = depth {
        access::try_out(probe, &mut facts).await?;
        access::add_patterns(doctor, &mut facts).await?;
    }
    Ok(facts)
}

/// One queue and where its dead letters go; `None` if it is missing or cannot be read.
pub(super) async fn queue(
    doctor: &Doctor,
    broker: &Broker,
    name: &str,
) -> Result<Option<QueueFacts>> {
    let probe = &Probe::new(broker)?;
    let mut queues = match &doctor.management {
        Some(management) => management.queues_named(probe.version(), &[name.to_owned()]).await?,
        None if !probe.can_ask_of(name) => Vec::new(),
        None => amqp::queues(probe, name, Vec::new()).await?.queues,
    };
    let Some(queue) = queues.pop() else { return Ok(None) };
    Ok(Some(QueueFacts { route: dead_letter_route(doctor, broker, &queue).await?, ..queue }))
}

async fn dead_letter_route(
    doctor: &Doctor,
    broker: &Broker,
    queue: &QueueFacts,
) -> Result<DeadLetterRouting> {
    let Some(exchange) = queue.text(DEAD_LETTER_EXCHANGE) else {
        return Ok(DeadLetterRouting::NoExchange);
    };
    // With no key set, a message keeps its own. That of one sent by name is the queue's name.
    let key = queue.text(DEAD_LETTER_KEY).unwrap_or(&queue.name);
    route(doctor, broker, &queue.name, exchange, key).await
}

async fn route(
    doctor: &Doctor,
    broker: &Broker,
    from: &str,
    exchange: &str,
    key: &str,
) -> Result<DeadLetterRouting> {
    match &doctor.management {
        Some(management) => management.route(from, exchange, key).await,
        None => amqp::route(broker, from, exchange, key).await,
    }
}

fn expected(doctor: &Doctor, side: &Layout, depth: Depth) -> Result<Vec<Declaration>> {
    Ok(match depth {
        Depth::Thorough => side.declare_all(&doctor.settings.retry_policy())?,
        Depth::Glance { is_ours: true } => side.declare_set_aside(),
        Depth::Glance { is_ours: false } => Vec::new(),
    })
}

fn queues_of(steps: &[Declaration]) -> impl Iterator<Item = &QueueShape> {
    steps.iter().filter_map(|step| match step {
        Declaration::Queue(queue) => Some(queue),
        _ => None,
    })
}
