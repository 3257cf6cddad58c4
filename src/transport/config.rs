use std::{sync::Arc, time::Duration};

use crate::{credentials::provider::Provider, secret::Secret};

/// Where the broker is, and how to log in. The memory broker reads only the URL, the name, the
/// password and the virtual host.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "amqp"), allow(dead_code))]
pub(crate) struct Config {
    pub(crate) urls: Secret,
    pub(crate) name: String,
    pub(crate) username: Option<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) provider: Option<Arc<Provider>>,
    pub(crate) virtual_host: Option<String>,
    pub(crate) connect_timeout: Option<Duration>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<super::amqp::Tls>,
}

impl Config {
    pub(crate) const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
}
