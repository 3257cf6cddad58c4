//! The publishing connection, as publishers and the consumer's forwards share it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, timeout_at},
};
use tokio_util::task::TaskTracker;
use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use crate::{
    link::Link,
    telemetry::PublishMetrics,
    transport::{Connection, Lane, PublishRequest},
    wire::{Content, refusal::not_sent},
};

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) confirm_timeout: Duration,
    pub(crate) max_outstanding: usize,
    pub(crate) max_message_size: usize,
}

pub(crate) struct Outbound {
    pub(crate) link: Link,
    pub(crate) permits: Arc<Semaphore>,
    /// Calls of a publisher in progress, including those that wait for a permit.
    pub(crate) callers: TaskTracker,
    pub(crate) origin: String,
    pub(crate) max_message_size: usize,
    pub(crate) metrics: PublishMetrics,
    /// By lane.
    outstanding: [TaskTracker; 2],
    confirm_timeout: Duration,
}

/// A message that has been handed to the transport.
pub(crate) struct Confirm {
    answer: oneshot::Receiver<Result<(), PublishError>>,
    deadline: Instant,
}

impl Outbound {
    pub(crate) fn new(link: Link, service_name: &str, limits: &Limits) -> Self {
        // A closed tracker still hands out tokens, and its `wait` resolves whenever none is left.
        let [callers, user, forward] = std::array::from_fn(|_| {
            let tracker = TaskTracker::new();
            tracker.close();
            tracker
        });
        Self {
            link,
            permits: Arc::new(Semaphore::new(limits.max_outstanding)),
            callers,
            origin: format!("{service_name}@{}", gethostname::gethostname().to_string_lossy()),
            max_message_size: limits.max_message_size,
            metrics: PublishMetrics::default(),
            outstanding: [user, forward],
            confirm_timeout: limits.confirm_timeout,
        }
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.confirm_timeout
    }

    /// The connection, if it can take a publish before the deadline.
    pub(crate) async fn connection(
        &self,
        deadline: Instant,
    ) -> Result<Arc<dyn Connection>, PublishError> {
        let connection = match self.link.current() {
            Ok(connection) => connection,
            Err(cause) => timeout_at(deadline, self.link.connected())
                .await
                .unwrap_or(Err(cause))
                .map_err(not_sent)?,
        };
        unless_blocked(&*connection)?;
        Ok(connection)
    }

    pub(crate) fn refuse_if_blocked(&self) -> Result<(), PublishError> {
        self.link.current().map_or(Ok(()), |connection| unless_blocked(&*connection))
    }

    pub(crate) fn submit(
        &self,
        connection: &dyn Connection,
        content: Arc<Content>,
        is_mandatory: bool,
        lane: Lane,
        deadline: Instant,
    ) -> Result<Confirm, PublishError> {
        content.check(connection.frame_size())?;
        let (reply, answer) = oneshot::channel();
        connection.publish(PublishRequest {
            content,
            is_mandatory,
            lane,
            reply,
            _outstanding: self.outstanding[lane as usize].token(),
        });
        Ok(Confirm { answer, deadline })
    }

    /// Sends a copy of a message that is still on its queue, and waits for the confirm. `make` is
    /// given the most bytes that the properties may take, which only a connection knows.
    pub(crate) async fn send<E: From<PublishError>>(
        &self,
        is_mandatory: bool,
        make: impl FnOnce(usize) -> Result<Content, E>,
    ) -> Result<(), E> {
        let deadline = self.deadline();
        let connection = self.connection(deadline).await?;
        let content = Arc::new(make(connection.frame_size())?);
        let confirm = self.submit(&*connection, content, is_mandatory, Lane::Forward, deadline)?;
        Ok(confirm.wait().await?)
    }

    pub(crate) async fn all_confirmed(&self) {
        self.callers.wait().await;
        self.outstanding[Lane::User as usize].wait().await;
    }

    /// Forwards are not counted: their originals are still on the queue.
    pub(crate) fn unconfirmed(&self) -> usize {
        self.outstanding[Lane::User as usize].len()
    }
}

impl Confirm {
    pub(crate) async fn wait(self) -> Result<(), PublishError> {
        let why = match timeout_at(self.deadline, self.answer).await {
            Ok(Ok(answer)) => return answer,
            Ok(Err(_)) => "the connection closed before the confirm",
            Err(_) => "no confirm came in time",
        };
        Err(PublishError::new(PublishErrorKind::Unknown, why))
    }
}

fn unless_blocked(connection: &dyn Connection) -> Result<(), PublishError> {
    let reason = connection.status().read(|status| status.blocked.clone());
    reason.map_or(Ok(()), |reason| {
        Err(not_sent(format_args!("the broker has blocked this connection: {reason}")))
    })
}
