//! The handle that an application holds: both connections, and what is declared and running on them.

mod builder;
pub(crate) mod registry;
pub(crate) mod stuck;
mod topology;
#[cfg(feature = "simulation")]
pub(crate) mod witness;

use std::{fmt, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::Instant};
use tower_rabbitmq_layers::{
    Degradation, Shutdown, Source,
    driver::{Stage, reached, released},
    format::limits::check_name,
};

pub use self::builder::BrokerBuilder;
use self::registry::Registry;
use crate::{
    backoff::Backoff,
    link::{Announcer, Blocked, Declared, Dialer, Events, Link, Restorer},
    outbound::Outbound,
    transport::{Connection, ConnectionRole, Transport, memory::MemoryBroker},
    wire::{Error, ErrorKind, Obstacle, Result},
};

/// The broker notices a lost connection within three heartbeats. A lock that lasts much longer is
/// another program's.
const OWN_LOCK_WAIT: Duration = Duration::from_secs(120);
const MOST_DEPTH_QUESTIONS: usize = 2;

/// A connection to RabbitMQ that stays up: it reconnects through any outage, and restores the
/// topology and the subscriptions. Clones share it.
#[derive(Clone)]
pub struct Broker(Arc<BrokerInner>);

struct BrokerInner {
    name: String,
    virtual_host: String,
    shutdown: Shutdown,
    consuming: Link,
    outbound: Outbound,
    restorer: Arc<Restorer>,
    registry: Registry,
    /// Keeps the degradations of what is no consumer.
    others: Source,
    /// A question about the depth of a side queue can take a minute, and holds a channel meanwhile.
    depth_questions: Semaphore,
    events: Announcer,
    memory: Option<MemoryBroker>,
    #[cfg(feature = "simulation")]
    witness: std::sync::OnceLock<Arc<dyn witness::Witness>>,
}

impl Broker {
    /// Connects to `amqp://`, `amqps://` or `memory://`, or to the first that answers of several
    /// URLs with commas between. Dropping the future gives up.
    ///
    /// # Errors
    /// As [`BrokerBuilder::connect`].
    pub async fn connect(url: &str, shutdown: &Shutdown) -> Result<Self> {
        Self::builder(url).connect(shutdown).await
    }

    /// Starts a broker with a name, TLS, or other timeouts.
    pub fn builder(url: &str) -> BrokerBuilder {
        BrokerBuilder::new(url)
    }

    async fn open(
        options: &BrokerBuilder,
        transport: Arc<dyn Transport>,
        memory: Option<MemoryBroker>,
        shutdown: &Shutdown,
    ) -> Result<Self> {
        let (events, restorer) = (Announcer::new(), Arc::<Restorer>::default());
        let link = |role, restorer| {
            let dialer = Dialer {
                transport: transport.clone(),
                role,
                provider: options.connection.provider.clone(),
                patience: options.patience(),
                restorer,
                events: events.clone(),
            };
            until(shutdown, Stage::Triggered, dialer.connect())
        };
        let consuming = link(ConnectionRole::Consuming, Some(restorer.clone())).await?;
        let publishing = link(ConnectionRole::Publishing, None).await?;
        Ok(Self(Arc::new(BrokerInner {
            name: options.connection.name.clone(),
            virtual_host: transport.virtual_host().to_owned(),
            shutdown: shutdown.clone(),
            consuming,
            outbound: Outbound::new(publishing, &options.connection.name, &options.limits),
            restorer,
            registry: Registry::default(),
            others: Source::new("", 1, shutdown),
            depth_questions: Semaphore::new(MOST_DEPTH_QUESTIONS),
            events,
            memory,
            #[cfg(feature = "simulation")]
            witness: Default::default(),
        })))
    }

    /// The virtual host that it is connected to.
    pub fn virtual_host(&self) -> &str {
        &self.0.virtual_host
    }

    /// Resolves once every [`Consumer`](crate::Consumer) made so far has subscribed. Dropping the
    /// future has no effect.
    ///
    /// # Errors
    /// If one of them has failed, or the shutdown begins first.
    pub async fn subscribed(&self) -> Result<()> {
        until(&self.0.shutdown, Stage::Triggered, self.0.registry.all_started()).await
    }

    /// What happens to the connections and subscriptions from now on.
    pub fn events(&self) -> Events {
        self.0.events.listen()
    }

