mod dot_env;
mod groups;
mod topology;
mod values;
mod variables;

use std::num::{NonZeroU16, NonZeroUsize};

use serde::{Deserialize, Deserializer};
use tower_rabbitmq_layers::{
    RetryPolicy, Shutdown, ShutdownBuilder, Stack, drain_guard::DrainGuard,
};

use self::{
    groups::{ConsumerGroup, Format, HealthGroup, TlsGroup},
    topology::TopologyGroup,
    values::{Seconds, Size, only_true, word},
    variables::{PREFIX, Spelling},
};
use crate::{
    broker::{Broker, BrokerBuilder},
    consumer::Consumer,
    health::Health,
    secret::Secret,
    topology::{Queue, Topology},
    wire::Result,
    worker::Worker,
};

/// The command reads it too.
const MANAGEMENT_URL: &str = "RABBITMQ_MANAGEMENT_URL";

/// The nearer source wins as a whole: if it sets the first of a pair, those others no longer count from
/// a source that is further away.
const OVERRULES: [(&str, &[&str]); 4] = [
    (
        "ACEMQ_URL",
        &[
            "ACEMQ_USERNAME",
            "ACEMQ_PASSWORD",
            "ACEMQ_PASSWORD_FILE",
            "ACEMQ_VIRTUAL_HOST",
            "ACEMQ_TLS__SERVER_NAME",
            "ACEMQ_TLS__VERIFICATION",
            MANAGEMENT_URL,
        ],
    ),
    ("ACEMQ_PASSWORD", &["ACEMQ_PASSWORD_FILE"]),
    ("ACEMQ_PREFETCH", &["ACEMQ_CONSUMER__PREFETCH"]),
    ("ACEMQ_TLS__CERTIFICATE_AUTHORITY", &["ACEMQ_TLS__VERIFICATION"]),
];

/// AceMQ's settings, from `ACEMQ_` variables or through serde, where the same names are in lower
/// case and `__` is nesting. The [reference](crate::reference::settings) lists them.
///
/// ```
/// # use tower_rabbitmq::Settings;
/// let settings = Settings::from_vars([("ACEMQ_CONSUMER__CONCURRENCY", "8")])?;
/// assert_eq!(settings.concurrency(), 8);
/// # Ok::<_, tower_rabbitmq::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Settings {
    fields: Fields,
    #[cfg_attr(not(feature = "inspect"), allow(dead_code))]
    management_url: Option<Secret>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Fields {
    url: Option<Secret>,
    username: Option<String>,
    password: Option<Secret>,
    password_file: Option<Secret>,
    login_wait: Option<Seconds>,
    virtual_host: Option<String>,
    client_name: Option<String>,
    #[serde(rename = "format", deserialize_with = "word")]
    _format: Format,
    prefetch: Option<NonZeroU16>,
    #[serde(rename = "publisher_confirms", deserialize_with = "only_true")]
    _publisher_confirms: (),
    max_outstanding_publishes: Option<NonZeroUsize>,
    max_message_size: Option<Size>,
    confirm_timeout: Option<Seconds>,
    connection_timeout: Option<Seconds>,
    consumer: ConsumerGroup,
    tls: TlsGroup,
    topology: TopologyGroup,
    health: HealthGroup,
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut variables = Vec::new();
        variables::flatten(PREFIX, Deserialize::deserialize(deserializer)?, &mut variables)
            .and_then(|()| Self::read(variables, Spelling::File))
            .map_err(serde::de::Error::custom)
    }
}

impl Settings {
    /// Reads the environment, on top of a `.env` file in the working directory if there is one. A URL
    /// in the environment takes nothing that [describes a broker](Self::with_url) from that file.
    ///
    /// # Errors
    /// For a bad value or an unknown `ACEMQ_` name, naming the variable; or if `.env` cannot be read.
    pub fn from_env() -> Result<Self> {
        let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
        let environment: Vec<_> =
            std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let mut file = dot_env::read(".env".as_ref())?;
        let is_set = |name: &str, (other, value): &(String, String)| {
            other.eq_ignore_ascii_case(name) && !value.trim().is_empty()
        };
        for (nearer, overruled) in OVERRULES {
            if environment.iter().any(|variable| is_set(nearer, variable)) {
                file.retain(|(name, _)| !overruled.contains(&&*name.to_uppercase()));
            }
        }
        let all = [file, environment].concat();
        let management_url = all
            .iter()
            .rfind(|it| is_set(MANAGEMENT_URL, it))
            .map(|(_, url)| Secret::new(url.trim()));
        Ok(Self { management_url, ..Self::from_vars(all)? })
    }

    /// Reads the given variables. Those without the prefix, empty ones, and those that Kubernetes makes
    /// for a Service are passed over; of two with one name, the later wins.
    ///
    /// # Errors
    /// For a bad value or an unknown `ACEMQ_` name, naming the variable.
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self> {
        Self::read(vars, Spelling::Variable)
    }

    fn read(
        vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        spelling: Spelling,
    ) -> Result<Self> {
        let fields: Fields = variables::read(vars, spelling)?;
        match fields.tls.flaw() {
            Some((name, why)) => Err(spelling.refuse(&format!("{PREFIX}{name}"), why)),
            None => Ok(Self { fields, management_url: None }),
        }
    }

    /// `RABBITMQ_MANAGEMENT_URL`, as [`from_env`](Self::from_env) found it. It may hold a password.
    #[cfg(feature = "inspect")]
    pub fn management_url(&self) -> Option<&str> {
        self.management_url.as_ref().map(Secret::expose)
    }

