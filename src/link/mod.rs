//! A connection that is made again whenever it is lost.

mod declared;
pub(crate) mod declaring;
mod events;
pub(crate) mod inspect;
mod patience;
pub(crate) mod queues;
mod renewal;
mod restorer;
pub(crate) mod rungs;
mod tenancy;

use std::{future::pending, sync::Arc};

use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

pub use self::events::{Blocked, Event, Events};
pub(crate) use self::{
    declared::Declared, events::Announcer, patience::Patience, restorer::Restorer, tenancy::Tenancy,
};
use self::{
    patience::Attempts,
    renewal::{Login, LoginEnd, Renewal},
    tenancy::Tenants,
};
use crate::{
    backoff::Backoff,
    credentials::provider::Provider,
    telemetry::ConnectionMetrics,
    transport::{Connection, ConnectionRole, Transport},
    watched::Watched,
    wire::{Error, ErrorKind, Obstacle, Result},
};

enum LinkState {
    Up(Arc<dyn Connection>),
    Reconnecting(Error),
    /// It is still tried, but only a person can mend it, so nobody waits for that.
    Refused(Error),
    Closed(Error),
}

pub(crate) struct Link {
    state: Arc<Watched<LinkState>>,
    tenants: Arc<Tenants>,
    dialer: Arc<Dialer>,
    keeper: AbortOnDropHandle<()>,
}

pub(crate) struct Dialer {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) role: ConnectionRole,
    pub(crate) provider: Option<Arc<Provider>>,
    pub(crate) patience: Patience,
    pub(crate) restorer: Option<Arc<Restorer>>,
    pub(crate) events: Announcer,
}

/// A new connection, and what the provider gave for it.
struct Dialed {
    connection: Arc<dyn Connection>,
    login: Option<Login>,
}

impl Link {
    /// The connection as it is now, or why there is none.
    pub(crate) fn current(&self) -> Result<Arc<dyn Connection>> {
        self.state.read(|state| match state {
            LinkState::Up(connection) => connection
                .status()
                .read(|it| it.lost.clone())
                .map_or_else(|| Ok(connection.clone()), Err),
            LinkState::Reconnecting(cause)
            | LinkState::Refused(cause)
            | LinkState::Closed(cause) => Err(cause.clone()),
        })
    }

    /// Waits through an outage. Fails while the broker refuses us, and after the close.
    pub(crate) async fn connected(&self) -> Result<Arc<dyn Connection>> {
        let settled = |state: &LinkState| match state {
            LinkState::Up(connection) => {
                connection.status().read(|it| it.lost.is_none()).then(|| Ok(connection.clone()))
            }
            LinkState::Reconnecting(_) => None,
            LinkState::Refused(cause) | LinkState::Closed(cause) => Some(Err(cause.clone())),
        };
        self.state.wait_for(settled).await
    }

    /// For a long use of the connection. It waits while that is about to be replaced.
    pub(crate) async fn tenancy(&self) -> Tenancy {
        self.tenants.clone().admit().await
    }

    /// For a short use, which a replacement waits for.
    pub(crate) fn in_use(&self) -> TaskTrackerToken {
        self.tenants.token()
    }

    /// Another connection with the same login, which is not kept up.
    pub(crate) async fn dial_a_spare(&self) -> Result<Arc<dyn Connection>> {
        Ok(self.dialer.dial().await?.connection)
    }

    pub(crate) async fn close(&self) {
        self.keeper.abort();
        self.tenants.reopen();
        let closed =
            LinkState::Closed(Error::new(ErrorKind::Shutdown, "the broker has been closed"));
        if let LinkState::Up(connection) =
            self.state.update(|state| std::mem::replace(state, closed))
        {
            connection.close().await;
        }
    }
}

impl Dialer {
    pub(crate) async fn connect(self) -> Result<Link> {
        let mut attempts = Attempts::begin(self.patience);
        let mut backoff = Backoff::new();
        let metrics = ConnectionMetrics::new(self.role);
        let _down = metrics.connecting();
        let dialed = loop {
            let cause = match self.dial().await {
                Ok(dialed) => break dialed,
                Err(cause) => cause,
            };
            let time_left = attempts.time_left_at_startup(&cause);
            if time_left.is_zero() {
                return Err(cause);
            }
            tracing::warn!(%cause, "waiting for the broker");
            sleep(backoff.next().min(time_left)).await;
        };
        let state = Arc::new(Watched::new(LinkState::Up(dialed.connection.clone())));
        let tenants = Tenants::new();
        let dialer = Arc::new(self);
        let keeping = dialer.clone().keep(dialed, state.clone(), tenants.clone(), metrics);
        Ok(Link { state, tenants, dialer, keeper: AbortOnDropHandle::new(tokio::spawn(keeping)) })
    }

