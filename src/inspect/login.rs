use tokio_rustls::rustls::ClientConfig;

use crate::{
    secret::Secret,
    settings::Settings,
    transport::amqp::{Tls, login::Login as Parsed},
    wire::Result,
};

/// Who a connection logs in as, and where, so that a client of the management API can do the same.
#[derive(Debug)]
#[non_exhaustive]
pub struct Login {
    /// That of the first URL.
    pub username: String,
    /// That of the first URL.
    pub virtual_host: String,
    /// Those of all the URLs.
    pub hosts: Vec<String>,
    /// Whether the first URL is `amqps://`.
    pub uses_tls: bool,
    password: Secret,
    tls: Tls,
}

impl Login {
    /// That of these settings. It connects to nothing.
    ///
    /// # Errors
    /// If a URL is not valid, or the password file cannot be read.
    pub fn of(settings: &Settings) -> Result<Self> {
        let Parsed { username, password, virtual_host, uses_tls, tls, hosts } =
            Parsed::of(&settings.broker().connection)?;
        Ok(Self { username, virtual_host, hosts, uses_tls, password, tls })
    }

    /// The password, in plain text.
    pub fn password(&self) -> &str {
        self.password.expose()
    }

    /// What the TLS settings come to, for rustls 0.23.
    ///
    /// # Errors
    /// If one of their files is not valid.
    pub fn tls_config(&self) -> Result<ClientConfig> {
        self.tls.config()
    }

    /// The name that the broker's certificate must have, if the settings give one.
    pub fn server_name(&self) -> Option<&str> {
        self.tls.expected_name()
    }
}
