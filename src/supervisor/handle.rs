use std::{sync::Arc, time::Duration};

use futures_util::stream::FuturesOrdered;
use tokio::{sync::mpsc, time::timeout};
use tower_rabbitmq_layers::Stack;

use super::{Member, members::Members};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle},
    wire::{Error, ErrorKind, Report, Reports, Result},
};

/// A supervisor that was spawned just before the call may not have been polled yet.
const RUNS_WITHIN: Duration = Duration::from_secs(10);
const NOT_RUNNING: &str =
    "the supervisor is not running; before its `run`, add with `Supervisor::worker` or `consumer`";

/// Adds consumers to a [`Supervisor`](crate::Supervisor) while it runs, and removes them. It knows
/// them by their queues. Clones share it.
///
/// ```
/// # use tower_rabbitmq::{control::SupervisorHandle, *};
/// # async fn move_in(supervisor: SupervisorHandle, service: impl Stack + Clone) -> Result<(), Error> {
/// let worker = Worker::new("orders.acme", service).consumer(|it| it.shutdown_on_failure(false));
/// supervisor.add_worker(worker).await?;
///
/// println!("{}", supervisor.remove("orders.acme").await?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SupervisorHandle {
    pub(super) broker: Broker,
    pub(super) members: Arc<Members>,
    pub(super) join: mpsc::UnboundedSender<Member>,
}

impl SupervisorHandle {
    /// Starts `consumer`, and resolves when it has subscribed. That takes a running supervisor, and
    /// waits through an outage. The service stays ready meanwhile. If the future is dropped, the
    /// consumer stays until it is [removed](Self::remove).
    ///
    /// A consumer that cannot start is left out and stops nothing else. Once it has started, its
    /// failure [triggers the shutdown](Consumer::shutdown_on_failure) as any other's does.
    ///
    /// # Errors
    /// [`ErrorKind::Conflict`] if a consumer of that queue is running or draining here, and [`ErrorKind::Shutdown`]
    /// if the shutdown has begun. Otherwise why it could not start, as when the queue is missing, or the supervisor
    /// has not begun to run within 10 s.
    pub async fn add(&self, consumer: Consumer, stack: impl Stack) -> Result<ConsumerHandle> {
        self.start(consumer.handle(), consumer.joining_late().run(stack)).await
    }

    /// As [`add`](Self::add), for a [group](crate::Supervisor::group) of subscriptions. It resolves when
    /// the first has subscribed.
    ///
    /// # Errors
    /// As [`add`](Self::add).
    pub async fn add_group(
        &self,
        consumer: Consumer,
        subscriptions: usize,
        stack: impl Stack + Clone,
    ) -> Result<ConsumerHandle> {
        self.start(consumer.handle(), consumer.joining_late().run_group(subscriptions, stack)).await
    }

    pub(crate) fn broker(&self) -> &Broker {
        &self.broker
    }

    pub(crate) async fn start(
        &self,
        handle: ConsumerHandle,
        running: impl Future<Output = Result<Report>> + Send + 'static,
    ) -> Result<ConsumerHandle> {
        self.enrol(&handle, running)?;
        let started = tokio::select! {
            biased;
            started = handle.started() => started,
            Err(_) = timeout(RUNS_WITHIN, self.members.are_supervised.cancelled()) => {
                handle.begin_to_stop();
                Err(Error::invalid(NOT_RUNNING))
            }
        };
        let Err(cause) = started else { return Ok(handle) };
        self.members.take(|other| other.is(&handle));
        self.broker.registry().forget_failures(handle.queue());
        Err(cause)
    }

    fn enrol(
        &self,
        handle: &ConsumerHandle,
        running: impl Future<Output = Result<Report>> + Send + 'static,
    ) -> Result<()> {
        let queue = handle.queue();
        let _adding = self.members.adding.lock();
        if self.broker.shutdown().is_triggered() {
            return Err(Error::new(ErrorKind::Shutdown, "the shutdown has begun"));
        }
        if self.members.is_consumed(queue) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format_args!("{queue:?} has a consumer already"),
            ));
        }
        self.members.take(|ended| ended.queue() == queue);
        // If the supervisor has gone, this drops the consumer, which its handle then tells of.
        let _ = self.join.send(self.members.enrol(handle.clone(), running));
        Ok(())
    }

    /// [Stops](ConsumerHandle::stop) the consumers of `queue`, and gives their report, which the
    /// supervisor's own then leaves out. Once the future has been polled, dropping it changes nothing.
    ///
    /// Nothing is deleted. But the broker forgets that it declared the queue or its partitions, its side queues and any
    /// exchange that was declared with these alone, so that a reconnect does not make them again.
    /// It does so even if there is no consumer, as after an `add` that failed. A worker that is added
    /// later declares them again. Before you add a consumer, which follows what was declared, do so yourself.
    ///
    /// # Errors
    /// [`ErrorKind::NotFound`] if there is no consumer of `queue`. Otherwise as [`Consumer::run`]; the
    /// consumer is removed in that case too.
    pub async fn remove(&self, queue: &str) -> Result<Report> {
        let handles = self.members.take(|handle| handle.queue() == queue);
        handles.iter().for_each(ConsumerHandle::begin_to_stop);
        self.broker.declared().forget_with_side_queues(queue);
        if handles.is_empty() {
            return Err(Error::new(ErrorKind::NotFound, format_args!("{queue:?} has no consumer")));
        }
        self.broker.registry().forget_failures(queue);

        Reports::of_all(FuturesOrdered::from_iter(handles.iter().map(ConsumerHandle::stopped)))
            .await
    }

    /// The consumer of `queue`, or the first if there are several.
    pub fn consumer(&self, queue: &str) -> Option<ConsumerHandle> {
        self.consumers().into_iter().find(|handle| handle.queue() == queue)
    }

    /// The consumers that have not been removed, oldest first. Those that have ended are among them.
    pub fn consumers(&self) -> Vec<ConsumerHandle> {
        self.members.consumers()
    }
}
