//! What a test can do to the memory broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Access, MemoryBroker,
    record::{BrokerEvent, CloseCause},
};
use crate::{
    secret::Secret,
    wire::{BrokerVersion, Error},
};

/// A longer delay could overflow the clock.
const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);

/// How [`MemoryBroker::refuse_publishes`] refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PublishFault {
    /// With a nack, as a full queue does.
    Nack,
    /// As if the queue did not exist.
    Return,
}

/// What a queue does at its [length limit](MemoryBroker::limit_length).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// It gives up its oldest message to make room.
    DropHead,
    /// It nacks the new one.
    RejectPublish,
}

/// A RabbitMQ whose ways [`MemoryBroker::behave_as`] takes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// 4.0 to 4.2. Every return raises `x-delivery-count`, and the consumer timeout closes the channel.
    #[default]
    V4_2,
    /// Only a closed channel raises `x-delivery-count` and uses up the delivery limit, while every
    /// return raises `x-acquired-count`. The consumer timeout cancels the subscription, and holds only
    /// on quorum queues. A queue that is neither durable nor exclusive is refused.
    V4_3,
    /// As 4.2, but a quorum queue has no delivery limit by default, and takes one of -1 for 0.
    V3_13,
}

impl From<Version> for BrokerVersion {
    fn from(version: Version) -> Self {
        match version {
            Version::V3_13 => Self::new(3, 13),
            Version::V4_2 => Self::new(4, 2),
            Version::V4_3 => Self::new(4, 3),
        }
    }
}

#[derive(Default)]
pub(super) struct Faults {
    pub(super) version: Version,
    pub(super) refused: BTreeSet<(Access, String)>,
    pub(super) refuses_logins: bool,
    pub(super) password: Option<Secret>,
    pub(super) consumer_timeout: Option<Duration>,
    pub(super) ack_delay: Duration,
    pub(super) unreachable: bool,
    pub(super) is_stopped: bool,
    pub(super) is_metadata_stalled: bool,
    pub(super) on_dead_nodes: BTreeSet<String>,
    pub(super) max_channels: Option<usize>,
    pub(super) blocked: Option<String>,
    pub(super) confirm_delay: Duration,
    pub(super) by_queue: BTreeMap<String, PublishFault>,
    pub(super) stalled_queues: BTreeSet<String>,
    pub(super) max_message_size: Option<usize>,
}

/// Faults.
impl MemoryBroker {
    /// Closes every connection. Deliveries go back to their queues. Of the publishes that await a
    /// confirm, some reach their queues and some do not.
    pub fn cut_connections(&self) {
        self.change(|state| {
            let error = Error::connection("CONNECTION_FORCED - the connection was cut");
            while let Some(&id) = state.connections.keys().next() {
                state.close_connection(id, CloseCause::ConnectionCut, &error);
            }
        });
    }

    /// Kills the process whose brokers have this [name](crate::BrokerBuilder::name): their
    /// connections are cut, and never come back. Abort its tasks next. A new broker may take the name.
    pub fn kill(&self, name: &str) {
        self.change(|state| {
            let error = Error::connection("the process was killed");
            state.clients.retain(|_, client| client != name);
            let is_dead = |client| !state.clients.contains_key(client);
            let dead = state.connections.iter().filter(|(_, it)| is_dead(&it.client));
            for id in dead.map(|(&id, _)| id).collect::<Vec<_>>() {
                state.close_connection(id, CloseCause::Killed, &error);
            }
        });
    }

    /// Makes each later ack and requeue take this long to arrive, a day at most. Those on their way
    /// are lost when their connection is cut, and arrive first when it is closed in good order.
    pub fn delay_acks(&self, delay: Duration) {
        self.change(|state| state.faults.ack_delay = delay.min(LONGEST_DELAY));
    }

    /// Takes back the deliveries of a consumer that holds one for this long. At first there is no limit.
    pub fn set_consumer_timeout(&self, timeout: Duration) {
        self.change(|state| {
            state.faults.consumer_timeout = Some(timeout);
            state.wake_all();
        });
    }

    /// Counts and limits returns, and times consumers out, as this version does.
    pub fn behave_as(&self, version: Version) {
        self.change(|state| {
            state.faults.version = version;
            state.wake_all();
            for connection in state.connections.values() {
                connection.status.update(|status| status.version = version.into());
            }
        });
    }

    /// Refuses every client this access to the queue or exchange `name`, or with `false` grants it
    /// again. Publishing to a queue by name is writing to `amq.default`.
    pub fn refuse_access(&self, access: Access, name: &str, refused: bool) {
        self.change(|state| {
            if refused {
                state.faults.refused.insert((access, name.to_owned()));
            } else {
                state.faults.refused.remove(&(access, name.to_owned()));
            }
        });
    }

    /// Refuses new connections as if their password were wrong, or with `false` takes them again.
    pub fn refuse_logins(&self, refused: bool) {
        self.change(|state| state.faults.refuses_logins = refused);
    }

