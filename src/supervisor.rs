use std::fmt;

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::{
    BoxError, Stack,
    driver::{Stage, reached},
};

use crate::{
    broker::Broker,
    consumer::Consumer,
    wire::{Error, ErrorKind, Report, Reports, Result},
};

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
    members: FuturesUnordered<BoxFuture<'static, Result<Report>>>,
}

impl Supervisor {
    /// A supervisor with nothing to run yet.
    pub fn new(broker: &Broker) -> Self {
        Self { broker: broker.clone(), members: FuturesUnordered::new() }
    }

    /// Adds a consumer and its stack.
    pub fn consumer(self, consumer: Consumer, stack: impl Stack) -> Self {
        self.members.push(consumer.run(stack).boxed());
        self
    }

    /// Adds a [group](Consumer::run_group) of subscriptions to one queue.
    pub fn group(
        self,
        consumer: Consumer,
        subscriptions: usize,
        stack: impl Stack + Clone,
    ) -> Self {
        self.members.push(consumer.run_group(subscriptions, stack).boxed());
        self
    }

    /// Adds a task, such as an HTTP server. It should end when the [drain](crate::Shutdown::draining)
    /// begins, and is aborted after the bound. An error or a panic triggers the shutdown; `Ok` does not.
    pub fn task<T, E>(self, name: impl Into<String>, task: T) -> Self
    where
        T: IntoFuture<Output = Result<(), E>, IntoFuture: Send + 'static>,
        E: Into<BoxError>,
    {
        let (name, shutdown) = (name.into(), self.broker.shutdown().clone());
        let task = task.into_future().map(|result| result.map_err(Into::into)).boxed();
        let supervised = async move {
            let _hold = shutdown.hold();
            let error: BoxError = tokio::select! {
                biased;
                ended = AbortOnDropHandle::new(tokio::spawn(task)) => match ended {
                    Ok(Ok(())) => return Ok(Report::default()),
                    Ok(Err(error)) => error,
                    Err(panic) => panic.into(),
                },
                () = reached(&shutdown, Stage::GraceOver) => {
                    return Err(Error::new(ErrorKind::DrainCutShort, format_args!("the task {name:?} outlasted the bound")));
                }
            };
            shutdown.trigger();
            Err(Error::caused_by(
                ErrorKind::Service,
                format_args!("the task {name:?} failed"),
                error,
            ))
        };
        self.members.push(supervised.boxed());
        self
    }

    /// Runs everything to its end, and closes the broker. Dropping the future aborts it all, and the
    /// broker has every unsettled message again.
    ///
    /// # Errors
    /// The first failure, or a drain cut short. The error has the [report](Error::report) of all queues.
    pub async fn run(mut self) -> Result<Report> {
        let mut reports = Reports::default();
        while let Some(result) = self.members.next().await {
            reports.add(result);
        }
        reports.add(self.broker.close().await.map(|()| Report::default()));
        reports.into_result()
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supervisor").field("members", &self.members.len()).finish_non_exhaustive()
    }
}
