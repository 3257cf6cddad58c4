//! The permissions that a consumer needs, and the login lacks.

use std::collections::BTreeSet;

use fancy_regex::Regex;

use crate::{
    broker::Broker,
    doctor::{
        Doctor,
        facts::{Facts, Patterns, Permission},
    },
    topology::Declaration,
    transport::memory::Access,
    wire::{ErrorKind, Result},
};

/// Asks the broker itself, which is right for any kind of login. Neither question has an effect.
pub(super) async fn try_out(broker: &Broker, facts: &mut Facts) -> Result<()> {
    let source = &facts.side.source;
    let mut answers = Vec::new();

    let consuming = broker.consuming().current()?;
    if consuming.can_refuse(source) {
        answers
            .push((permission(Access::Read, source), consuming.is_classic(source).await.map(drop)));
    } else {
        let why = "before RabbitMQ 4.0, it cannot be tried when a name is not in Latin-1";
        facts.not_checked.push(format!("the permission to read {source:?}; {why}"));
    }

    // Under an alarm, the broker stops reading from a connection that publishes.
    let publishing = broker.outbound().link.current()?;
    tokio::select! {
        answer = publishing.try_publishing("") => {
            answers.push((permission(Access::Write, "amq.default"), answer));
        }
        reason = publishing.status().wait_for(|status| status.blocked.clone()) => {
            let why = format!("the broker is blocking publishers: {reason}");
            facts.not_checked.push(format!("the permission to write to amq.default; {why}"));
        }
    }

    for (needed, answer) in answers {
        match answer {
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => {
                facts.access.to_consume.push(needed);
            }
            other => other?,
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
            Declaration::Exchange(it) => needed.extend([permission(Access::Configure, &it.name)]),
            Declaration::Queue(queue) => {
                needed.insert(permission(Access::Configure, &queue.name));
                // The broker checks these only when it makes the queue.
                if let Some(exchange) = queue.text("x-dead-letter-exchange")
                    && facts.missing.contains(&queue.name)
                {
                    needed.insert(permission(Access::Read, &queue.name));
                    needed.insert(permission(Access::Write, exchange));
                }
            }
            Declaration::Binding(binding) => {
                needed.insert(permission(Access::Write, &binding.destination));
                needed.insert(permission(Access::Read, &binding.exchange));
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