    async fn dial(&self) -> Result<Dialed> {
        let login = match &self.provider {
            Some(provider) => Some(Login::take(provider, self.patience.provider).await?),
            None => None,
        };
        let credentials = login.as_ref().map(|login| &login.credentials);
        let connecting = self.transport.connect(self.role, credentials);
        let connection = connecting.await.map_err(|cause| match cause.kind() {
            ErrorKind::AccessRefused => {
                let flaw = self
                    .provider
                    .as_ref()
                    .zip(credentials)
                    .and_then(|(it, used)| it.likely_flaw(used));
                flaw.into_iter().fold(cause, Error::with_hint).with_obstacle(Obstacle::Login)
            }
            _ => cause,
        })?;
        if let Some(restorer) = &self.restorer {
            restorer.restore_all(&*connection).await?;
        }
        Ok(Dialed { connection, login })
    }

    async fn keep(
        self: Arc<Self>,
        mut dialed: Dialed,
        state: Arc<Watched<LinkState>>,
        tenants: Arc<Tenants>,
        metrics: ConnectionMetrics,
    ) {
        let role = self.role;
        let mut backoff = Backoff::new();
        loop {
            let since = Instant::now();
            let (cause, was_planned) = self.until_lost(dialed, &state, &tenants, &metrics).await;
            if set(&state, LinkState::Reconnecting(cause.clone())).is_none() {
                return;
            }
            tenants.reopen();
            let _down = metrics.lost();
            self.events.announce(Event::Disconnected { role, cause });
            if was_planned {
                backoff = Backoff::new();
            }
            backoff.reset_if_stable(since.elapsed());
            dialed = self.reconnect(&mut backoff, &state).await;
            set(&state, LinkState::Up(dialed.connection.clone()));
            self.events.announce(Event::Reconnected { role });
        }
    }

    /// Never gives up, since a process that only publishes has nothing that a refusal would end.
    async fn reconnect(&self, backoff: &mut Backoff, state: &Watched<LinkState>) -> Dialed {
        let role = self.role;
        let mut attempts = Attempts::begin(self.patience);
        loop {
            sleep(backoff.next()).await;
            match self.dial().await {
                Ok(dialed) => return dialed,
                Err(cause) if attempts.is_worth_waiting_for(&cause) => {
                    tracing::warn!(%role, %cause, "still reconnecting");
                    set(state, LinkState::Reconnecting(cause));
                }
                Err(cause) => match set(state, LinkState::Refused(cause.clone())) {
                    Some(LinkState::Refused(_)) => tracing::warn!(%role, %cause, "still refused"),
                    _ => self.events.announce(Event::Refused { role, cause }),
                },
            }
        }
    }

    /// Also gives whether the end was planned.
    async fn until_lost(
        &self,
        Dialed { connection, login }: Dialed,
        state: &Watched<LinkState>,
        tenants: &Tenants,
        metrics: &ConnectionMetrics,
    ) -> (Error, bool) {
        let connection = &*connection;
        let renewing = async {
            let Some((provider, login)) = self.provider.as_ref().zip(login) else {
                return pending().await;
            };
            let timeout = self.patience.provider;
            let renewal = Renewal { connection, role: self.role, provider, timeout };
            let LoginEnd::NewUser { old_expiry } = renewal.until_it_ends(login).await else {
                let why = "the login expired before it could be renewed";
                return (Error::new(ErrorKind::Credentials, why), false);
            };
            let cause = Error::connection("the connection is being replaced, for a new login");
            // Publishes take no notice, so new ones must wait for the next connection.
            if self.role == ConnectionRole::Publishing {
                set(state, LinkState::Reconnecting(cause.clone()));
            }
            let _ = timeout_at(old_expiry, tenants.give_notice()).await;
            (cause, true)
        };
        let mending = async {
            match &self.restorer {
                Some(restorer) => restorer.mend(connection).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            lost = self.watch(connection, metrics) => (lost, false),
            ended = renewing => {
                connection.close().await;
                ended
            }
            never = mending => match never {},
        }
    }

    /// Announces blocks until the connection is lost, and returns why it was.
    async fn watch(&self, connection: &dyn Connection, metrics: &ConnectionMetrics) -> Error {
        let _up = metrics.up();
        let mut shown_as_blocked = None;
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
            shown_as_blocked =
                blocked.is_some().then(|| shown_as_blocked.unwrap_or_else(|| metrics.blocked()));
            self.events.announce(
                blocked.clone().map_or(Event::Unblocked, |reason| Event::Blocked { reason }),
            );
        }
    }
}

/// Returns the state before, unless the link is closed. An abort takes effect only at the next
/// await, and the keeper must not undo a close meanwhile.
fn set(state: &Watched<LinkState>, next: LinkState) -> Option<LinkState> {
    state.update(|state| {
        (!matches!(state, LinkState::Closed(_))).then(|| std::mem::replace(state, next))
    })
}
