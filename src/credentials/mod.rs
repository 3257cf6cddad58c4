//! Passwords and tokens that change while the process runs.
//!
//! Give [`BrokerBuilder::credentials`](crate::BrokerBuilder::credentials) an async function that
//! returns [`Credentials`]. The [reference](crate::reference::credentials) says when it is called, and what
//! happens if it fails.

pub(crate) mod provider;

use std::time::Duration;

use crate::secret::Secret;

/// What to log in with. `Debug` does not show the secret.
///
/// ```
/// use std::time::Duration;
/// use tower_rabbitmq::credentials::Credentials;
///
/// let password = Credentials::new("s3cret").username("billing");
/// let token = Credentials::new("eyJhbGci…").expires_in(Duration::from_secs(300));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Credentials {
    pub(crate) secret: Secret,
    pub(crate) username: Option<String>,
    pub(crate) lifetime: Option<Duration>,
}

impl Credentials {
    /// A password or a token that does not expire, for the username of the URL or the builder.
    pub fn new(secret: impl Into<String>) -> Self {
        Self { secret: Secret::new(secret), username: None, lifetime: None }
    }

    /// Logs in as this user. RabbitMQ's OAuth 2 plugin takes the name from the token instead.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.username = Some(username.into());
        self
    }

    /// How long the secret has left. Halfway through, the provider is asked again, and the open
    /// connection is given the new secret.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }
}
