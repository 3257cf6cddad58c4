//! Work that takes many messages, and whose state outlives any process. The [guide](crate::guide::saga)
//! builds one.

pub mod store;

mod advance;
mod held;
mod memory;
mod routes;
mod state;
mod step;
mod timer;
mod turns;

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use tower::service_fn;
use tower_rabbitmq_layers::{BoxError, Contract, Message, Outcome, Stack};

use self::{
    advance::Runner,
    routes::{Routes, When},
    store::SagaStore,
    turns::Turns,
};
pub use self::{
    memory::{MemoryLock, MemorySagas},
    state::{Current, SagaState},
    step::Step,
};
use crate::{topology::Queue, worker::Worker};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A time further off than this may not fit a store.
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Gives each message to a handler, with the state `S` of the instance that its key names, and commits
/// the [`Step`] that the handler returns. One message of an instance runs at a time, and each runs once.
///
/// A later handler for the same message and occasion replaces an earlier one.
#[must_use = "a saga does nothing until it is run"]
pub struct Saga<S, Store> {
    store: Store,
    routes: Routes,
    exchanges: Vec<String>,
    hold_for: Duration,
    keep_ended: Duration,
    _state: PhantomData<fn() -> S>,
}

impl<S: SagaState, Store: SagaStore> Saga<S, Store> {
    /// A saga with no handlers, whose instances are kept in `store`.
    pub fn new(store: Store) -> Self {
        Self {
            store,
            routes: Routes::default(),
            exchanges: Vec::new(),
            hold_for: DAY,
            keep_ended: 30 * DAY,
            _state: PhantomData,
        }
    }

    /// Handles an `M` whose key has no instance. The handler makes one by returning a state. If the instance
    /// exists, the message goes to [`on`](Self::on), and is otherwise late.
    pub fn start<M: Contract, K: ToString + 'static>(
        self,
        key_of: fn(&M) -> K,
        handler: impl Stack + Clone,
    ) -> Self {
        self.route(When::Unstarted, key_of, handler)
    }

    /// Handles an `M` whose instance is running. One that comes before the start is held.
    pub fn on<M: Contract, K: ToString + 'static>(
        self,
        key_of: fn(&M) -> K,
        handler: impl Stack + Clone,
    ) -> Self {
        self.route(When::Running, key_of, handler)
    }

    /// Handles an `M` whose instance has ended, as a payment may that came after the deadline. The instance
    /// stays ended. With no such handler the message is late: it is journalled, counted and acked.
    pub fn after_end<M: Contract, K: ToString + 'static>(
        self,
        key_of: fn(&M) -> K,
        handler: impl Stack + Clone,
    ) -> Self {
        self.route(When::Ended, key_of, handler)
    }

    fn route<M: Contract, K: ToString + 'static>(
        mut self,
        when: When,
        key_of: fn(&M) -> K,
        handler: impl Stack + Clone,
    ) -> Self {
        self.routes.add(when, key_of, handler);
        self
    }

    /// Handles the [timer](Step::timer) of this name.
    pub fn on_timer(mut self, name: &str, handler: impl Stack + Clone) -> Self {
        self.routes.add_timer(name, handler);
        self
    }

    /// Has its [worker](Self::worker) bound to `exchange` for each type that it handles, which is where
    /// [`Outgoing::event`](crate::Outgoing::event) sends them.
    pub fn subscribe(mut self, exchange: impl Into<String>) -> Self {
        self.exchanges.push(exchange.into());
        self
    }

    /// How long a message is held for its instance to start, or to be ready for it, before it is
    /// dead-lettered. The default is a day.
    pub fn hold_for(mut self, duration: Duration) -> Self {
        self.hold_for = duration.min(LONGEST_TIME);
        self
    }

    /// How long an instance is remembered after its last message, once it has ended. Its key cannot be used
    /// again meanwhile. The default is 30 days.
    pub fn keep_ended(mut self, duration: Duration) -> Self {
        self.keep_ended = duration.min(LONGEST_TIME);
        self
    }

    /// A worker that runs it on `queue`, and publishes what its steps have committed.
    pub fn worker(self, queue: impl Into<Queue>) -> Worker<impl Stack + Clone> {
        let (store, exchanges, types) =
            (self.store.clone(), self.exchanges.clone(), self.routes.types());
        let worker = Worker::new(queue, self.stack_without_relay())
            .taking(&types)
            .task("saga relay", move |broker, stop| store.relay(broker, stop));
        let bindings =
            exchanges.iter().flat_map(|exchange| types.iter().map(move |&key| (exchange, key)));
        bindings.fold(worker, |worker, (exchange, key)| worker.bind(exchange, key))
    }

    /// The saga as the innermost service of a stack of your own. Its steps publish nothing, and its timers
    /// do not fire, unless you also run the store's [relay](SagaStore::relay).
    pub fn stack_without_relay(self) -> impl Stack<Response = Outcome, Error = BoxError> + Clone {
        let Self { store, routes, hold_for, keep_ended, .. } = self;
        let runner =
            Arc::new(Runner { store, routes, hold_for, keep_ended, turns: Turns::default() });
        service_fn(move |message: Message| {
            let runner = runner.clone();
            async move { Ok(Box::pin(runner.handle::<S>(message)).await) }
        })
    }
}

impl<S: SagaState, Store> fmt::Debug for Saga<S, Store> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saga").field("name", &S::NAME).finish_non_exhaustive()
    }
}
