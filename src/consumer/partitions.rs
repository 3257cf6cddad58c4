//! Runs a consumer on each partition of a queue, as one group.
//!
//! Every replica subscribes to all of them, and RabbitMQ gives each to the subscriber with the highest
//! priority. So the replicas share the partitions, and take over from one another, with no coordinator.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tower_rabbitmq_layers::Stack;

use super::{Consumer, Options};
use crate::{
    topology::Partitions,
    transport::CONSUMER_PRIORITY,
    wire::{Report, Reports, Result},
};

/// So many priorities have one rank. Chance decides among the replicas that give a partition the same.
const OF_ONE_RANK: i32 = 10_000;

impl Consumer {
    /// As [`run_after`](Self::run_after), for the partitions that have its queue's name.
    pub(crate) async fn run_partitions<S: Stack + Clone>(
        mut self,
        preparation: impl Future<Output = Result<()>>,
        partitions: Partitions,
        stack: S,
    ) -> Result<Report> {
        if let Err(failure) = self.prepare(preparation).await {
            return self.run_after(async { Err(failure) }, stack).await;
        }
        let queues = partitions.queues();
        let names = self.options.side_queues(&self.broker, &queues[0]).names;
        self.options.side_names = Some(partitions.side_names(names));
        self.options.subscriptions = queues.len();
        self.options.partitions = Some(partitions);

        let members = FuturesUnordered::new();
        for (place, (queue, priority)) in queues.iter().zip(priorities(queues.len())).enumerate() {
            let mut options = Options { partition: Some(queue.clone()), ..self.options.clone() };
            options.terms.arguments.insert(CONSUMER_PRIORITY, priority);
            // That is the whole group's, so one member does it.
            options.stop_when_idle.take_if(|_| place > 0);
            members.push(self.sibling(options).run_after(async { Ok(()) }, stack.clone()));
        }
        // It has stood for them all in readiness and in its handle, until now.
        let group = self.handle();
        drop(self);

        // Without one of them, the worker would seem to run while some keys never did.
        Reports::of_all(members.inspect(|_| group.begin_to_stop())).await
    }
}

/// Each rank once, in a random order. That shares the partitions more evenly than plain chance would.
fn priorities(count: usize) -> Vec<i32> {
    let ranks = (0..).take(count);
    let mut all: Vec<_> =
        ranks.map(|rank| rank * OF_ONE_RANK + fastrand::i32(0..OF_ONE_RANK)).collect();
    fastrand::shuffle(&mut all);
    all
}
