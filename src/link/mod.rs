//! A connection that is made again whenever it is lost.

pub(crate) mod declared;
mod events;
pub(crate) mod inspect;
pub(crate) mod queues;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

pub use self::events::{Blocked, Event, Events};
pub(crate) use self::{declared::Declared, events::Announcer};
use crate::{
    backoff::Backoff,
    transport::{Connection, ConnectionRole, Transport},
    watched::Watched,
    wire::{Error, ErrorKind, Result},
};

enum State {
    Up(Arc<dyn Connection>),
    Reconnecting(Error),
    /// It is still tried, but only a person can mend it, so nobody waits for that.
    Refused(Error),
    Closed(Error),
}

pub(crate) struct Link {
    state: Arc<Watched<State>>,
    keeper: AbortOnDropHandle<()>,
}

pub(crate) struct Dialer {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) role: ConnectionRole,
    pub(crate) restores: Option<Arc<Declared>>,
    pub(crate) events: Announcer,
}

impl Link {
    /// The connection as it is now, or why there is none.
    pub(crate) fn current(&self) -> Result<Arc<dyn Connection>> {
        self.state.read(|state| match state {
            State::Up(connection) => connection
                .status()
                .read(|it| it.lost.clone())
                .map_or_else(|| Ok(connection.clone()), Err),
            State::Reconnecting(cause) | State::Refused(cause) | State::Closed(cause) => {
                Err(cause.clone())
            }
        })
    }

    /// Waits through an outage. Fails while the broker refuses us, and after the close.
    pub(crate) async fn connected(&self) -> Result<Arc<dyn Connection>> {
        let settled = |state: &State| match state {
            State::Up(connection) => {
                connection.status().read(|it| it.lost.is_none()).then(|| Ok(connection.clone()))
            }
            State::Reconnecting(_) => None,
            State::Refused(cause) | State::Closed(cause) => Some(Err(cause.clone())),
        };
        self.state.wait_for(settled).await
    }

    pub(crate) async fn close(&self) {
        self.keeper.abort();
        let closed = State::Closed(Error::new(ErrorKind::Shutdown, "the broker has been closed"));
        if let State::Up(connection) = self.state.update(|state| std::mem::replace(state, closed)) {
            connection.close().await;
        }
    }
}

impl Dialer {
    pub(crate) async fn connect(self, patience: Duration) -> Result<Link> {
        let (start, mut backoff) = (Instant::now(), Backoff::new());
        let connection = loop {
            match self.dial().await {
                Ok(connection) => break connection,
                Err(cause)
                    if cause.kind() != ErrorKind::Connection || start.elapsed() >= patience =>
                {
                    return Err(cause);
                }
                Err(cause) => tracing::warn!(%cause, "waiting for the broker"),
            }
            sleep(backoff.next().min(patience.saturating_sub(start.elapsed()))).await;
        };
        let state = Arc::new(Watched::new(State::Up(connection.clone())));
        let keeper = AbortOnDropHandle::new(tokio::spawn(self.keep(connection, state.clone())));
        Ok(Link { state, keeper })
    }

    async fn dial(&self) -> Result<Arc<dyn Connection>> {
        let connection = self.transport.connect(self.role).await?;
        if let Some(declared) = &self.restores {
            declared.restore(&*connection).await?;
        }
        Ok(connection)
    }

    async fn keep(self, mut connection: Arc<dyn Connection>, state: Arc<Watched<State>>) {
        let role = self.role;
        let mut backoff = Backoff::new();
        loop {
            let since = Instant::now();
            let cause = self.watch(connection).await;
            if set(&state, State::Reconnecting(cause.clone())).is_none() {
                return;
            }
            self.events.announce(Event::Disconnected { role, cause });
            backoff.reset_if_stable(since.elapsed());
            connection = self.reconnect(&mut backoff, &state).await;
            set(&state, State::Up(connection.clone()));
            self.events.announce(Event::Reconnected { role });
        }
    }

    /// Never gives up, since a process that only publishes has nothing that a refusal would end.
    async fn reconnect(
        &self,
        backoff: &mut Backoff,
        state: &Watched<State>,
    ) -> Arc<dyn Connection> {
        let role = self.role;
        loop {
            sleep(backoff.next()).await;
            match self.dial().await {
                Ok(connection) => return connection,
                Err(cause) if is_worth_waiting_for(&cause) => {
                    tracing::warn!(%role, %cause, "still reconnecting");
                    set(state, State::Reconnecting(cause));
                }
                Err(cause) => match set(state, State::Refused(cause.clone())) {
                    Some(State::Refused(_)) => tracing::warn!(%role, %cause, "still refused"),
                    _ => self.events.announce(Event::Refused { role, cause }),
                },
            }
        }
    }

    /// Announces blocks until the connection is lost, and returns why it was.
    async fn watch(&self, connection: Arc<dyn Connection>) -> Error {
        let mut blocked = None;
        loop {
            let status = connection
                .status()
                .wait_for(|it| (it.lost.is_some() || it.blocked != blocked).then(|| it.clone()))
                .await;
            if let Some(cause) = status.lost {
                return cause;
            }
            blocked = status.blocked;
            self.events.announce(
                blocked.clone().map_or(Event::Unblocked, |reason| Event::Blocked { reason }),
            );
        }
    }
}

/// Whether consumers and publishes wait through this failure of a reconnect, or fail with it.
fn is_worth_waiting_for(cause: &Error) -> bool {
    !cause.is_permanent() || cause.is_lock()
}

/// Returns the state before, unless the link is closed. An abort takes effect only at the next
/// await, and the keeper must not undo a close meanwhile.
fn set(state: &Watched<State>, next: State) -> Option<State> {
    state.update(|state| {
        (!matches!(state, State::Closed(_))).then(|| std::mem::replace(state, next))
    })
}