    /// Names another broker, say from the command line. What described the former one goes with its
    /// URL: the login, the virtual host, the server's name and any leave to skip verifying it.
    #[must_use]
    pub fn with_url(self, url: &str) -> Self {
        let fields = Fields {
            url: Some(Secret::new(url)),
            username: None,
            password: None,
            password_file: None,
            virtual_host: None,
            tls: self.fields.tls.for_another_server(),
            ..self.fields
        };
        Self { fields, ..self }
    }

    /// A shutdown whose bound is `CONSUMER__SHUTDOWN_TIMEOUT`.
    pub fn shutdown(&self) -> ShutdownBuilder {
        Shutdown::builder()
            .bound(Some(self.fields.consumer.shutdown_timeout.0).filter(|bound| !bound.is_zero()))
    }

    /// A broker with the URL, login, name, limits and TLS of these settings.
    pub fn broker(&self) -> BrokerBuilder {
        let url = self.fields.url.as_ref().map_or("amqp://localhost:5672/", Secret::expose);
        let mut broker = Broker::builder(url);
        if let Some(username) = &self.fields.username {
            broker = broker.username(username);
        }
        if let Some(password) = &self.fields.password {
            broker = broker.password(password.expose());
        }
        if let Some(path) = &self.fields.password_file {
            broker = broker.password_file(path.expose());
        }
        if let Some(Seconds(wait)) = self.fields.login_wait {
            broker = broker.login_wait(wait);
        }
        if let Some(virtual_host) = &self.fields.virtual_host {
            broker = broker.virtual_host(virtual_host);
        }
        if let Some(name) = &self.fields.client_name {
            broker = broker.name(name);
        }
        if let Some(most) = self.fields.max_outstanding_publishes {
            broker = broker.max_outstanding_publishes(most.get());
        }
        if let Some(Size(bytes)) = self.fields.max_message_size {
            broker = broker.max_message_size(bytes);
        }
        if let Some(Seconds(timeout)) = self.fields.confirm_timeout.filter(|it| !it.0.is_zero()) {
            broker = broker.confirm_timeout(timeout);
        }
        if let Some(Seconds(timeout)) = self.fields.connection_timeout.filter(|it| !it.0.is_zero())
        {
            broker = broker.connect_timeout(timeout).startup_wait(timeout);
        }
        #[cfg(feature = "tls")]
        if self.fields.tls.applies_to(url) {
            broker = broker.tls(self.fields.tls.tls());
        }
        broker
    }

    /// A [worker](Worker::new) with those of the `CONSUMER__` settings that are set: the concurrency, the
    /// prefetch, the retries and whether it declares. For the others it keeps its own defaults. What you
    /// then set on it wins over both.
    pub fn worker<S: Stack + Clone>(
        &self,
        queue: impl Into<Queue>,
        service: S,
    ) -> Worker<DrainGuard<S>> {
        let (settings, retry) = (self.clone(), self.fields.consumer.retry.clone());
        let worker = Worker::new(queue, service)
            .consumer(move |consumer| settings.applied_to(consumer))
            .retry_by(move |waits| retry.policy_over(waits));
        match self.fields.consumer.concurrency {
            Some(concurrency) => worker.concurrency(concurrency.get().into()),
            None => worker,
        }
    }

    /// That of a [worker](Self::worker) that keeps no order.
    #[cfg(feature = "inspect")]
    pub(crate) fn workers_retry_policy(&self) -> RetryPolicy {
        self.fields.consumer.retry.policy_over(crate::worker::Waits::ON_RUNGS)
    }

    /// A consumer of `queue` with the prefetch, declaring and rungs of these settings.
    pub fn consumer(&self, broker: &Broker, queue: impl Into<String>) -> Consumer {
        self.applied_to(Consumer::new(broker, queue).rungs(&self.retry_policy()))
    }

    fn applied_to(&self, consumer: Consumer) -> Consumer {
        let consumer = consumer.declare(self.fields.consumer.declare);
        match self.fields.consumer.prefetch.or(self.fields.prefetch) {
            Some(prefetch) => consumer.prefetch(prefetch.get()),
            None => consumer,
        }
    }

    /// `CONSUMER__DECLARE`.
    #[cfg(feature = "inspect")]
    pub fn consumers_declare(&self) -> bool {
        self.fields.consumer.declare
    }

    /// The `CONSUMER__RETRY__` group. If none of it is set, that is one attempt.
    pub fn retry_policy(&self) -> RetryPolicy {
        self.fields.consumer.retry.policy()
    }

    /// `CONSUMER__CONCURRENCY`, for the stack's `concurrency_limit`.
    pub fn concurrency(&self) -> usize {
        self.fields.consumer.concurrency.map_or(1, NonZeroU16::get).into()
    }

    /// `CONSUMER__AUTO_START`, for an application that can run without its consumers.
    pub fn auto_start(&self) -> bool {
        self.fields.consumer.auto_start
    }

    /// The `TOPOLOGY__` group.
    pub fn topology(&self) -> Topology {
        self.fields.topology.topology(&self.retry_policy())
    }

    /// Health with the `HEALTH__` group.
    pub fn health(&self, broker: &Broker) -> Health {
        let health = Health::new(broker).timeout(self.fields.health.timeout.0);
        #[cfg(feature = "http")]
        let health = health.path(&self.fields.health.path).down_status(
            self.fields
                .health
                .unhealthy_status_code
                .try_into()
                .unwrap_or(http::StatusCode::SERVICE_UNAVAILABLE),
        );
        health
    }
}
