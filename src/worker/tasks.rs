//! A worker's own tasks. They are members of its consumer's group, so whoever waits for the worker's end waits
//! for theirs too, and hears of their failure.

use futures_util::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use tower_rabbitmq_layers::Shutdown;

use crate::{
    broker::Broker,
    consumer::Consumer,
    supervisor::{Task, supervised},
    wire::{Error, Report, Reports, Result},
};

/// Its token is triggered once the consumer has ended.
pub(super) type MakeTask = Box<dyn FnOnce(Broker, Shutdown) -> Task + Send>;

pub(super) struct Tasks {
    parts: FuturesUnordered<BoxFuture<'static, Result<Report>>>,
    stop: Shutdown,
    /// Its bound is the tasks', also where the worker stops alone.
    own_stage: Shutdown,
}

impl Tasks {
    pub(super) fn of(consumer: &Consumer, broker: &Broker, all: Vec<(String, MakeTask)>) -> Self {
        let (stop, own_stage) = (Shutdown::new(), consumer.stage().child());
        let part = |(name, make): (String, MakeTask)| {
            let (membership, handle) = (consumer.membership(), consumer.handle());
            let (joins_late, drains_others) = (consumer.joins_late(), consumer.drains_others());
            let (worker, shutdown) = (handle.clone(), broker.shutdown().clone());
            let on_failure = move |failure: &Error| {
                // A worker that cannot join stops nothing else.
                if drains_others && (!joins_late || worker.has_started()) {
                    shutdown.trigger();
                }
                worker.fail(failure);
            };
            let task = make(broker.clone(), stop.clone());
            let (running, stopped) =
                (supervised(name, task, own_stage.clone(), on_failure), stop.draining());
            async move {
                if joins_late {
                    tokio::select! {
                        biased;
                        () = handle.may_have_messages() => {}
                        () = stopped => return Ok(Report::default()),
                    }
                }
                let result = running.await.map(|()| Report::default());
                membership.end(result.clone());
                result
            }
            .boxed()
        };
        Self { parts: all.into_iter().map(part).collect(), stop, own_stage }
    }

    pub(super) async fn run_beside(
        self,
        consuming: BoxFuture<'static, Result<Report>>,
    ) -> Result<Report> {
        let Self { parts, stop, own_stage } = self;
        let end_the_tasks = move |_: &_| [stop, own_stage].iter().for_each(Shutdown::trigger);
        parts.push(consuming.inspect(end_the_tasks).boxed());
        Reports::of_all(parts).await
    }
}
