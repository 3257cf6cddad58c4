//! Declares a queue so that it means the same on every broker, and decides what to do if it exists
//! with other arguments.

use super::{
    declaring::declare_available,
    inspect::{Inspected, compare, inspect},
    rungs::declare_rung,
};
use crate::{
    topology::{
        DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DELIVERY_LIMIT, Declaration, EXPIRES, MESSAGE_TTL,
        QUEUE_TYPE, Queue, Role, rung::leads_back,
    },
    transport::Connection,
    wire::{BrokerVersion, Error, ErrorKind, Result},
};

pub(super) async fn declare_queue(connection: &dyn Connection, wanted: &Queue) -> Result<()> {
    if wanted.role == Role::SafeRung {
        return declare_rung(connection, wanted).await.map(drop);
    }
    // A queue may exist without what we add, so nothing is added where a refusal would end the connection.
    if !connection.can_refuse(&wanted.name) {
        let plain = wanted.without_additions();
        if plain.drops_when_full() && !wanted.drops_when_full() {
            return Err(Error::invalid(
                "it would drop its oldest message when it is full, and before RabbitMQ 4.0 nothing is added for a name \
                 that is not in Latin-1; give a new queue the `x-overflow` `reject-publish`, and declare one that exists `as_written`",
            ));
        }
        return declare_or_accept(connection, &plain).await.map(drop);
    }
    if wanted.added_route.is_empty() {
        return declare_or_accept(connection, wanted).await.map(drop);
    }
    match declare_with_added_route(connection, wanted).await {
        // The application did not ask for the route, and a consumer keeps its messages without one.
        Err(refusal)
            if refusal.kind() == ErrorKind::AccessRefused
                || refusal.kind() == ErrorKind::InvalidInput =>
        {
            let mut plain = wanted.without_additions().unless_it_exists(Queue::refusing_when_full);
            plain.other_arguments.push(wanted.arguments.clone());
            declare_or_accept(connection, &plain).await?;
            tracing::warn!(queue = wanted.name, %refusal, "declared it without a dead-letter queue");
            Ok(())
        }
        declared => declared,
    }
}

async fn declare_with_added_route(connection: &dyn Connection, wanted: &Queue) -> Result<()> {
    wanted.added_route.iter().try_for_each(Declaration::check)?;
    match declare_or_accept(connection, wanted).await? {
        Made::AsWanted => Box::pin(declare_available(connection, &wanted.added_route)).await,
        Made::Earlier => Ok(()),
    }
}

enum Made {
    AsWanted,
    /// With other arguments.
    Earlier,
}

async fn declare_or_accept(connection: &dyn Connection, wanted: &Queue) -> Result<Made> {
    let sent = as_sent_to(connection.version(), wanted);
    let refusal = match connection.declare(&Declaration::Queue(sent.clone())).await {
        Err(refusal) if refusal.difference().is_some() => refusal,
        Err(crash) if !connection.can_refuse(&wanted.name) && crash.is_a_crash() => {
            let text = "the broker refused it, and before RabbitMQ 4.0 cannot say why when a name is not in Latin-1; it may exist with other arguments";
            return Err(Error::new(ErrorKind::Conflict, text));
        }
        other => return other.map(|()| Made::AsWanted),
    };
    let risks = match wanted.role {
        Role::Application | Role::AsWritten | Role::Temporary => {
            accept_equivalent(connection, wanted, &sent).await?.ok_or(refusal)?
        }
        Role::SetAside | Role::Rung | Role::SafeRung => {
            accept_side_queue(connection, wanted).await?
        }
    };
    for risk in risks {
        tracing::warn!(
            queue = wanted.name,
            "using the existing queue as it is, but {risk}; `tower-rabbitmq doctor` has the remedy"
        );
    }
    Ok(Made::Earlier)
}

/// The arguments with which a broker of this version makes the queue that is wanted.
pub(crate) fn as_sent_to(version: BrokerVersion, wanted: &Queue) -> Queue {
    let queue = with_explicit_type(wanted.clone());
    // On such a version, no limit is the default.
    if version.takes_negative_limits_literally() { without_negative_limit(queue) } else { queue }
}

/// With no type, a queue gets the default of its virtual host.
fn with_explicit_type(queue: Queue) -> Queue {
    match queue.arguments.get(QUEUE_TYPE) {
        Some(_) => queue,
        None => queue.argument(QUEUE_TYPE, "classic"),
    }
}

