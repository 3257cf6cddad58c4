//! What a broker does to exchanges, queues and bindings.

use std::{borrow::Borrow, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;
use tower_rabbitmq_layers::driver::Stage;

use super::{Broker, check_queue_name, until};
use crate::{
    link::declaring::declare_together,
    topology::{Binding, Partitions, QueueStatus, Removal, Role, Topology},
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

/// A temporary queue expires by itself, so a close does not wait long to delete one.
const LAST_DELETES: Duration = Duration::from_millis(500);

/// Topology.
impl Broker {
    /// Declares `topology`, now and after every reconnect. It waits through an outage. Dropping the
    /// future may leave part of it declared; declaring again is harmless.
    ///
    /// # Errors
    /// If a name is not valid, the broker refuses a step, or the shutdown's bound passes first.
    pub async fn declare(&self, topology: impl Borrow<Topology>) -> Result<()> {
        let steps = &topology.borrow().checked_steps()?;
        // A lost connection takes its exclusive queues with it, so a new one starts from the top.
        let declare = |connection: Arc<dyn Connection>| async move {
            // A queue whose node is down does exist, and must not keep a new replica from starting.
            declare_together(&*connection, steps.clone(), |_| true, Error::is_of_a_dead_node).await
        };
        let refused = self.call(declare).await?;
        self.declared().remember(steps);
        self.restorer().note_refusals(refused, |step| steps.contains(step));
        Ok(())
    }

    /// Checks that every queue and exchange of `topology` exists, and changes nothing. AMQP cannot compare
    /// arguments or list bindings without declaring. An exchange that the login may not look at
    /// is passed over, with a warning. Dropping the future has no effect.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`], naming each that is missing.
    pub async fn verify(&self, topology: impl Borrow<Topology>) -> Result<()> {
        let topology = topology.borrow();
        topology.checked_steps()?;
        let mut missing = Vec::new();
        for queue in topology.queues() {
            if !self.has_queue(&queue.name).await? {
                missing.push(&queue.name);
            }
        }
        let mut missing_exchanges = Vec::new();
        for exchange in topology.exchanges() {
            match self.find_exchange(&exchange.name).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    missing_exchanges.push(&exchange.name)
                }
                // Some versions of RabbitMQ let a login look only at what it has a permission for.
                Err(error) if error.kind() == ErrorKind::AccessRefused => {
                    tracing::warn!(exchange = exchange.name, %error, "cannot tell whether it exists");
                }
                found => found?,
            }
        }
        let lists = [("queues", missing), ("exchanges", missing_exchanges)].into_iter();
        let faults: Vec<_> = lists
            .filter(|(_, names)| !names.is_empty())
            .map(|(kind, names)| format!("these {kind} do not exist: {names:?}"))
            .collect();
        if faults.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::NotFound, faults.join("; ")))
        }
    }

    pub(crate) async fn has_queue(&self, queue: &str) -> Result<bool> {
        check_queue_name(queue)?;
        match self.call(|connection| async move { connection.find_queue(queue).await }).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(error.is_of_a_dead_node()),
            found => found.map(|()| true),
        }
    }

    async fn find_exchange(&self, exchange: &str) -> Result<()> {
        self.call(|connection| async move { connection.find_exchange(exchange).await }).await
    }

    /// As far as the login may look.
    pub(crate) async fn is_seen_to_have(&self, queue: &str) -> Result<bool> {
        match self.has_queue(queue).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::AccessRefused | ErrorKind::InvalidInput) =>
            {
                Ok(false)
            }
            // It is exclusive to another connection.
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(true),
            found => found,
        }
    }

    /// The partitions that `name` stands for, unless it is a queue or there are none.
    pub(crate) async fn find_partitions(&self, name: &str) -> Result<Option<Partitions>> {
        if self.is_seen_to_have(name).await? {
            return Ok(None);
        }
        let mut queues = 0;
        while self.is_seen_to_have(&Partitions::queue_at(name, queues)).await? {
            queues += 1;
        }
        // Queues may be left from a larger number, or only be named alike.
        for partitions in (1..=queues).rev().filter_map(|count| Partitions::new(name, count).ok()) {
            match self.find_exchange(&partitions.alternate_exchange()).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if error.kind() != ErrorKind::AccessRefused => return Err(error),
                _ => return Ok(Some(partitions)),
            }
        }
        Ok(None)
    }

    /// The depth and consumers of `queue`, or `None` if it does not exist. It waits through an
    /// outage. Dropping the future has no effect.
    ///
    /// # Errors
    /// If the name is not valid, the broker refuses, or the shutdown's bound passes first.
    pub async fn queue_status(&self, queue: &str) -> Result<Option<QueueStatus>> {
        check_queue_name(queue)?;
        match self.call(|connection| async move { connection.queue_status(queue).await }).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }

    /// Deletes `queue` **with its messages**, and gives how many were waiting. Its side queues stay. A
    /// queue that does not exist counts as deleted, and this broker no longer declares it again.
    ///
    /// It waits through an outage. If the future is dropped, the queue may or may not be deleted.
    ///
    /// # Errors
    /// If the name is not valid, the broker refuses, or the shutdown's bound passes first.
    pub async fn delete_queue(&self, queue: &str) -> Result<u32> {
        self.remove(&Removal::Queue(queue.to_owned())).await
    }

    /// Deletes `exchange` with its bindings, as [`delete_queue`](Self::delete_queue) does a queue.
    ///
    /// # Errors
    /// As [`delete_queue`](Self::delete_queue).
    pub async fn delete_exchange(&self, exchange: &str) -> Result<()> {
        self.remove(&Removal::Exchange(exchange.to_owned())).await.map(drop)
    }

    /// Removes the binding that has this key and these arguments, as
    /// [`delete_queue`](Self::delete_queue) does a queue.
    ///
    /// # Errors
    /// As [`delete_queue`](Self::delete_queue).
    pub async fn unbind(&self, binding: Binding) -> Result<()> {
        self.remove(&Removal::Binding(binding)).await.map(drop)
    }

    /// **Deletes the messages** that wait in `queue`, and gives their number. Those that consumers
    /// hold stay. If the future is dropped, they may or may not be deleted.
    ///
    /// # Errors
    /// As [`delete_queue`](Self::delete_queue), or if the queue does not exist. Also if the connection
    /// is lost meanwhile, since a second try would delete messages that came after the first.
    pub async fn purge_queue(&self, queue: &str) -> Result<u32> {
        let removal = Removal::Messages(queue.to_owned());
        removal.check()?;
        let purging = async { self.0.consuming.connected().await?.remove(&removal).await };
        let purged = until(&self.0.shutdown, Stage::GraceOver, purging).await;
        purged.map_err(|error| error.context(format_args!("cannot {removal}")))
    }

    async fn remove(&self, removal: &Removal) -> Result<u32> {
        removal.check()?;
        // First, or a consumer that loses its queue would have it declared again.
        let forgotten = self.declared().forget(removal);
        let removed = self.call(|connection| async move { connection.remove(removal).await }).await;
        if removed.is_err() && !forgotten.is_empty() {
            self.declared().remember(&forgotten);
        }
        removed.map_err(|error| error.context(format_args!("cannot {removal}")))
    }

    pub(super) async fn delete_temporary_queues(&self) {
        let Ok(connection) = self.0.consuming.current() else { return };
        let queues = self.declared().queues_that(|queue| queue.role == Role::Temporary);
        let delete = async |name| connection.remove(&Removal::Queue(name)).await;
        let _ = timeout(LAST_DELETES, join_all(queues.into_iter().map(|queue| delete(queue.name))))
            .await;
    }
}
