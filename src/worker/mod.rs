//! A queue, its topology and the usual stack, in one expression.

mod assembly;
mod tasks;
mod topology;
mod waits;

use std::{any::Any, fmt, time::Duration};

use futures_util::FutureExt;
use tower::Layer;
use tower_rabbitmq_layers::{
    BoxError, DeadLetterLayer, DrainGuardLayer, EnvelopeLayer, Message, OrderByKeyLayer, ParkLayer,
    RetryPolicy, Router, Shutdown, Stack, body::BodyLayer, drain_guard::DrainGuard,
    reply::ReplyLayer,
};

pub(crate) use self::waits::Waits;
use self::{tasks::MakeTask, topology::OwnTopology};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle},
    supervisor::{Supervisor, SupervisorHandle},
    topology::Queue,
    wire::{Report, Result},
};

/// Runs a handler on a queue: it declares the queue and its side queues, and stacks the usual layers
/// in their order.
///
/// ```no_run
/// use tower_rabbitmq::{BoxError, Json, prelude::*};
///
/// #[tokio::main]
/// async fn main() -> Result<(), BoxError> {
///     let broker = Broker::connect("amqp://localhost", &Shutdown::on_signal()?).await?;
///     let greet = handler(|Json(name): Json<String>| async move { println!("hello, {name}") });
///     Worker::new("greetings", greet).bind("people", "joined.*").run(&broker).await?;
///     Ok(())
/// }
/// ```
///
/// The [reference](crate::reference::workers) lists its defaults.
#[must_use = "a worker does nothing until it is run"]
pub struct Worker<S> {
    service: S,
    setup: Setup,
}

struct Setup {
    topology: OwnTopology,
    /// The message types that its service is known to take.
    types: Vec<String>,
    /// Given the default, which depends on whether it keeps order.
    policy: Box<dyn FnOnce(Waits) -> RetryPolicy + Send>,
    concurrency: Option<u16>,
    timeout: Option<Duration>,
    envelope: Option<EnvelopeLayer>,
    dead_letter: DeadLetterLayer,
    park: ParkLayer,
    replies: Option<ReplyLayer>,
    order: Option<OrderByKeyLayer<String>>,
    partitions: Option<usize>,
    bodies: Option<BodyLayer>,
    settings: Vec<Box<dyn FnOnce(Consumer) -> Consumer + Send>>,
    tasks: Vec<(String, MakeTask)>,
}

impl<S: Stack + Clone> Worker<DrainGuard<S>> {
    /// A worker that gives the messages of `queue` to `service`, which is usually a
    /// [`handler`](crate::handler()) or a [`Router`](crate::Router).
    ///
    /// A plain name takes a queue that exists as it is, and otherwise makes a
    /// [replicated work queue](crate::Topology::replicated_work_queue). A [`Queue`] of another type, or with
    /// arguments, must match the one that exists.
    pub fn new(queue: impl Into<Queue>, service: S) -> Self {
        let router = (&service as &dyn Any).downcast_ref::<Router>();
        let setup = Setup {
            topology: OwnTopology::of(queue.into()),
            types: router.into_iter().flat_map(Router::types).map(str::to_owned).collect(),
            policy: Box::new(Waits::policy),
            concurrency: None,
            timeout: None,
            envelope: None,
            dead_letter: DeadLetterLayer::new(),
            park: ParkLayer::new(),
            replies: None,
            order: None,
            partitions: None,
            bodies: None,
            settings: Vec::new(),
            tasks: Vec::new(),
        };
        Self { service: DrainGuardLayer::new().layer(service), setup }
    }
}

impl<S: Stack + Clone> Worker<S> {
    /// Binds the queue to `exchange` for `routing_key`. An exchange that does not exist is made as a
    /// topic exchange, or for an empty key as a fanout.
    pub fn bind(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.setup.topology.bind(exchange.into(), routing_key.into());
        self
    }

    /// How a failed message is retried. By default it has five attempts, and waits on the broker for 5,
    /// 20, 80 and 320 s between them. One that [keeps order](Self::order_by) waits in place, from 1 to 8 s.
    pub fn retry(self, policy: RetryPolicy) -> Self {
        self.retry_by(|_| policy)
    }

    pub(crate) fn retry_by(
        mut self,
        make: impl FnOnce(Waits) -> RetryPolicy + Send + 'static,
    ) -> Self {
        self.setup.policy = Box::new(make);
        self
    }

    /// How many messages run at once. The default is 8, and the least 1. The prefetch is eight times as many, or
    /// 16 times for all partitions together.
    ///
    /// For a [batch](crate::batch()) it counts messages too. Unless they keep order, it is then the prefetch itself,
    /// and the default is 400.
    pub fn concurrency(mut self, most: usize) -> Self {
        self.setup.concurrency = Some(u16::try_from(most.max(1)).unwrap_or(u16::MAX));
        self
    }

