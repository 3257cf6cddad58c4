//! A broker inside the process, for tests.

mod access;
mod arguments;
mod channel;
mod connection;
mod exchanges;
mod faults;
mod publishing;
mod queue;
pub(crate) mod record;
mod restart;
mod routing;
#[cfg(feature = "simulation")]
pub(crate) mod simulated;
mod state;
mod stream;
mod timed;
mod topology;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::{Message, Shutdown, Source};

use self::state::VirtualHost;
pub(crate) use self::stream::UnfinishedRead;
pub use self::{
    access::Access,
    faults::{Overflow, PublishFault, Version},
};
use crate::watched::Watched;

static BY_NAME: Mutex<BTreeMap<String, Weak<MemoryBrokerInner>>> = Mutex::new(BTreeMap::new());

/// An in-process broker with routing, prefetch, time to live, dead-lettering, length and delivery
/// limits, single active consumers, exclusive and auto-delete queues, streams, and faults on request.
///
/// Each is isolated from the others, and lives as long as a handle or a [`Broker`](crate::Broker)
/// does. Its clock is tokio's, so under paused time a long retry ladder takes no time at all.
///
/// ```
/// # use tower_rabbitmq::*;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
/// let memory = MemoryBroker::new();
/// let broker = Broker::connect(memory.url(), &Shutdown::new()).await?;
/// broker.declare(Topology::new().queue("orders")).await?;
/// broker.publisher().send(Outgoing::to_queue("orders", "not JSON")).await?;
///
/// tokio::spawn(Consumer::new(&broker, "orders").run(handler(|Json(_): Json<u32>| async {})));
/// memory.settled().await;
/// assert_eq!(memory.messages("orders.parked").len(), 1);
/// # Ok(()) }
/// ```
///
/// The [reference](crate::reference::testing) lists what it has of RabbitMQ, and the faults that it can stage.
#[derive(Clone)]
pub struct MemoryBroker(Arc<MemoryBrokerInner>);

struct MemoryBrokerInner {
    url: String,
    state: Watched<VirtualHost>,
    alarm: Mutex<Option<(Instant, AbortOnDropHandle<()>)>>,
}

impl MemoryBroker {
    /// A new, empty broker.
    pub fn new() -> Self {
        Self::named("")
    }

    /// The live broker of that name, or a new one. No name always gives a new one.
    pub(crate) fn named(name: &str) -> Self {
        let name = if name.is_empty() { uuid::Uuid::new_v4().to_string() } else { name.to_owned() };
        let mut by_name = BY_NAME.lock();
        by_name.retain(|_, shared| shared.strong_count() > 0);
        Self(by_name.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let url = format!("memory://{name}");
            let shared = Arc::new(MemoryBrokerInner {
                url,
                state: Watched::new(VirtualHost::new()),
                alarm: Mutex::new(None),
            });
            by_name.insert(name, Arc::downgrade(&shared));
            shared
        }))
    }

    /// The URL that connects to this broker. A bare `memory://` connects to a new one.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// The names of all queues.
    pub fn queues(&self) -> Vec<String> {
        self.0.state.read(|state| state.queues.keys().cloned().collect())
    }

    /// The messages that wait in `queue`, or that a stream retains, oldest first. Looking changes nothing.
    ///
    /// # Panics
    /// If there is no such queue, so that a misspelt name cannot pass for an empty queue.
    #[track_caller]
    pub fn messages(&self, queue: &str) -> Vec<Message> {
        let source = Source::new(queue, 1, &Shutdown::new());
        let messages = self.0.state.read(|state| {
            let queue = state.queues.get(queue)?;
            let as_message = |stored: &queue::Stored| {
                queue
                    .content_of(stored, state.faults.version)
                    .into_message()
                    .redelivered(stored.returns > 0)
                    .source(source.clone())
                    .build()
            };
            let logged = queue.log.iter().flat_map(|log| log.entries().map(|it| it.as_stored()));
            Some(
                queue
                    .ready
                    .iter()
                    .map(as_message)
                    .chain(logged.map(|it| as_message(&it)))
                    .collect(),
            )
        });
        let Some(messages) = messages else {
            panic!("no queue {queue:?} among {:?}", self.queues())
        };
        messages
    }

    /// How many deliveries from `queue` consumers hold.
    pub fn unacked(&self, queue: &str) -> usize {
        self.0.state.read(|state| {
            state
                .channels
                .values()
                .filter(|channel| channel.queue == queue)
                .map(|channel| channel.unacked.len())
                .sum()
        })
    }

    /// Resolves when nothing more will happen by itself: it is [`idle`](Self::idle), and no message
    /// waits on a rung. Dropping it has no effect.
    pub async fn settled(&self) {
        self.0
            .state
            .wait_for(|state| (state.is_idle() && !state.has_waiting_retries()).then_some(()))
            .await;
    }

    /// Resolves when every [`Consumer`](crate::Consumer) has emptied its queue and holds nothing,
    /// and no confirm is outstanding. Messages may wait on rungs. Dropping it has no effect.
    pub async fn idle(&self) {
        self.0.state.wait_for(|state| state.is_idle().then_some(())).await;
    }

    /// Ends the wait of every message on a rung now, and returns how many there were. For tests
    /// that cannot pause time, such as those with a real database. A delayed message that a relay
    /// has put on a rung becomes due.
    pub fn expire_rungs(&self) -> usize {
        self.change(VirtualHost::expire_rungs)
    }

    /// Counts a consumer from when it is made, so that `idle` does not resolve before it subscribes.
    pub(crate) fn expect_consumer(&self, queue: &str) -> ExpectedConsumer {
        self.change(|state| {
            state.expected_consumers.push(queue.to_owned());
            #[cfg(feature = "simulation")]
            state.record.note_consumer(queue);
        });
        ExpectedConsumer(self.clone(), queue.to_owned())
    }

    pub(crate) async fn next_change(&self) {
        let mut has_waited = false;
        self.0.state.wait_for(|_| std::mem::replace(&mut has_waited, true).then_some(())).await;
    }

    /// Makes a change, then everything that follows from it.
    fn change<R>(&self, change: impl FnOnce(&mut VirtualHost) -> R) -> R {
        self.0.state.update(|state| {
            let result = change(state);
            state.advance(Instant::now());
            self.set_alarm(state.next_deadline());
            result
        })
    }

    fn set_alarm(&self, deadline: Option<Instant>) {
        let mut alarm = self.0.alarm.lock();
        if alarm.as_ref().map(|(at, _)| *at) == deadline {
            return;
        }
        *alarm = deadline.zip(Handle::try_current().ok()).map(|(at, runtime)| {
            let shared = Arc::downgrade(&self.0);
            let task = runtime.spawn(async move {
                tokio::time::sleep_until(at).await;
                if let Some(shared) = shared.upgrade() {
                    Self(shared).change(|_| {});
                }
            });
            (at, AbortOnDropHandle::new(task))
        });
    }
}

impl Default for MemoryBroker {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryBroker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryBroker").field(&self.0.url).finish()
    }
}

#[derive(Debug)]
pub(crate) struct ExpectedConsumer(MemoryBroker, String);

impl Drop for ExpectedConsumer {
    fn drop(&mut self) {
        self.0.change(|state| {
            if let Some(index) = state.expected_consumers.iter().position(|queue| *queue == self.1)
            {
                state.expected_consumers.swap_remove(index);
            }
        });
    }
}
