//! One lifetime of a process, from its connect to its end.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
    time::Duration,
};

use tokio::{
    task::{AbortHandle, JoinHandle},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tower_rabbitmq_layers::{BoxError, Shutdown, format::describe};

use super::{audit::KILLED_AFTER, event::Event, world::World};
use crate::broker::Broker;

/// Is told the number of each await of a process, among those of all processes.
pub(super) type AwaitListener = Box<dyn Fn(usize, &Arc<Life>) + Send + Sync>;

/// A process in a [`World`]. Every consumer on its broker is watched.
#[derive(Debug)]
#[must_use]
pub struct Process {
    pub(super) life: Arc<Life>,
    broker: Broker,
    main: Option<JoinHandle<Option<String>>>,
}

/// What a process's tasks, and the faults, know of it.
pub(super) struct Life {
    pub(super) world: World,
    pub(super) name: String,
    shutdown: Shutdown,
    bound: Duration,
    told_to_stop: CancellationToken,
    main: OnceLock<AbortHandle>,
    pub(super) death: CancellationToken,
    listener: OnceLock<AwaitListener>,
}

/// Why a process has ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exit {
    /// It was shut down or killed.
    Replaced,
    Returned,
    Failed,
}

impl World {
    /// Connects a new process, whose shutdown has this `bound`. It waits through an outage. Each
    /// process needs a name of its own. Dropping the future gives up.
    ///
    /// # Panics
    /// If the broker refuses the login.
    pub async fn connect(&self, name: impl Into<String>, bound: Duration) -> Process {
        let life = Arc::new(Life {
            world: self.clone(),
            name: name.into(),
            shutdown: Shutdown::builder().bound(bound).build(),
            bound,
            told_to_stop: CancellationToken::new(),
            main: OnceLock::new(),
            death: CancellationToken::new(),
            listener: OnceLock::new(),
        });
        let builder = Broker::builder(self.memory().url()).name(&life.name);
        let broker = builder.startup_wait(Duration::MAX).connect(&life.shutdown).await;
        let broker = broker.expect("the broker takes the login");
        broker.set_witness(life.clone());
        Process { life, broker, main: None }
    }
}

impl Process {
    /// Its connection.
    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    /// Starts what it runs, which should end when the broker's shutdown does.
    ///
    /// # Panics
    /// If it has been started before.
    pub fn start<T, E: Into<BoxError>>(
        &mut self,
        main: impl Future<Output = Result<T, E>> + Send + 'static,
    ) {
        assert!(self.main.is_none(), "a process is started once");
        let life = self.life.clone();
        life.world.add(Event::ProcessStarted { process: life.name.clone() });
        let main = tokio::spawn(async move {
            life.while_alive(main).await.err().map(|error| describe(&*error.into()))
        });
        let _ = self.life.main.set(main.abort_handle());
        self.main = Some(main);
    }

    /// Shuts it down, as a deploy does, and waits for its end. If the future is dropped, the shutdown
    /// goes on unrecorded.
    pub async fn stop(mut self) {
        self.life.tell_to_stop();
        self.ended().await;
    }

    /// Kills it: its connections are cut, and its handlers are dropped where they wait. If the future
    /// is dropped once it has been polled, only the record of its end is missing.
    pub async fn crash(mut self) {
        self.life.crash();
        self.ended().await;
    }

    /// Waits for its end, whatever brings that about.
    pub(super) async fn ended(&mut self) -> Exit {
        let life = &self.life;
        let overdue = async {
            life.told_to_stop.cancelled().await;
            sleep(life.bound.saturating_add(KILLED_AFTER)).await;
        };
        let failure = match &mut self.main {
            None => None,
            Some(main) => tokio::select! {
                biased;
                ended = main => ended.unwrap_or_else(|it| it.is_panic().then(|| "it panicked".into())),
                () = overdue => None,
            },
        };
        let exit = match failure {
            _ if life.is_dead() || life.told_to_stop.is_cancelled() => Exit::Replaced,
            Some(_) => Exit::Failed,
            None => Exit::Returned,
        };
        life.world.add(Event::ProcessEnded { process: life.name.clone(), failure });
        // Under promises a process must leave nothing behind, and a kill would hide it if one did.
        let is_still_running = self.main.as_ref().is_some_and(|main| !main.is_finished());
        if is_still_running || !life.world.has_promises() {
            life.kill();
        }
        exit
    }

    /// A task that the process left behind may hold its broker, which would try to reconnect for ever.
    pub(super) async fn release(self) {
        self.broker.consuming().close().await;
        self.broker.outbound().link.close().await;
    }
}

impl std::fmt::Debug for Life {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Life").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Life {
    /// Only the first call counts.
    pub(super) fn listen_to_awaits(&self, listener: AwaitListener) {
        let _ = self.listener.set(listener);
    }

    pub(super) fn note_await(self: &Arc<Self>) {
        let number = self.world.note_await();
        if let Some(listener) = self.listener.get() {
            listener(number, self);
        }
    }

    pub(super) fn is_dead(&self) -> bool {
        self.death.is_cancelled()
    }

    pub(super) fn tell_to_stop(&self) {
        if !self.told_to_stop.is_cancelled() {
            self.world.add(Event::DrainBegan { process: self.name.clone(), bound: self.bound });
            self.shutdown.trigger();
            self.told_to_stop.cancel();
        }
    }

    pub(super) fn crash(&self) {
        self.world.add(Event::Crashed { process: self.name.clone() });
        self.kill();
    }

    /// What it has just sent may be in the network, and arrive all the same.
    pub(super) fn crash_after_its_publishes(&self) {
        self.world.add(Event::Crashed { process: self.name.clone() });
        self.world.memory().store_unanswered(&self.name);
        self.kill();
    }

    fn kill(&self) {
        self.death.cancel();
        self.world.memory().kill(&self.name);
        if let Some(main) = self.main.get() {
            main.abort();
        }
    }

    /// Runs `work`, and tells the world of each await at which it waits. An aborted task takes a
    /// moment to abort those that it owns, so from the process's death on this no longer polls.
    pub(super) async fn while_alive<F: Future>(self: &Arc<Self>, work: F) -> F::Output {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if self.is_dead() {
                return Poll::Pending;
            }
            let polled = work.as_mut().poll(cx);
            if polled.is_pending() && !self.is_dead() {
                self.note_await();
            }
            polled
        })
        .await
    }

    /// For a task that may have outlived the process, as one from `tokio::spawn` does.
    pub(super) async fn halt_if_dead(&self) {
        if self.is_dead() {
            pending::<()>().await;
        }
    }
}
