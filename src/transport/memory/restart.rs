//! A clean stop of the whole broker, and what is missing when it starts again.

use tokio::time::Instant;
use tower_rabbitmq_layers::format::PERSISTENT;

use super::{
    MemoryBroker,
    queue::{MemoryQueue, Stored},
    record::{CloseCause, GiveUpCause},
    state::VirtualHost,
};
use crate::wire::Error;

/// Restarts.
impl MemoryBroker {
    /// Stops the broker in good order. It closes every connection, and does nothing more until it is
    /// [started](Self::start).
    pub fn stop(&self) {
        self.change(|state| {
            state.faults.is_stopped = true;
            let error = Error::connection("CONNECTION_FORCED - broker forced connection closure");
            while let Some(&id) = state.connections.keys().next() {
                state.close_connection(id, CloseCause::ConnectionCut, &error);
            }
        });
    }

    /// Starts a broker that was [stopped](Self::stop). Queues that are not durable are gone, and so
    /// are a classic queue's messages that are not persistent. A classic queue drops what has expired
    /// meanwhile if that is bound for a quorum queue, which is not up yet.
    pub fn start(&self) {
        self.change(|state| {
            if std::mem::take(&mut state.faults.is_stopped) {
                state.recover(Instant::now());
            }
        });
    }
}

impl VirtualHost {
    fn recover(&mut self, now: Instant) {
        let classic = self.queues.iter().filter(|(_, queue)| queue.declared.is_classic());
        for name in classic.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let Some(queue) = self.queues.get_mut(&name).filter(|it| it.declared.durable) else {
                self.delete_queue(&name);
                continue;
            };
            for stored in std::mem::take(&mut queue.ready) {
                if stored.content.properties.delivery_mode != Some(PERSISTENT) {
                    self.drop_stored(&stored, GiveUpCause::Purged);
                } else if self.expires_into_a_quorum_queue(&self.queues[&name], &stored, now) {
                    self.drop_stored(&stored, GiveUpCause::Expired);
                } else if let Some(queue) = self.queues.get_mut(&name) {
                    queue.ready.push_back(stored);
                }
            }
        }
    }

    fn expires_into_a_quorum_queue(
        &self,
        from: &MemoryQueue,
        stored: &Stored,
        now: Instant,
    ) -> bool {
        let has_expired = stored.expires_at.is_some_and(|at| at <= now);
        let Some(exchange) = from.text("x-dead-letter-exchange").filter(|_| has_expired) else {
            return false;
        };
        let mut content = (*stored.content).clone();
        if let Some(key) = from.text("x-dead-letter-routing-key") {
            key.clone_into(&mut content.routing_key);
        }
        let targets = self.route(exchange, &content).unwrap_or_default();
        targets.iter().any(|target| self.queues[target].declared.is_quorum())
    }
}
