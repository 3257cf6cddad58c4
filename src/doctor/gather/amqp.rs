//! What AMQP shows: whether queues and exchanges exist, and the arguments of queues.

use super::{Found, queues_of};
use crate::{
    doctor::facts::{DeadLetterRouting, Kind, QueueFacts, as_json},
    link::inspect::{Inspected, inspect},
    topology::{Declaration, Queue, Role, rung::under_other_name},
    transport::Connection,
    wire::{ErrorKind, Result},
};

const NEEDS_MANAGEMENT: [&str; 3] = [
    "policies, which can add a limit, or mend a finding; they take --management",
    "bindings, such as the one that brings retries back; they take --management",
    "rungs other than those of the ACEMQ_CONSUMER__RETRY__ settings; they take --management",
];

pub(super) async fn queues(
    connection: &dyn Connection,
    source: &str,
    expected: &[Declaration],
) -> Result<Found> {
    let not_checked = NEEDS_MANAGEMENT.map(str::to_owned).into();
    let mut found = Found { not_checked, ..Found::default() };
    let rungs = queues_of(expected).filter(|queue| queue.role == Role::SafeRung);
    let twins: Vec<_> = rungs.map(under_other_name).collect();
    for guess in [&Queue::quorum(source)].into_iter().chain(queues_of(expected)).chain(&twins) {
        let name = guess.name.clone();
        let why_unread = match connection.queue_status(&name).await {
            Ok(_) => match inspect(connection, guess).await {
                Ok(Inspected::Known(queue)) => {
                    found.queues.push(describe(queue));
                    continue;
                }
                Ok(Inspected::Unreadable { argument }) => {
                    format!("the broker did not give its {argument}")
                }
                Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => {
                    "the login lacks the configure permission on it".to_owned()
                }
                Err(error) => return Err(error),
            },
            Err(refusal) => match refusal.kind() {
                ErrorKind::NotFound => continue,
                ErrorKind::Conflict => {
                    found.queues.push(QueueFacts {
                        name,
                        is_exclusive: true,
                        ..Default::default()
                    });
                    continue;
                }
                ErrorKind::AccessRefused => "the login may not ask whether it exists".to_owned(),
                _ => return Err(refusal),
            },
        };
        found.not_checked.push(format!("the type and arguments of {name:?}: {why_unread}"));
        found.unread.insert(name);
    }
    Ok(found)
}

fn describe(queue: Queue) -> QueueFacts {
    let kind = if queue.is_quorum() {
        Kind::Quorum
    } else if queue.is_classic() {
        Kind::Classic
    } else {
        Kind::Other
    };
    QueueFacts {
        kind,
        is_transient: !queue.durable,
        is_auto_delete: queue.auto_delete,
        arguments: as_json(&queue.arguments),
        name: queue.name,
        ..QueueFacts::default()
    }
}

/// Where a message with this key goes when it leaves the queue `from`.
pub(super) async fn route(
    connection: &dyn Connection,
    from: &str,
    exchange: &str,
    key: &str,
) -> Result<DeadLetterRouting> {
    let route = match exchange {
        "" if key == from || key.is_empty() => Ok(DeadLetterRouting::Nowhere),
        "" => connection
            .queue_status(key)
            .await
            .map(|_| DeadLetterRouting::To([key.to_owned()].into())),
        _ => connection.find_exchange(exchange).await.map(|()| DeadLetterRouting::Unseen),
    };
    route.or_else(|refusal| match refusal.kind() {
        ErrorKind::NotFound => Ok(DeadLetterRouting::Nowhere),
        ErrorKind::AccessRefused | ErrorKind::Conflict => Ok(DeadLetterRouting::Unseen),
        _ => Err(refusal),
    })
}