fn without_negative_limit(mut queue: Queue) -> Queue {
    if queue.number(DELIVERY_LIMIT).is_some_and(i64::is_negative) {
        queue.arguments.remove(DELIVERY_LIMIT);
    }
    queue
}

/// The risks of the existing queue, if this same call made it: in an earlier release, which added less
/// and named no type, or on a broker that has since been upgraded to 4.0.
async fn accept_equivalent(
    connection: &dyn Connection,
    wanted: &Queue,
    refused: &Queue,
) -> Result<Option<Vec<String>>> {
    let mut tried = vec![refused.arguments.clone()];
    for arguments in [&wanted.arguments].into_iter().chain(&wanted.other_arguments) {
        let as_written = Queue { arguments: arguments.clone(), ..wanted.clone() };
        let typed = with_explicit_type(as_written.clone());
        for existing in [typed.clone(), as_written, without_negative_limit(typed)] {
            if tried.contains(&existing.arguments) {
                continue;
            }
            if compare(connection, &existing).await?.is_none() {
                return Ok(Some(source_risks(&existing, wanted, connection.version())));
            }
            tried.push(existing.arguments);
        }
    }
    Ok(None)
}

fn source_risks(existing: &Queue, wanted: &Queue, version: BrokerVersion) -> Vec<String> {
    let mut risks = Vec::new();
    if !existing.has(QUEUE_TYPE) {
        risks.push("it is not classic: it has the default type of its virtual host".into());
    }
    if existing.drops_when_full() && !wanted.drops_when_full() {
        risks.push("it gives up its oldest message when it is full".into());
    }
    if wanted.number(DELIVERY_LIMIT).is_some_and(i64::is_negative) {
        risks.extend(delivery_limit_risk(existing, version));
    }
    risks
}

/// The risks of the existing queue. It fails only for a rung that does not lead back.
async fn accept_side_queue(connection: &dyn Connection, wanted: &Queue) -> Result<Vec<String>> {
    let is_rung = wanted.role == Role::Rung;
    let unusable = |argument: &str| {
        let text = format_args!(
            "the existing queue has an inequivalent {argument}, so messages would not come back from it"
        );
        Err(Error::new(ErrorKind::Conflict, text))
    };
    let existing = match inspect(connection, wanted).await? {
        Inspected::Known(existing) if is_rung && !leads_back(&existing, wanted) => {
            let route = format!("{DEAD_LETTER_EXCHANGE} or {DEAD_LETTER_KEY}");
            return unusable(if existing.has(MESSAGE_TTL) { &route } else { MESSAGE_TTL });
        }
        Inspected::Known(existing) => existing,
        Inspected::Unreadable { argument }
            if is_rung && [DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY].contains(&&*argument) =>
        {
            return unusable(&argument);
        }
        Inspected::Unreadable { argument } => {
            return Ok(vec![format!("it has another {argument}, which may not be safe")]);
        }
    };
    Ok(side_queue_risks(&existing, wanted, connection.version()))
}

fn side_queue_risks(existing: &Queue, wanted: &Queue, version: BrokerVersion) -> Vec<String> {
    let mut risks = Vec::new();
    for argument in [MESSAGE_TTL, EXPIRES, "x-max-length", "x-max-length-bytes"] {
        let value = existing.number(argument);
        if let Some(value) = value.filter(|_| value != wanted.number(argument)) {
            risks.push(format!("its {argument} of {value} limits what it keeps"));
        }
    }
    if existing.auto_delete || !existing.durable {
        risks.push("it is auto-delete or transient, so it can vanish with its messages".into());
    }
    if wanted.is_quorum() && !existing.is_quorum() {
        let kind = existing.text(QUEUE_TYPE).unwrap_or_default().escape_debug();
        risks.push(format!("it is a {kind} queue, where a replicated one was asked for"));
    } else if wanted.dead_letters_at_least_once() && !existing.dead_letters_at_least_once() {
        risks.push("it passes each message back at most once".into());
    }
    // Nothing consumes a rung, so its limit is never reached.
    if wanted.role == Role::SetAside {
        risks.extend(delivery_limit_risk(existing, version));
    }
    risks
}

fn delivery_limit_risk(queue: &Queue, version: BrokerVersion) -> Option<String> {
    Some(match queue.delivery_limit(version)? {
        0 => format!("{version} gives up a message the first time that it is put back there"),
        limit => format!(
            "unless a policy lifts the limit, it gives up a message that is put back more than {limit} times"
        ),
    })
}
