//! Keeps an open connection's token fresh.
//!
//! Up to 4.2.5, RabbitMQ leaves a connection open when its token expires, and refuses what it asks for.
//! Those refusals would pass for missing permissions, which end a consumer. So a connection whose token
//! could not be renewed is given up, and everything waits for the reconnect. Later versions close it too.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    backoff::Backoff,
    credentials::{Credentials, provider::Provider},
    transport::{Connection, ConnectionRole},
    wire::Result,
};

/// A provider that caches gives the same token with ever less time left, and must not be asked in
/// a busy loop near the end.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// How long before the old login expires its connection stops taking work. Every consumer waits for the
/// slowest handler meanwhile, so it is as long as the usual bound of a drain, and no longer.
const NOTICE: Duration = Duration::from_secs(20);

pub(super) enum LoginEnd {
    Expired,
    /// The provider has moved on to another user, which takes a new connection.
    NewUser {
        old_expiry: Instant,
    },
}

/// A provider's answer, and when it runs out.
pub(super) struct Login {
    pub(super) credentials: Credentials,
    expiry: Option<Instant>,
}

impl Login {
    pub(super) async fn take(provider: &Arc<Provider>, timeout: Duration) -> Result<Self> {
        // The token was issued at some time during the call, so this errs on the early side.
        let asked = Instant::now();
        let credentials = provider.ask(timeout).await?;
        let expiry = credentials.lifetime.and_then(|lifetime| asked.checked_add(lifetime));
        Ok(Self { credentials, expiry })
    }
}

pub(super) struct Renewal<'a> {
    pub(super) connection: &'a dyn Connection,
    pub(super) role: ConnectionRole,
    pub(super) provider: &'a Arc<Provider>,
    pub(super) timeout: Duration,
}

impl Renewal<'_> {
    /// Renews the login each time that it is half over.
    pub(super) async fn until_it_ends(&self, mut login: Login) -> LoginEnd {
        while let Some(expiry) = login.expiry {
            let renewed = tokio::select! {
                biased;
                renewed = self.renew_halfway(&login, expiry) => renewed,
                () = self.overdue(expiry) => return LoginEnd::Expired,
            };
            let Some(renewed) = renewed else {
                sleep(expiry.saturating_duration_since(Instant::now()).saturating_sub(NOTICE))
                    .await;
                return LoginEnd::NewUser { old_expiry: expiry };
            };
            login = renewed;
        }
        pending().await
    }

    async fn renew_halfway(&self, login: &Login, expiry: Instant) -> Option<Login> {
        let half_of_the_rest =
            || (expiry.saturating_duration_since(Instant::now()) / 2).max(SHORTEST_INTERVAL);
        let role = self.role;
        let mut backoff = Backoff::new();
        sleep(half_of_the_rest()).await;
        loop {
            match self.renew(login).await {
                Ok(Some(renewed)) => {
                    tracing::debug!(%role, "renewed the login");
                    return Some(renewed);
                }
                Ok(None) => {
                    tracing::info!(%role, "the username has changed; reconnecting before the old login expires");
                    return None;
                }
                Err(cause) => tracing::warn!(%role, %cause, "cannot renew the login yet"),
            }
            sleep(backoff.next().min(half_of_the_rest())).await;
        }
    }

    /// `None` if the provider has moved on to another user, which takes a new connection.
    async fn renew(&self, login: &Login) -> Result<Option<Login>> {
        // The broker reads nothing from a blocked connection. By the time that it does, a token sent
        // now may have expired, and it would close the connection over that.
        self.unblocked().await;
        let renewed = Login::take(self.provider, self.timeout).await?;
        if renewed.credentials.username != login.credentials.username {
            return Ok(None);
        }
        self.connection.update_secret(&renewed.credentials.secret).await?;
        Ok(Some(renewed))
    }

    /// A blocked connection is kept past the expiry, since a new one would be blocked too. It gets
    /// the time of one more answer of the provider after the block.
    async fn overdue(&self, expiry: Instant) {
        sleep_until(expiry).await;
        while self.connection.status().read(|status| status.blocked.is_some()) {
            self.unblocked().await;
            sleep(self.timeout).await;
        }
    }

    async fn unblocked(&self) {
        self.connection.status().wait_for(|status| status.blocked.is_none().then_some(())).await;
    }
}
