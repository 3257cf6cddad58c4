//! Declares a queue so that it means the same on every broker, and decides what to do if it exists
//! with other arguments.

use super::inspect::{Difference, Inspected, compare, inspect};
use crate::{
    topology::{DELIVERY_LIMIT, Declaration, EXPIRES, QUEUE_TYPE, Queue, Role},
    transport::Connection,
    wire::{BrokerVersion, Error, ErrorKind, Result},
};

const WAIT: &str = "x-message-ttl";
/// A rung that differs in these would not bring its messages back.
const RETURN_ROUTE: [&str; 2] = ["x-dead-letter-exchange", "x-dead-letter-routing-key"];

pub(super) async fn declare_queue(connection: &dyn Connection, wanted: &Queue) -> Result<()> {
    let sent = as_sent_to(connection.version(), wanted);
    let refusal = match connection.declare(&Declaration::Queue(sent.clone())).await {
        Err(refusal) if Difference::of(&refusal).is_some() => refusal,
        Err(crash)
            if !connection.can_refuse(&wanted.name) && crash.to_string() == "INTERNAL_ERROR" =>
        {
            let text = "the broker refused it, and before RabbitMQ 4.0 cannot say why when a name is not in Latin-1; it may exist with other arguments";
            return Err(Error::new(ErrorKind::Conflict, text));
        }
        other => return other,
    };
    let risks = match wanted.role {
        Role::Application | Role::AsWritten | Role::Temporary => {
            accept_equivalent(connection, wanted, &sent).await?.ok_or(refusal)?
        }
        Role::SetAside | Role::Rung => accept_side_queue(connection, wanted).await?,
    };
    for risk in risks {
        tracing::warn!(
            queue = wanted.name,
            "using the existing queue as it is, but {risk}; `tower-rabbitmq doctor` has the remedy"
        );
    }
    Ok(())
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

/// The risks of the existing queue, if this same declaration made it: sent word for word, as
/// version 0.1.0 sends it, or sent to a broker that has since been upgraded to 4.0.
async fn accept_equivalent(
    connection: &dyn Connection,
    wanted: &Queue,
    refused: &Queue,
) -> Result<Option<Vec<String>>> {
    let before_upgrade = without_negative_limit(with_explicit_type(wanted.clone()));
    for existing in [wanted, &before_upgrade] {
        if existing == refused || compare(connection, existing).await?.is_some() {
            continue;
        }
        let risk = match existing.arguments.get(QUEUE_TYPE) {
            Some(_) => delivery_limit_risk(existing, connection.version()),
            None => Some("it is not classic: it has the default type of its virtual host".into()),
        };
        return Ok(Some(risk.into_iter().collect()));
    }
    Ok(None)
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
        Inspected::Known(existing) => existing,
        Inspected::Unreadable { argument } if is_rung && RETURN_ROUTE.contains(&&*argument) => {
            return unusable(&argument);
        }
        Inspected::Unreadable { argument } => {
            return Ok(vec![format!("it has another {argument}, which may not be safe")]);
        }
    };
    if is_rung {
        if let Some(argument) = RETURN_ROUTE.iter().find(|it| existing.text(it) != wanted.text(it))
        {
            return unusable(argument);
        }
        if existing.number(WAIT).is_none() {
            return unusable(WAIT);
        }
    }
    Ok(side_queue_risks(&existing, wanted, connection.version()))
}

fn side_queue_risks(existing: &Queue, wanted: &Queue, version: BrokerVersion) -> Vec<String> {
    let mut risks = Vec::new();
    for argument in [WAIT, EXPIRES, "x-max-length", "x-max-length-bytes"] {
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
    } else if wanted
        .text("x-dead-letter-strategy")
        .is_some_and(|strategy| existing.text("x-dead-letter-strategy") != Some(strategy))
    {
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
