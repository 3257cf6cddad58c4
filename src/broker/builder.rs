use std::{path::PathBuf, sync::Arc, time::Duration};

use tower::BoxError;
use tower_rabbitmq_layers::{Shutdown, format::limits::DEFAULT_MAX_BODY_SIZE};

use super::Broker;
use crate::{
    credentials::{Credentials, provider::Provider},
    link::Patience,
    outbound::Limits,
    secret::Secret,
    transport::{Config, Transport, memory::MemoryBroker},
    wire::Result,
};

/// Long enough for Kubernetes to bring a changed Secret to a pod.
const PROVIDER_LOGIN_WAIT: Duration = Duration::from_secs(120);

/// Sets up a [`Broker`]. See [`Broker::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BrokerBuilder {
    pub(crate) connection: Config,
    pub(super) limits: Limits,
    startup_wait: Duration,
    login_wait: Option<Duration>,
}

impl BrokerBuilder {
    pub(super) fn new(urls: &str) -> Self {
        let connection = Config {
            urls: Secret::new(urls.trim()),
            name: "acemq".to_owned(),
            username: None,
            password: None,
            provider: None,
            virtual_host: None,
            connect_timeout: None,
            #[cfg(feature = "tls")]
            tls: None,
        };
        let limits = Limits {
            confirm_timeout: Duration::from_secs(30),
            max_outstanding: 1000,
            max_message_size: DEFAULT_MAX_BODY_SIZE,
        };
        Self { connection, limits, startup_wait: Duration::from_secs(10), login_wait: None }
    }

    /// The service's name, in the broker's list of connections and in the origin of what it publishes.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.connection.name = name.into();
        self
    }

    /// The login, in place of the URL's.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.connection.username = Some(username.into());
        self
    }

    /// The password, in place of the URL's. It needs no escaping.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.connection.password = Some(Secret::new(password));
        self.connection.provider = None;
        self
    }

    /// Reads the password from this file at each connect. A line end after it is not part of it.
    ///
    /// Of this, [`password`](Self::password) and [`credentials`](Self::credentials), the last counts.
    pub fn password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.connection.provider = Some(Arc::new(Provider::PasswordFile(path.into())));
        self
    }

    /// Calls `provider` at each connect, and before a secret [expires](Credentials::expires_in).
    /// Each of the two connections calls it for itself.
    ///
    /// If it fails, panics or outlasts the [`connect_timeout`](Self::connect_timeout), it is called
    /// again. Its error is logged, so that must not hold a secret.
    pub fn credentials<F, E>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.connection.provider = Some(Arc::new(Provider::from_fn(provider)));
        self
    }

    /// How long a refused login is tried again before it counts as a failure, at start-up and on a
    /// reconnect. The default is two minutes with [`credentials`](Self::credentials) or a
    /// [`password_file`](Self::password_file), and otherwise zero.
    pub fn login_wait(mut self, wait: Duration) -> Self {
        self.login_wait = Some(wait);
        self
    }

    /// The virtual host, in place of the URL's.
    pub fn virtual_host(mut self, virtual_host: impl Into<String>) -> Self {
        self.connection.virtual_host = Some(virtual_host.into());
        self
    }

    /// How long one attempt on one URL may take. The default is the URL's `connection_timeout`,
    /// or 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connection.connect_timeout = Some(timeout);
        self
    }

    /// How long the first connect keeps trying a broker that is away: 10 s by default, once with
    /// zero, until shutdown with `Duration::MAX`. Reconnects never give up.
    pub fn startup_wait(mut self, wait: Duration) -> Self {
        self.startup_wait = wait;
        self
    }

    /// How long a publish or a forward may wait in all, for room, a connection and its confirm. The
    /// default is 30 s, and the most a day.
    pub fn confirm_timeout(mut self, timeout: Duration) -> Self {
        self.limits.confirm_timeout = timeout.min(Duration::from_secs(24 * 3600));
        self
    }

    /// How many publishes may await a confirm before the next has to wait, from 1 to a million.
    /// The default is 1,000.
    pub fn max_outstanding_publishes(mut self, most: usize) -> Self {
        self.limits.max_outstanding = most.clamp(1, 1_000_000);
        self
    }

    /// The broker's `max_message_size`, if it is not 16 MiB. A larger body is refused unsent.
    /// A limit above 16 MiB also becomes the [`ParkLayer`](crate::ParkLayer)'s.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.limits.max_message_size = bytes;
        self
    }

    /// The certificates for `amqps://` URLs. What it leaves unsaid is taken from a URL's parameters.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::transport::amqp::Tls) -> Self {
        self.connection.tls = Some(tls);
        self
    }

    /// Connects. Dropping the future gives up, and leaves no connection.
    ///
    /// # Errors
    /// At once for a bad URL, and within seconds for a bad certificate; after the
    /// [`login_wait`](Self::login_wait) for a refused login; after the
    /// [`startup_wait`](Self::startup_wait) for a broker that is away or a provider that fails; and
    /// if the shutdown begins first.
    pub async fn connect(self, shutdown: &Shutdown) -> Result<Broker> {
        let memory =
            self.connection.urls.expose().strip_prefix("memory://").map(MemoryBroker::named);
        let transport = match memory.clone() {
            Some(memory) => Arc::new(memory.client(&self.connection)),
            None => self.amqp()?,
        };
        Broker::open(&self, transport, memory, shutdown).await
    }

    pub(super) fn patience(&self) -> Patience {
        let can_rotate = self.connection.provider.is_some();
        let default_login_wait = if can_rotate { PROVIDER_LOGIN_WAIT } else { Duration::ZERO };
        Patience {
            startup: self.startup_wait,
            login: self.login_wait.unwrap_or(default_login_wait),
            provider: self.connection.connect_timeout.unwrap_or(Config::DEFAULT_CONNECT_TIMEOUT),
        }
    }

    fn amqp(&self) -> Result<Arc<dyn Transport>> {
        #[cfg(feature = "amqp")]
        return Ok(Arc::new(crate::transport::amqp::Amqp::new(&self.connection)?));
        #[cfg(not(feature = "amqp"))]
        Err(crate::wire::Error::invalid(
            "without tower-rabbitmq's `amqp` feature the broker URL must be memory://",
        ))
    }
}
