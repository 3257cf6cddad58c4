//! The permissions that a consumer needs, and the login lacks.

use std::collections::BTreeSet;

use fancy_regex::Regex;
use tower_rabbitmq::{
    inspect::{Declaration, Probe},
    memory::Access,
};

use crate::{
    doctor::{
        Doctor,
        facts::{Facts, Patterns, Permission},
    },
    failed::Result,
};

/// Asks the broker itself, which is right for any kind of login. Neither question has an effect.
pub(super) async fn try_out(probe: &Probe, facts: &mut Facts) -> Result<()> {
    let source = facts.side.source();
    if !probe.can_ask_of(source) {
        let why = "before RabbitMQ 4.0, it cannot be tried when a name is not in Latin-1";
        facts.not_checked.push(format!("the permission to read {source:?}; {why}"));
    } else if !probe.may_read(source).await? {
        facts.access.to_consume.push(permission(Access::Read, source));
    }
    // A stream's reader need make no copies.
    if facts.is_of_a_stream() {
        return Ok(());
    }
    match probe.may_publish().await? {
        Ok(true) => {}
        Ok(false) => facts.access.to_consume.push(permission(Access::Write, "amq.default")),
        Err(reason) => {
            let why = format!("the broker is blocking publishers: {reason}");
            facts.not_checked.push(format!("the permission to write to amq.default; {why}"));
        }
    }
    Ok(())
}

/// Declaring cannot be tried without an effect, so its permissions come from the login's patterns.
pub(super) async fn add_patterns(doctor: &Doctor, facts: &mut Facts) -> Result<()> {
    if let Some(management) = &doctor.management {
        facts.access.patterns = management.permissions(&facts.access.username).await?;
    }
    if !doctor.settings.consumers_declare() {
        return Ok(());
    }
    let why_not = match facts.access.patterns.as_ref().map(|it| refused(it, to_declare(facts))) {
        Some(Ok(refused)) => {
            facts.access.to_declare = refused;
            return Ok(());
        }
        Some(Err(error)) => format!("one of the login's patterns cannot be evaluated: {error}"),
        None => "they take --management with an administrator's login, and a worker's login that the broker itself keeps".to_owned(),
    };
    facts.not_checked.push(format!("the permissions to declare side queues; {why_not}"));
    Ok(())
}

fn to_declare(facts: &Facts) -> BTreeSet<Permission> {
    let mut needed = BTreeSet::new();
    for step in &facts.expected {
        match step {
            Declaration::Exchange { name, .. } => {
                needed.extend([permission(Access::Configure, name)])
            }
            Declaration::Queue(queue) => {
                needed.insert(permission(Access::Configure, &queue.name));
                // The broker checks these only when it makes the queue.
                if let Some(exchange) =
                    queue.arguments.get("x-dead-letter-exchange").and_then(|it| it.as_str())
                    && facts.missing.contains(&queue.name)
                {
                    needed.insert(permission(Access::Read, &queue.name));
                    needed.insert(permission(Access::Write, exchange));
                }
            }
            Declaration::Binding { queue, exchange, .. } => {
                needed.insert(permission(Access::Write, queue));
                needed.insert(permission(Access::Read, exchange));
            }
        }
    }
    needed
}

fn refused(
    patterns: &Patterns,
    needed: BTreeSet<Permission>,
) -> Result<Vec<Permission>, fancy_regex::Error> {
    let mut refused = Vec::new();
    for permission in needed {
        let pattern = patterns.of(permission.access);
        // To RabbitMQ, an empty pattern matches nothing.
        if pattern.is_empty() || !Regex::new(pattern)?.is_match(&permission.resource)? {
            refused.push(permission);
        }
    }
    Ok(refused)
}

fn permission(access: Access, resource: &str) -> Permission {
    Permission { access, resource: resource.to_owned() }
}
