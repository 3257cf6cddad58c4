//! What the simulation asks of the memory broker beyond its public faults.

use std::collections::{BTreeMap, BTreeSet};

use super::{MemoryBroker, queue::MemoryQueue, record::CloseCause, state::VirtualHost};
use crate::{topology::Queue, wire::Error};

/// The queues that there have been while the broker recorded, deleted ones included.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    pub(crate) declared: BTreeMap<String, Queue>,
    pub(crate) consumed: BTreeSet<String>,
}

impl Census {
    /// Whether the queue is meant to go, with its messages, when its consumer does.
    pub(crate) fn is_temporary(&self, queue: &str) -> bool {
        self.declared.get(queue).is_some_and(Queue::needs_a_consumer)
    }

    /// Whether it has had a consumer that takes its messages out, which a stream's reader does not.
    pub(crate) fn is_worked_off(&self, queue: &str) -> bool {
        let removes_messages = |queue: &Queue| queue.is_quorum() || queue.is_classic();
        self.consumed.contains(queue) && self.declared.get(queue).is_some_and(removes_messages)
    }
}

impl MemoryBroker {
    pub(crate) fn census(&self) -> Census {
        self.0.state.read(|state| state.record.census.clone())
    }

    /// As [`settled`](Self::settled), but it also waits for messages that will expire into another
    /// queue, and for those whose consumer is away.
    pub(crate) async fn out_of_work(&self) {
        let is_out_of_work = |state: &VirtualHost| {
            state.is_idle()
                && !state.has_waiting_retries()
                && !state.queues.values().any(|queue| state.has_work_in(queue))
        };
        self.0.state.wait_for(|state| is_out_of_work(state).then_some(())).await;
    }

    /// For each queue with work left, how many messages wait in it or are held from it.
    pub(crate) fn work_left(&self) -> BTreeMap<String, usize> {
        self.0.state.read(|state| {
            let mut left = BTreeMap::new();
            for (name, queue) in state.queues.iter().filter(|(_, it)| state.has_work_in(it)) {
                left.insert(name.clone(), queue.ready.len());
            }
            for channel in state.channels.values().filter(|it| !it.unacked.is_empty()) {
                *left.entry(channel.queue.clone()).or_default() += channel.unacked.len();
            }
            left
        })
    }

    /// Resolves when an ack is on its way, with the name of the client that sent it.
    pub(crate) async fn ack_on_its_way(&self) -> String {
        let sender = |state: &VirtualHost| {
            let channel = state.channels.values().find(|it| it.next_settlement().is_some())?;
            state.client_of(channel.connection).cloned()
        };
        self.0.state.wait_for(sender).await
    }

    /// Resolves when a publish is on its way, with the name of the client that sent it.
    pub(crate) async fn publish_on_its_way(&self) -> String {
        let sender =
            |state: &VirtualHost| state.client_of(state.unconfirmed.front()?.connection).cloned();
        self.0.state.wait_for(sender).await
    }

    /// Has the client's publishes that are on their way reach their queues, and never be confirmed.
    /// Cut it off next.
    pub(crate) fn store_unanswered(&self, client: &str) {
        self.change(|state| {
            for connection in state.connections_of(client) {
                state.abandon_publishes(connection, |sent| sent);
            }
        });
    }

    pub(crate) fn cut_connections_of(&self, client: &str) {
        self.change(|state| {
            let error = Error::connection("CONNECTION_FORCED - the connection was cut");
            for connection in state.connections_of(client) {
                state.close_connection(connection, CloseCause::ConnectionCut, &error);
            }
        });
    }
}

impl VirtualHost {
    fn has_work_in(&self, queue: &MemoryQueue) -> bool {
        let census = &self.record.census;
        let name = &queue.declared.name;
        let will_be_consumed = census.is_worked_off(name) && !census.is_temporary(name);
        let will_move_on = || {
            queue.next_expiry(self.faults.version).is_some()
                && queue.text("x-dead-letter-exchange").is_some()
        };
        !queue.ready.is_empty() && (will_be_consumed || will_move_on())
    }

    fn client_of(&self, connection: u64) -> Option<&String> {
        self.clients.get(&self.connections.get(&connection)?.client)
    }

    fn connections_of(&self, client: &str) -> Vec<u64> {
        let all = self.connections.keys().copied();
        all.filter(|&id| self.client_of(id).is_some_and(|name| name == client)).collect()
    }
}
