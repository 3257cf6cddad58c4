//! What AMQP shows: whether queues and exchanges exist, and the arguments of queues.

use tower_rabbitmq::{
    Broker, ErrorKind, Headers,
    inspect::{Probe, QueueShape, Sight},
};

use super::Found;
use crate::{
    doctor::facts::{DeadLetterRouting, Kind, QueueFacts, as_json},
    failed::Result,
};

const NEEDS_MANAGEMENT: [&str; 3] = [
    "policies, which can add a limit, or mend a finding; they take --management",
    "bindings, such as the one that brings retries back; they take --management",
    "rungs that this login may not see, or that neither a default worker nor the ACEMQ_CONSUMER__RETRY__ settings have; they take --management",
];

pub(super) async fn queues(
    probe: &Probe,
    source: &str,
    side_queues: Vec<QueueShape>,
) -> Result<Found> {
    let not_checked = NEEDS_MANAGEMENT.map(str::to_owned).into();
    let mut found = Found { not_checked, ..Found::default() };
    let source = QueueShape {
        name: source.to_owned(),
        durable: true,
        auto_delete: false,
        arguments: Headers::default(),
    };
    for guess in [source].iter().chain(&side_queues) {
        let name = guess.name.clone();
        if !found.lacks(&name) {
            continue;
        }
        match probe.queue(guess).await? {
            Sight::Missing => {}
            Sight::Known(queue) => found.queues.push(describe(queue)),
            Sight::Exclusive => {
                found.queues.push(QueueFacts { name, is_exclusive: true, ..Default::default() })
            }
            Sight::Unread(why) => {
                found.not_checked.push(format!("the type and arguments of {name:?}: {why}"));
                found.unread.insert(name);
            }
        }
    }
    Ok(found)
}

fn describe(queue: QueueShape) -> QueueFacts {
    let kind = match queue.arguments.get("x-queue-type").and_then(|it| it.as_str()) {
        None | Some("classic") => Kind::Classic,
        Some("quorum") => Kind::Quorum,
        Some("stream") => Kind::Stream,
        Some(_) => Kind::Other,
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
    broker: &Broker,
    from: &str,
    exchange: &str,
    key: &str,
) -> Result<DeadLetterRouting> {
    Ok(match exchange {
        "" if key == from || key.is_empty() => DeadLetterRouting::Nowhere,
        "" => match broker.queue_status(key).await {
            Ok(Some(_)) => DeadLetterRouting::To([key.to_owned()].into()),
            Ok(None) => DeadLetterRouting::Nowhere,
            Err(it) if matches!(it.kind(), ErrorKind::AccessRefused | ErrorKind::Conflict) => {
                DeadLetterRouting::Unseen
            }
            Err(error) => return Err(error.into()),
        },
        _ => match Probe::new(broker)?.has_exchange(exchange).await? {
            Some(false) => DeadLetterRouting::Nowhere,
            _ => DeadLetterRouting::Unseen,
        },
    })
}