    /// Whether publishing is blocked, as last heard. It makes no round trip.
    pub fn blocked(&self) -> Blocked {
        match self.0.outbound.link.current() {
            Ok(connection) => {
                connection.status().read(|it| it.blocked.clone()).map_or(Blocked::No, Blocked::Yes)
            }
            Err(_) => Blocked::Unknown,
        }
    }

    /// Makes [health](crate::Health) degraded, with `reason`, until the guard is dropped. It is for a task
    /// that runs beside the consumers, such as a relay.
    pub fn degrade(&self, reason: impl Into<String>) -> Degradation {
        self.0.others.degrade(reason)
    }

    pub(crate) fn degradations(&self) -> Vec<String> {
        self.0.others.degradations()
    }

    pub(crate) fn depth_questions(&self) -> &Semaphore {
        &self.0.depth_questions
    }

    /// The token that this broker was connected with.
    pub fn shutdown(&self) -> &Shutdown {
        &self.0.shutdown
    }

    /// The broker behind a `memory://` URL.
    pub fn memory(&self) -> Option<&MemoryBroker> {
        self.0.memory.as_ref()
    }

    /// Triggers the shutdown, waits for consumers, [guards](Shutdown::hold) and outstanding confirms
    /// within its bound, and closes both connections whatever happened.
    ///
    /// If the future is dropped, the connections go with the last clone of the broker.
    ///
    /// # Errors
    /// [`ErrorKind::DrainCutShort`] if some publishes were still unconfirmed.
    pub async fn close(&self) -> Result<()> {
        let BrokerInner { shutdown, consuming, outbound, .. } = &*self.0;
        shutdown.trigger();
        let finished = async {
            released(shutdown).await;
            outbound.all_confirmed().await;
            Ok(())
        };
        let _ = until(shutdown, Stage::GraceOver, finished).await;
        // Consumers end by themselves soon after, and still need the connections until they do.
        let consumers = async {
            self.0.registry.none_running().await;
            Ok(())
        };
        let _ = until(shutdown, Stage::Closed, consumers).await;

        let unconfirmed = outbound.unconfirmed();
        let close_consuming = async {
            self.delete_temporary_queues().await;
            consuming.close().await;
        };
        tokio::join!(close_consuming, outbound.close());
        match unconfirmed {
            0 => Ok(()),
            _ => Err(Error::new(
                ErrorKind::DrainCutShort,
                format_args!("closed with {unconfirmed} publishes unconfirmed"),
            )),
        }
    }

    #[cfg(feature = "http")]
    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn consuming(&self) -> &Link {
        &self.0.consuming
    }

    pub(crate) fn outbound(&self) -> &Outbound {
        &self.0.outbound
    }

    pub(crate) fn declared(&self) -> &Declared {
        &self.0.restorer.declared
    }

    pub(crate) fn restorer(&self) -> &Restorer {
        &self.0.restorer
    }

    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    pub(crate) fn announcer(&self) -> &Announcer {
        &self.0.events
    }

    /// Makes a call that is safe to repeat, on the consuming connection, through any outage.
    async fn call<T, F>(&self, call: impl Fn(Arc<dyn Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::new();
        let mut last_loss: Option<Instant> = None;
        let calling = async {
            loop {
                let connection = self.0.consuming.connected().await?;
                match call(connection).await {
                    Err(cause) if cause.kind() == ErrorKind::Connection => {
                        last_loss = Some(Instant::now());
                        tracing::warn!(%cause, "trying again")
                    }
                    Err(cause)
                        if cause.obstacle() == Some(Obstacle::Lock)
                            && last_loss.is_some_and(|at| at.elapsed() < OWN_LOCK_WAIT) =>
                    {
                        tracing::warn!(%cause, "waiting for the lost connection's lock")
                    }
                    answer => return answer,
                }
                tokio::time::sleep(backoff.next()).await;
            }
        };
        until(&self.0.shutdown, Stage::GraceOver, calling).await
    }
}

pub(crate) fn check_queue_name(queue: &str) -> Result<()> {
    // AMQP reads the empty name as "the queue last declared on this channel".
    if queue.is_empty() {
        Err(Error::invalid("a queue's name is empty"))
    } else {
        check_name(queue).map_err(Error::invalid)
    }
}

async fn until<T>(
    shutdown: &Shutdown,
    stage: Stage,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        result = work => result,
        () = reached(shutdown, stage) => Err(Error::new(ErrorKind::Shutdown, "gave up waiting for the broker: shutting down")),
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("name", &self.0.name).finish_non_exhaustive()
    }
}