    /// From now on, takes only this password or token, whatever the username. Open connections
    /// stay, unless they renew their token with another. At first every login is taken.
    pub fn set_password(&self, password: &str) {
        self.change(|state| state.faults.password = Some(Secret::new(password)));
    }

    /// Whether new connections are accepted. Open ones stay.
    pub fn set_reachable(&self, reachable: bool) {
        self.change(|state| state.faults.unreachable = !reachable);
    }

    /// Limits how many messages wait in `queue`, as a policy does. It holds from the next publish on,
    /// whereas RabbitMQ at once shortens a classic queue that is longer.
    pub fn limit_length(&self, queue: &str, messages: u64, overflow: Overflow) {
        self.change(|state| {
            if let Some(queue) = state.queues.get_mut(queue) {
                queue.length_policy = Some((messages, overflow));
            }
        });
    }

    /// Refuses every publish to `queue` in the given way, or with `None` takes them again.
    pub fn refuse_publishes(&self, queue: &str, fault: Option<PublishFault>) {
        self.change(|state| match fault {
            Some(fault) => state.faults.by_queue.insert(queue.to_owned(), fault),
            None => state.faults.by_queue.remove(queue),
        });
    }

    /// Stalls `queue`, as when a quorum queue has no leader, or with `false` ends the stall.
    ///
    /// Until it ends, the queue stores no publish, and none that is routed to it is confirmed. Other
    /// publishes are, so confirms come out of order. A publish whose connection closes meanwhile
    /// never reaches the queue. Deliveries and acks go on.
    pub fn stall_queue(&self, queue: &str, stalled: bool) {
        self.change(|state| {
            if stalled {
                state.faults.stalled_queues.insert(queue.to_owned());
            } else {
                state.faults.stalled_queues.remove(queue);
            }
        });
    }

    /// Stalls the store of metadata, or with `false` ends the stall. Each binding is written there
    /// even if it exists, so declaring one meanwhile closes the connection.
    pub fn stall_metadata(&self, stalled: bool) {
        self.change(|state| state.faults.is_metadata_stalled = stalled);
    }

    /// Takes down the node of the classic queue `queue`, or with `false` brings it back. Meanwhile the
    /// queue takes no message and no consumer, and a question about its depth is refused only after 63 s.
    /// Version 3.13 refuses at once, and also refuses to declare or bind it.
    pub fn set_node_down(&self, queue: &str, is_down: bool) {
        self.change(|state| {
            if is_down {
                state.cancel_consumers(queue);
                state.faults.on_dead_nodes.insert(queue.to_owned());
            } else {
                state.faults.on_dead_nodes.remove(queue);
            }
        });
    }

    /// Closes a connection that opens more channels than this, as a user's `max-channels` does. Here
    /// only consumers have channels.
    pub fn limit_channels(&self, most: usize) {
        self.change(|state| state.faults.max_channels = Some(most));
    }

    /// Refuses each publish whose body has more bytes than this, as
    /// [`TooLarge`](crate::PublishErrorKind::TooLarge). At first there is no limit. Messages that
    /// are already in a queue stay there.
    pub fn set_max_message_size(&self, bytes: usize) {
        self.change(|state| state.faults.max_message_size = Some(bytes));
    }

    /// Makes each later publish, and each health probe, take this long. A day at most.
    pub fn delay_confirms(&self, delay: Duration) {
        self.change(|state| state.faults.confirm_delay = delay.min(LONGEST_DELAY));
    }

    /// Raises an alarm: a connection that publishes is blocked, and nothing is confirmed.
    pub fn block(&self, reason: &str) {
        self.change(|state| state.faults.blocked = Some(reason.to_owned()));
    }

    /// Clears the alarm. The publishes that it held up go through.
    pub fn unblock(&self) {
        self.change(|state| {
            state.faults.blocked = None;
            state.record.add(|| BrokerEvent::Unblocked {});
            state
                .connections
                .values()
                .for_each(|it| it.status.update(|status| status.blocked = None));
        });
    }

    /// Cancels every subscription to `queue`, from the broker's side.
    pub fn cancel_consumers(&self, queue: &str) {
        self.change(|state| state.cancel_consumers(queue));
    }

    /// Deletes `queue`, with its messages and bindings.
    pub fn delete_queue(&self, queue: &str) {
        self.change(|state| {
            state.cancel_consumers(queue);
            state.delete_queue(queue);
        });
    }

    /// Deletes `exchange`, with its bindings.
    pub fn delete_exchange(&self, exchange: &str) {
        self.change(|state| state.delete_exchange(exchange));
    }

    /// How many connections are open. A [`Broker`](crate::Broker) has two.
    pub fn connections(&self) -> usize {
        self.0.state.read(|state| state.connections.len())
    }

    /// How often a client settled a delivery that it did not hold, say for the second time. As on
    /// RabbitMQ, that closes its channel.
    pub fn protocol_errors(&self) -> usize {
        self.0.state.read(|state| state.unknown_tags)
    }
}
