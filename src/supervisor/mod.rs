mod handle;
mod members;
mod relay;
mod task;

use std::{collections::BTreeSet, fmt, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::mpsc;
use tower_rabbitmq_layers::{BoxError, Shutdown, Stack};

pub use self::handle::SupervisorHandle;
pub(crate) use self::task::{Task, supervised};
use self::{members::Members, relay::beside_a_relay};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle, stream::Reader},
    wire::{Report, Result},
};

/// It leaves its result with the [`Members`].
type Member = BoxFuture<'static, ()>;

/// Runs consumers and tasks of your own until the shutdown, so that the failure of any drains them
/// all, and then closes the broker.
///
/// ```
/// # use tower_rabbitmq::*;
/// # async fn run(broker: Broker, orders: impl Stack) -> Result<Report, Error> {
/// let draining = broker.shutdown().draining();
/// Supervisor::new(&broker)
///     .consumer(Consumer::new(&broker, "orders"), orders)
///     .task("janitor", async move {
///         draining.await;
///         Ok::<_, BoxError>(())
///     })
///     .run()
///     .await
/// # }
/// ```
#[must_use = "a supervisor does nothing until it is run"]
pub struct Supervisor {
    broker: Broker,
    /// The token of what is added next, if it is not the broker's.
    stage: Option<Shutdown>,
    running: FuturesUnordered<Member>,
    members: Arc<Members>,
    queues_of_workers: BTreeSet<String>,
    joining: mpsc::UnboundedReceiver<Member>,
    join: mpsc::UnboundedSender<Member>,
}

impl Supervisor {
    /// A supervisor with nothing to run yet.
    pub fn new(broker: &Broker) -> Self {
        let (join, joining) = mpsc::unbounded_channel();
        Self {
            broker: broker.clone(),
            stage: None,
            running: FuturesUnordered::new(),
            members: Arc::default(),
            queues_of_workers: BTreeSet::new(),
            joining,
            join,
        }
    }

    /// A handle that adds and removes consumers. While one lives, the supervisor runs until the
    /// shutdown, even with nothing to run.
    pub fn handle(&self) -> SupervisorHandle {
        SupervisorHandle {
            broker: self.broker.clone(),
            members: self.members.clone(),
            join: self.join.clone(),
        }
    }

    /// Has the consumers and tasks that are added after this call stop with `shutdown`. With a
    /// [next stage](Shutdown::next_stage), they outlive those that were added before.
    pub fn stage(mut self, shutdown: &Shutdown) -> Self {
        self.stage = Some(shutdown.clone());
        self
    }

    /// Adds a consumer and its stack.
    pub fn consumer(self, consumer: Consumer, stack: impl Stack) -> Self {
        self.enrol(consumer.handle(), self.in_stage(consumer).run(stack));
        self
    }

    pub(crate) fn enrol(
        &self,
        handle: ConsumerHandle,
        running: impl Future<Output = Result<Report>> + Send + 'static,
    ) {
        self.running.push(self.members.enrol(handle, running));
    }

    /// False if another worker has this queue.
    pub(crate) fn claim_for_a_worker(&mut self, queue: &str) -> bool {
        self.queues_of_workers.insert(queue.to_owned())
    }

    pub(crate) fn broker(&self) -> &Broker {
        &self.broker
    }

    /// Adds a group of `subscriptions` consumers of one queue, at least one. Each has a channel, the
    /// prefetch and a clone of `stack`, and they share one handle and one report.
    pub fn group(
        self,
        consumer: Consumer,
        subscriptions: usize,
        stack: impl Stack + Clone,
    ) -> Self {
        self.enrol(consumer.handle(), self.in_stage(consumer).run_group(subscriptions, stack));
        self
    }

    /// Adds the reader of a stream and its stack.
    pub fn reader(self, reader: Reader, stack: impl Stack) -> Self {
        self.consumer(reader.into_consumer(), stack)
    }

    pub(crate) fn in_stage(&self, consumer: Consumer) -> Consumer {
        match &self.stage {
            Some(stage) => consumer.stop_with(stage),
            None => consumer,
        }
    }

    /// Adds a task, such as an HTTP server. It should end when the [drain](crate::Shutdown::draining)
    /// begins, and is aborted after the bound. An error or a panic triggers the shutdown; `Ok` does not.
    pub fn task<T, E>(self, name: impl Into<String>, task: T) -> Self
    where
        T: IntoFuture<Output = Result<(), E>, IntoFuture: Send + 'static>,
        E: Into<BoxError>,
    {
        let shutdown = self.broker.shutdown().clone();
        let stage = self.stage.clone().unwrap_or_else(|| shutdown.clone());
        let task = task.into_future().map(|result| result.map_err(Into::into)).boxed();
        let running = supervised(name.into(), task, stage, move |_| shutdown.trigger());
        self.running.push(self.members.enrol_task(running));
        self
    }

    /// Runs everything to its end, and closes the broker. Dropping the future aborts it all, and the
    /// broker has every unsettled message again.
    ///
    /// If its broker has declared the [delay queues](crate::Topology::delay_queues) and has no
    /// [relay](crate::delay::Relay), one runs meanwhile.
    ///
    /// # Errors
    /// The first failure, or a drain cut short. The error has the [report](crate::Error::report) of all queues,
    /// but for those that were [removed](SupervisorHandle::remove).
    pub async fn run(self) -> Result<Report> {
        let Self { broker, mut running, members, mut joining, join, .. } = self;
        drop(join);
        members.are_supervised.cancel();
        let mut is_open = true;
        let supervising = async {
            while is_open || !running.is_empty() {
                tokio::select! {
                    biased;
                    Some(()) = running.next() => {}
                    joiner = joining.recv(), if is_open => match joiner {
                        Some(member) => running.push(member),
                        None => is_open = false,
                    },
                    () = broker.shutdown().draining(), if !joining.is_closed() => joining.close(),
                }
            }
        };
        beside_a_relay(&broker, supervising).await;
        let mut reports = members.reports();
        reports.add(broker.close().await.map(|()| Report::default()));
        reports.into_result()
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supervisor").field("members", &self.running.len()).finish_non_exhaustive()
    }
}
