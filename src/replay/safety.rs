//! Whether a queue may be read. On a quorum queue each look counts towards the delivery limit, past
//! which a message is dropped.

use crate::{
    broker::Broker,
    link::inspect::{Inspected, inspect},
    topology::Queue,
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Safety {
    pub(super) accepts_risk: bool,
    /// Whether someone else may have declared it, so that it may be auto-delete.
    pub(super) is_foreign: bool,
    /// What the management API has shown. Only it sees policies.
    pub(super) shown: Option<Looks>,
}

/// What looking does to the messages of a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Looks {
    /// It has no delivery limit, and keeps its order.
    AreFree,
    /// It was declared with no limit, and a policy may have given it one.
    CountUnderAPolicy,
    /// There may be a limit, or a look changes the order.
    MayCount,
    /// The first look is the last.
    Drop,
    /// A look ends a subscription, and with it an auto-delete queue.
    DeleteTheQueue,
}

/// What is done with a message that has been looked at, and is to stay.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Afterwards {
    Return,
    /// A copy starts with no deliveries, and an ack is not counted.
    MoveToTheBack,
}

impl Safety {
    pub(super) async fn check(
        self,
        broker: &Broker,
        connection: &dyn Connection,
        queue: &str,
    ) -> Result<Afterwards> {
        let version = connection.version();
        let looks = match self.shown {
            Some(looks) => Some(looks),
            None => ask(connection, queue, self.is_foreign).await?,
        };
        let why = match looks {
            Some(Looks::AreFree) => return Ok(Afterwards::Return),
            Some(Looks::Drop) => format!(
                "{queue:?} has a delivery limit at which {version} drops a message after one look, so it is never read; `tower-rabbitmq doctor` has the remedy"
            ),
            Some(Looks::DeleteTheQueue) => format!(
                "{queue:?} is auto-delete, so the broker would delete it with its messages after one look, and it is never read"
            ),
            None if version.takes_negative_limits_literally() => format!(
                "{queue:?} may have a delivery limit of -1, at which {version} drops a message after one look; finding out takes the configure permission on it, or the command's --management"
            ),
            _ if self.accepts_risk => return Ok(Afterwards::Return),
            Some(Looks::CountUnderAPolicy)
                if matches!(broker.outbound().try_publishing("").await, Some(Ok(()))) =>
            {
                return Ok(Afterwards::MoveToTheBack);
            }
            _ if self.shown.is_some() => format!(
                "on {version}, looking at {queue:?} counts towards a delivery limit, past which a message is dropped, or changes its order; to read it anyway, pass --risk-delivery-limit"
            ),
            _ => format!(
                "{queue:?} may be a quorum queue with a delivery limit, which each look counts towards, and past which a message is dropped; from RabbitMQ 4.0 on, the command's --management can show that it has none; to read it anyway, pass --risk-delivery-limit, or in code call `risk_delivery_limit`"
            ),
        };
        Err(Error::new(ErrorKind::DeliveryLimit, why))
    }
}

/// What AMQP can tell; `None` if the queue's arguments cannot be learnt.
async fn ask(connection: &dyn Connection, queue: &str, is_foreign: bool) -> Result<Option<Looks>> {
    let by_type = connection.is_classic(queue).await?.then_some(Looks::AreFree);
    if by_type.is_some() && !is_foreign {
        return Ok(by_type);
    }
    match inspect(connection, &Queue::quorum(queue)).await {
        Ok(Inspected::Known(it)) if it.auto_delete => Ok(Some(Looks::DeleteTheQueue)),
        // The answer to `is_classic` is cut off when the name is long.
        Ok(Inspected::Known(it)) if it.is_classic() || by_type.is_some() => {
            Ok(Some(Looks::AreFree))
        }
        Ok(Inspected::Known(it)) => Ok(Some(match it.delivery_limit(connection.version()) {
            Some(0) => Looks::Drop,
            // On RabbitMQ 3, the record of deaths on a copy can pass for a cycle.
            None if !connection.version().is_before(4, 0) => Looks::CountUnderAPolicy,
            _ => Looks::MayCount,
        })),
        Ok(Inspected::Unreadable { .. }) => Ok(by_type),
        Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(by_type),
        Err(error) => Err(error),
    }
}
