//! A worker's own tasks. They are members of its consumer's group, so whoever waits for the worker's end waits
//! for theirs too, and hears of their failure.

use futures_util::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use tower_rabbitmq_layers::Shutdown;

use crate::{
    broker::Broker,
    consumer::Consumer,
    supervisor::{Task, supervised},
    wire::{Report, Reports, Result},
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
        let on_failure = if consumer.drains_others() { broker.shutdown() } else { &own_stage };
        let part = |(name, make): (String, MakeTask)| {
            let task = make(broker.clone(), stop.clone());
            let running = supervised(name, task, &own_stage, on_failure);
            let (membership, handle) = (consumer.membership(), consumer.handle());
            let (joins_late, stopped) = (consumer.joins_late(), stop.draining());
            async move {
                // A worker that cannot join must stop nothing else, as a task's failure might.
                if joins_late {
                    tokio::select! {
                        biased;
                        _ = handle.started() => {}
                        () = stopped => return Ok(Report::default()),
                    }
                }
                let result = running.await.map(|()| Report::default());
                membership.end(result.clone());
                result.inspect_err(|_| handle.begin_to_stop())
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
