//! What a test can do to the memory broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    MemoryBroker,
    record::{BrokerEvent, CloseCause},
    state::State,
};
use crate::{transport::ChannelEvent, wire::Error};

/// How [`MemoryBroker::refuse_publishes`] refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PublishFault {
    /// With a nack, as a full queue does.
    Nack,
    /// As if the queue did not exist.
    Return,
}

#[derive(Default)]
pub(super) struct Faults {
    pub(super) unreachable: bool,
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

    /// Whether new connections are accepted. Open ones stay.
    pub fn set_reachable(&self, reachable: bool) {
        self.change(|state| state.faults.unreachable = !reachable);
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

    /// Refuses each publish whose body has more bytes than this, as
    /// [`TooLarge`](crate::PublishErrorKind::TooLarge). At first there is no limit. Messages that
    /// are already in a queue stay there.
    pub fn set_max_message_size(&self, bytes: usize) {
        self.change(|state| state.faults.max_message_size = Some(bytes));
    }

    /// Makes each later publish, and each health probe, take this long. A day at most.
    pub fn delay_confirms(&self, delay: Duration) {
        self.change(|state| state.faults.confirm_delay = delay.min(Duration::from_secs(24 * 3600)));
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
                .for_each(|status| status.update(|status| status.blocked = None));
        });
    }

    /// Cancels every subscription to `queue`, from the broker's side.
    pub fn cancel_consumers(&self, queue: &str) {
        self.change(|state| cancel_consumers(state, queue));
    }

    /// Deletes `queue`, with its messages and bindings.
    pub fn delete_queue(&self, queue: &str) {
        self.change(|state| {
            cancel_consumers(state, queue);
            for stored in state.queues.remove(queue).into_iter().flat_map(|queue| queue.ready) {
                state.drop_with_its_queue(&stored);
            }
            state.bindings.retain(|binding| binding.queue != queue);
        });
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

fn cancel_consumers(state: &mut State, queue: &str) {
    for id in state.queues.get(queue).map(|queue| queue.consumers.clone()).unwrap_or_default() {
        state.record.add(|| BrokerEvent::SubscriptionCancelled { channel: id });
        state.unsubscribe(
            id,
            ChannelEvent::Lost(Error::connection("the broker cancelled the subscription")),
        );
    }
}