    /// How long an attempt may take before it fails. The default is half of the
    /// [consumer timeout](Consumer::consumer_timeout), and so 15 minutes. In order, it is a fifth of that.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.setup.timeout = Some(timeout);
        self
    }

    /// Wraps each attempt in `layer`, inside the retries, the concurrency limit and the timeout. A
    /// later layer stands outside an earlier one.
    pub fn layer<L>(self, layer: L) -> Worker<L::Service>
    where
        L: Layer<S, Service: Stack + Clone>,
    {
        Worker { service: layer.layer(self.service), setup: self.setup }
    }

    /// Reads the id and the type from where [another producer](crate::reference::other_producers) keeps them.
    /// The layer sees a body as it arrived, before [`bodies`](Self::bodies) has decoded it.
    pub fn envelope(mut self, layer: EnvelopeLayer) -> Self {
        self.setup.envelope = Some(layer);
        self
    }

    /// Uses this layer for dead letters, say one that redacts their reasons.
    pub fn dead_letter(mut self, layer: DeadLetterLayer) -> Self {
        self.setup.dead_letter = layer;
        self
    }

    /// Uses this layer for what cannot be read.
    pub fn park(mut self, layer: ParkLayer) -> Self {
        self.setup.park = layer;
        self
    }

    /// [Answers requests](crate::reply) with the handler's value.
    pub fn replies(mut self) -> Self {
        self.setup.replies = Some(ReplyLayer::new());
        self
    }

    /// Decodes each delivery with `bodies`, and encodes what its outcome publishes.
    pub fn bodies(mut self, bodies: BodyLayer) -> Self {
        self.setup.bodies = Some(bodies);
        self
    }

    /// Runs the messages that have one key [in order](OrderByKeyLayer). The queue is declared with a
    /// single active consumer, so that other replicas stand by, and one that exists without is refused.
    pub fn order_by(mut self, key_of: impl Fn(&Message) -> String + Send + Sync + 'static) -> Self {
        self.setup.order = Some(OrderByKeyLayer::new(key_of));
        self.setup.topology = self.setup.topology.for_one_consumer();
        self
    }

    /// Keeps the messages of each key in order, and shares the keys among the replicas. The queue becomes
    /// `count` [partitions](crate::Topology::partitioned_queue), from 1 to 96, behind an exchange that has
    /// its name. Publishers send to that exchange, and give the key with
    /// [`ordered_by`](crate::Outgoing::ordered_by). The [guide](crate::guide::publishing) has an example.
    pub fn partitions(mut self, count: usize) -> Self {
        self.setup.partitions = Some(count);
        self
    }

    /// Changes the settings of its [`Consumer`]. With [`declare(false)`](Consumer::declare), the worker
    /// declares nothing either.
    pub fn consumer(mut self, change: impl FnOnce(Consumer) -> Consumer + Send + 'static) -> Self {
        self.setup.settings.push(Box::new(change));
        self
    }

    /// Runs a [task](Supervisor::task) for as long as the worker. It is given the broker, and a token that
    /// is triggered once the worker has drained, so that it can serve the last handlers too. It then has one
    /// more bound, unless the shutdown's passes first. The worker ends only with its tasks, and fails if one does.
    pub fn task<T, E>(
        mut self,
        name: impl Into<String>,
        task: impl FnOnce(Broker, Shutdown) -> T + Send + 'static,
    ) -> Self
    where
        T: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let make = |broker, stop| task(broker, stop).map(|it| it.map_err(Into::into)).boxed();
        self.setup.tasks.push((name.into(), Box::new(make)));
        self
    }

    /// Runs until the shutdown, drains, and closes the broker. To run several, give them to a
    /// [`Supervisor`](Supervisor::worker). Dropping the future is as for [`Supervisor::run`].
    ///
    /// # Errors
    /// If the broker refuses a declaration. Otherwise as [`Consumer::run`].
    pub fn run(self, broker: &Broker) -> impl Future<Output = Result<Report>> + Send + use<S> {
        Supervisor::new(broker).worker(self).run()
    }
}

/// What a worker shows to other services.
#[cfg(feature = "asyncapi")]
pub(crate) struct Outline<'a> {
    pub(crate) queue: &'a Queue,
    /// Each is an exchange and a key.
    pub(crate) bindings: &'a [(String, String)],
    pub(crate) partitions: Option<usize>,
    pub(crate) types: &'a [String],
}

impl<S> Worker<S> {
    pub(crate) fn taking(mut self, types: &[&str]) -> Self {
        self.setup.types = types.iter().copied().map(str::to_owned).collect();
        self
    }

    #[cfg(feature = "asyncapi")]
    pub(crate) fn outline(&self) -> Outline<'_> {
        let Setup { topology: OwnTopology { queue, bindings, .. }, types, partitions, .. } =
            &self.setup;
        Outline { queue, bindings, partitions: *partitions, types }
    }
}

impl Supervisor {
    /// Adds a worker. A declaration that fails counts as a failure of its consumer, and so does a
    /// second worker for one queue.
    pub fn worker(mut self, worker: Worker<impl Stack + Clone>) -> Self {
        let is_alone = self.claim_for_a_worker(worker.setup.topology.name());
        let assembly = worker.assemble(self.broker(), is_alone, |consumer| self.in_stage(consumer));
        self.enrol(assembly.handle, assembly.running);
        self
    }
}

impl SupervisorHandle {
    /// As [`add`](Self::add), for a worker, which declares its queue first.
    ///
    /// # Errors
    /// As [`add`](Self::add), and if the broker refuses a declaration.
    pub async fn add_worker(&self, worker: Worker<impl Stack + Clone>) -> Result<ConsumerHandle> {
        let assembly = worker.assemble(self.broker(), true, Consumer::joining_late);
        self.start(assembly.handle, assembly.running).await
    }
}

impl<S> fmt::Debug for Worker<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("queue", &self.setup.topology.name()).finish_non_exhaustive()
    }
}
