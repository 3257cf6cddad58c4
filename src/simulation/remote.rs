use std::{fmt, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tower_rabbitmq_layers::Message;

use super::{event::Event, process::Life};
use crate::transport::memory::record::delivery_number;

/// How long a request or a response travels, in milliseconds. Some are far slower than the rest, so
/// that later calls overtake them.
const LATENCIES: [u64; 8] = [1, 1, 2, 3, 5, 10, 30, 100];

/// A process's way to your state, which stands for a database, a payment provider or whatever else
/// outlives the process. Clones share it.
///
/// It belongs to one lifetime. Once that has ended, no [`call`](Self::call) takes effect or returns,
/// not even in a task that the process left behind.
pub struct Remote<T> {
    pub(super) outside: Arc<Outside<T>>,
    pub(super) life: Arc<Life>,
}

pub(super) struct Outside<T> {
    pub(super) state: Mutex<T>,
    /// With none, everything takes a millisecond.
    pub(super) latencies: Option<Mutex<Rng>>,
}

impl<T> Outside<T> {
    pub(super) fn latency(&self) -> Duration {
        let drawn = self.latencies.as_ref().and_then(|rng| rng.lock().choice(LATENCIES));
        Duration::from_millis(drawn.unwrap_or(1))
    }
}

impl<T> Remote<T> {
    /// Stands for one request: it waits, applies `change` as one transaction, waits again, and
    /// returns. Each wait takes up to 100 ms, and a fault can strike in either. `what` is its line
    /// in the timeline.
    ///
    /// If the future is dropped, the change has been made or not, as with a real request.
    pub async fn call<R>(&self, what: impl Into<String>, change: impl FnOnce(&mut T) -> R) -> R {
        let what = what.into();
        self.travel().await;
        let process = self.life.name.clone();
        let delivery = Message::current().as_ref().and_then(delivery_number);
        self.life.world.add(Event::RemoteCalled { process, delivery, what });
        let response = self.with(change);
        self.travel().await;
        response
    }

    /// Uses the state at once, with no wait and no line in the timeline. It is for setting a process
    /// up, such as to clone a store out of the state.
    pub fn with<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        // A run has one thread, so waiting for the lock would never end.
        let state = self.outside.state.try_lock();
        change(&mut state.expect("the state cannot be used from inside a change to it"))
    }

    /// Waits until its lifetime has ended, as a task may that then closes the process's real connections.
    pub fn ended(&self) -> impl Future<Output = ()> + Send + use<T> {
        self.life.death.clone().cancelled_owned()
    }

    async fn travel(&self) {
        // A handler's awaits are counted already.
        if Message::current().is_none() && !self.life.is_dead() {
            self.life.note_await();
        }
        tokio::time::sleep(self.outside.latency()).await;
        self.life.halt_if_dead().await;
    }
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self { outside: self.outside.clone(), life: self.life.clone() }
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("process", &self.life.name).finish_non_exhaustive()
    }
}
