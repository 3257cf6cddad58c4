//! Makes a worker's consumer and stack, with a default for all that was not set.

use std::time::Duration;

use futures_util::{FutureExt, future::BoxFuture};
use tower::ServiceBuilder;
use tower_rabbitmq_layers::{
    Message, OrderByKeyLayer, RetryPolicy, RetryRungLayer, Shutdown, Stack, batch::Batch,
    format::partition::KEY_HASH, from_fn,
};

use super::{MakeTask, Setup, Worker};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle, is_built_from, try_suspects_in_turn},
    supervisor::Task,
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
const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(5);
const FIRST_WAIT_IN_ORDER: Duration = Duration::from_secs(1);

pub(super) struct Assembly {
    pub(super) handle: ConsumerHandle,
    /// It declares, and then consumes.
    pub(super) running: BoxFuture<'static, Result<Report>>,
    pub(super) tasks: Vec<(String, Task)>,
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
        let policy = setup.policy.unwrap_or_else(|| default_policy(is_ordered));
        // An ordered message waits in place, and never on a rung.
        let policy = if is_ordered { policy.rung_threshold(Duration::ZERO) } else { policy };

        let consumer = Consumer::new(broker, topology.name()).prefetch(prefetch).rungs(&policy);
        let consumer = if is_ordered { consumer.only_alone() } else { consumer };
        let consumer =
            place(setup.settings.into_iter().fold(consumer, |consumer, change| change(consumer)));
        // In place, all the attempts are made on one delivery, and share its consumer timeout.
        let longest_run = consumer.longest_run() / if is_ordered { ATTEMPTS } else { 1 };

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

        let handle = consumer.handle();
        let outliving = |(name, make)| (name, until_stopped(handle.clone(), broker, make));
        let tasks = setup.tasks.into_iter().map(outliving).collect();

        let (may_declare, to_run) = (consumer.declares(), partitions.clone().ok().flatten());
        let broker = broker.clone();
        let preparing = async move {
            match may_declare {
                true => topology.declare(&broker, &policy, partitions?).await,
                false => topology.check(&broker, partitions?).await,
            }
        };
        let running = match to_run {
            Some(partitions) => consumer.run_partitions(preparing, partitions, stack).boxed(),
            None => consumer.run_after(preparing, stack).boxed(),
        };
        Assembly { handle, running, tasks }
    }
}

impl Setup {
    /// The concurrency, and the prefetch of each subscription.
    fn limits(&self, is_a_batch: bool) -> (u16, u16) {
        // A batch sees only the prefetch. Under a lower limit it would wait in vain for more messages.
        let (default, factor) = match (is_a_batch, self.partitions) {
            (true, _) => (DEFAULT_FOR_BATCHES, 1),
            (false, Some(_)) => (DEFAULT_CONCURRENCY, PREFETCH_OF_ALL_PARTITIONS),
            (false, None) => (DEFAULT_CONCURRENCY, PREFETCH_FOR_EACH_HANDLER),
        };
        let concurrency = self.concurrency.unwrap_or(default);
        let of_all = concurrency.saturating_mul(factor);
        let share = |count: usize| of_all.div_ceil(count.max(1).try_into().unwrap_or(u16::MAX));
        (concurrency, self.partitions.map_or(of_all, |count| share(count).max(2)))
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

fn until_stopped(consumer: ConsumerHandle, broker: &Broker, make: MakeTask) -> Task {
    let stop = Shutdown::new();
    let mut task = make(broker.clone(), stop.clone());
    Box::pin(async move {
        tokio::select! {
            biased;
            result = &mut task => return result,
            _reported = consumer.stopped() => stop.trigger(),
        }
        task.await
    })
}

/// Messages that have no key may depend on one another, so they all count as having the same.
fn published_key(message: &Message) -> String {
    let hash = message.properties().headers.integer(KEY_HASH);
    hash.map(|hash| hash.to_string()).unwrap_or_default()
}

fn default_policy(is_ordered: bool) -> RetryPolicy {
    if is_ordered {
        // Later messages of the key wait behind it, so the waits are short.
        return RetryPolicy::exponential(ATTEMPTS, FIRST_WAIT_IN_ORDER);
    }
    // Every wait is on a rung, since one in the process would take a slot from healthy messages.
    RetryPolicy::exponential(ATTEMPTS, FIRST_WAIT).multiplier(4.0).rung_threshold(FIRST_WAIT)
}
