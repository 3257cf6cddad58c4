use lapin::uri::AMQPScheme;

use super::{Tls, address};
use crate::{
    credentials::provider::{Provider, read_password_file},
    secret::Secret,
    transport::Config,
    wire::{Error, Result},
};

/// Who a connection logs in as, and where, for the management API to do the same.
#[derive(Debug)]
pub(crate) struct Login {
    pub(crate) username: String,
    pub(crate) password: Secret,
    pub(crate) virtual_host: String,
    pub(crate) uses_tls: bool,
    pub(crate) tls: Tls,
    pub(crate) hosts: Vec<String>,
}

impl Login {
    /// That of the first URL, with the hosts of all.
    pub(crate) fn of(config: &Config) -> Result<Self> {
        if config.urls.expose().starts_with("memory://") {
            return Ok(Self {
                username: String::new(),
                password: Secret::new(""),
                virtual_host: "/".to_owned(),
                uses_tls: false,
                tls: Tls::new(),
                hosts: vec!["memory".to_owned()],
            });
        }
        let addresses = address::parse_all(config)?;
        let first = addresses.first().ok_or_else(|| Error::invalid("no broker URL was given"))?;
        let password = match config.provider.as_deref() {
            Some(Provider::PasswordFile(path)) => read_password_file(path)?.secret,
            _ => Secret::new(&first.uri.authority.userinfo.password),
        };
        Ok(Self {
            username: first.uri.authority.userinfo.username.clone(),
            password,
            virtual_host: first.uri.vhost.clone(),
            uses_tls: first.uri.scheme == AMQPScheme::AMQPS,
            tls: first.tls.clone(),
            hosts: addresses.iter().map(|it| it.uri.authority.host.clone()).collect(),
        })
    }
}
