//! The publishing connection, as publishers and the consumer's forwards share it.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, timeout_at},
};
use tokio_util::task::TaskTracker;

use super::{PublishError, PublishErrorKind};
use crate::{
    BrokerBuilder,
    broker::Link,
    telemetry::PublishMetrics,
    transport::{Connection, Content, Lane, PublishRequest, limits},
};

pub(crate) struct Outbound {
    pub(crate) link: Link,
    pub(super) permits: Arc<Semaphore>,
    /// Calls of a publisher in progress, including those that wait for a permit.
    pub(super) callers: TaskTracker,
    pub(super) origin: String,
    pub(crate) max_message_size: usize,
    pub(super) metrics: PublishMetrics,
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
    pub(crate) fn new(link: Link, options: &BrokerBuilder) -> Self {
        // A closed tracker still hands out tokens, and its `wait` resolves whenever none is left.
        let [callers, user, forward] = std::array::from_fn(|_| {
            let tracker = TaskTracker::new();
            tracker.close();
            tracker
        });
        Self {
            link,
            permits: Arc::new(Semaphore::new(options.max_outstanding)),
            callers,
            origin: format!("{}@{}", options.name, gethostname::gethostname().to_string_lossy()),
            max_message_size: options.max_message_size,
            metrics: PublishMetrics::default(),
            outstanding: [user, forward],
            confirm_timeout: options.confirm_timeout,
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

    pub(super) fn refuse_if_blocked(&self) -> Result<(), PublishError> {
        self.link.current().map_or(Ok(()), |connection| unless_blocked(&*connection))
    }

    pub(crate) fn submit(
        &self,
        connection: &dyn Connection,
        content: Arc<Content>,
        lane: Lane,
        deadline: Instant,
    ) -> Result<Confirm, PublishError> {
        limits::check(&content, connection.frame_size())?;
        let (reply, answer) = oneshot::channel();
        connection.publish(PublishRequest {
            content,
            lane,
            reply,
            _outstanding: self.outstanding[lane as usize].token(),
        });
        Ok(Confirm { answer, deadline })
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

pub(super) fn not_sent(why: impl std::fmt::Display) -> PublishError {
    PublishError::new(PublishErrorKind::NotSent, why)
}
