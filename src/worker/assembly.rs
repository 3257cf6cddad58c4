//! Makes a worker's consumer and stack, with a default for all that was not set.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use tower::ServiceBuilder;
use tower_rabbitmq_layers::{
    Message, OrderByKeyLayer, RetryRungLayer, Stack, batch::Batch, format::partition::KEY_HASH,
    from_fn,
};

use super::{Setup, Waits, Worker, tasks::Tasks};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle, is_built_from, try_suspects_in_turn},
    topology::Partitions,
    wire::{Error, Report, Result},
};

/// It leaves room in a connection pool of ten, which is sqlx's default.
const DEFAULT_CONCURRENCY: u16 = 8;
/// Four batches of the default size.
const DEFAULT_FOR_BATCHES: u16 = 400;
/// Enough that a quick handler never waits for the broker, and few enough to share a backlog.
const PREFETCH_FOR_EACH_HANDLER: u16 = 8;
/// Shared out among the partitions. One replica may have them all, and what it holds must run within the
/// consumer timeout.
const PREFETCH_OF_ALL_PARTITIONS: u16 = 16;

pub(super) struct Assembly {
    pub(super) handle: ConsumerHandle,
    /// It declares, and then consumes beside its tasks.
    pub(super) running: BoxFuture<'static, Result<Report>>,
}

impl<S: Stack + Clone> Worker<S> {
    /// `place` gives the consumer its place in a supervisor. Unless it `is_alone` there with its queue, it fails.
    pub(super) fn assemble(
        self,
        broker: &Broker,
        is_alone: bool,
        place: impl FnOnce(Consumer) -> Consumer,
    ) -> Assembly {
        let Self { service, setup } = self;
        let (concurrency, prefetch) = setup.limits(is_built_from::<S, Batch<(), (), ()>>());
        let partitions = setup.checked_partitions(is_alone);
        let topology = setup.topology;
        let order = setup.partitions.map(|_| OrderByKeyLayer::new(published_key)).or(setup.order);
        let is_ordered = order.is_some();
        let waits = if is_ordered { Waits::IN_ORDER } else { Waits::ON_RUNGS };
        let policy = (setup.policy)(waits);
        // An ordered message waits in place, and never on a rung.
        let policy = if is_ordered { policy.rung_threshold(Duration::ZERO) } else { policy };

        let consumer = Consumer::new(broker, topology.name()).prefetch(prefetch).rungs(&policy);
        let consumer = if is_ordered { consumer.only_alone() } else { consumer };
        let consumer =
            place(setup.settings.into_iter().fold(consumer, |consumer, change| change(consumer)));
        // In place, all the attempts are made on one delivery, and share its consumer timeout.
        let longest_run = consumer.longest_run() / if is_ordered { waits.attempts } else { 1 };

        let stack = ServiceBuilder::new()
            .option_layer(setup.envelope)
            .option_layer(setup.replies)
            .option_layer(order)
            .layer(setup.dead_letter)
            .layer(setup.park)
            .layer(RetryRungLayer::new(policy.clone()))
            .option_layer(setup.partitions.map(|_| from_fn(try_suspects_in_turn)))
            .option_layer(setup.bodies)
            .concurrency_limit(concurrency.into())
            .timeout(setup.timeout.unwrap_or(longest_run))
            .map_response(Into::into)
            .service(service);

        let (handle, tasks) = (consumer.handle(), Tasks::of(&consumer, broker, setup.tasks));
        let (may_declare, to_run) = (consumer.declares(), partitions.clone().ok().flatten());
        let broker = broker.clone();
        let preparing = async move {
            match may_declare {
                true => topology.declare(&broker, &policy, partitions?).await,
                false => topology.check(&broker, partitions?).await,
            }
        };
        let consuming = match to_run {
            Some(partitions) => consumer.run_partitions(preparing, partitions, stack).boxed(),
            None => consumer.run_after(preparing, stack).boxed(),
        };
        Assembly { handle, running: tasks.run_beside(consuming).boxed() }
    }
}

impl Setup {
    /// The concurrency, and the prefetch of each subscription.
    fn limits(&self, is_a_batch: bool) -> (u16, u16) {
        // A batch sees only the prefetch, and under a lower limit would wait in vain for more messages. In
        // order it may get one at a time, and a large prefetch would then outlast the consumer timeout.
        if is_a_batch && self.order.is_none() && self.partitions.is_none() {
            let or = |default| self.concurrency.unwrap_or(default);
            return (or(u16::MAX), or(DEFAULT_FOR_BATCHES));
        }
        let concurrency = self.concurrency.unwrap_or(DEFAULT_CONCURRENCY);
        let prefetch = match self.partitions {
            Some(count) => {
                let of_all = concurrency.saturating_mul(PREFETCH_OF_ALL_PARTITIONS);
                of_all.div_ceil(u16::try_from(count.max(1)).unwrap_or(u16::MAX)).max(2)
            }
            None => concurrency.saturating_mul(PREFETCH_FOR_EACH_HANDLER),
        };
        (concurrency, prefetch)
    }

    fn checked_partitions(&self, is_alone: bool) -> Result<Option<Partitions>> {
        if !is_alone {
            return Err(Error::invalid(
                "two workers would each get some of the other's messages; give them a queue each, or use a `Router`",
            ));
        }
        if self.partitions.is_some() && self.order.is_some() {
            return Err(Error::invalid(
                "in partitions, the key is the one that the publisher gives to `ordered_by`; leave out `order_by`",
            ));
        }
        self.partitions.map(|count| Partitions::new(self.topology.name(), count)).transpose()
    }
}

/// Messages that have no key may depend on one another, so they all count as having the same.
fn published_key(message: &Message) -> String {
    let hash = message.properties().headers.integer(KEY_HASH);
    hash.map(|hash| hash.to_string()).unwrap_or_default()
}
