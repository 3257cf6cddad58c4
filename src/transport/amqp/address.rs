//! Broker URLs. No error here quotes one, since it may hold a password.

use std::time::Duration;

use lapin::uri::{AMQPScheme, AMQPUri, SASLMechanism};
use tower_rabbitmq_layers::format::limits::check_name;

use super::parameters::Parameters;
use crate::{
    credentials::Credentials,
    transport::Config,
    wire::{Error, Result},
};

/// Finds a dead link in about 30 s. RabbitMQ's own proposal takes two minutes.
const HEARTBEAT_SECONDS: u16 = 15;
/// Before the login a frame holds 4,096 bytes, or 8,192 from RabbitMQ 4.0.8 on, and the client's properties go in it too.
const LONGEST_SAFE_PASSWORD: usize = 3500;

/// One URL, with what the builder says in the place of what the URL does.
#[derive(Clone)]
pub(super) struct Address {
    pub(super) uri: AMQPUri,
    pub(super) connect_timeout: Duration,
    #[cfg(feature = "tls")]
    pub(super) tls: super::Tls,
}

impl Address {
    pub(super) fn with_credentials(mut self, credentials: Option<&Credentials>) -> Self {
        if let Some(credentials) = credentials {
            let login = &mut self.uri.authority.userinfo;
            credentials.secret.expose().clone_into(&mut login.password);
            if let Some(username) = &credentials.username {
                login.username.clone_from(username);
            }
        }
        self
    }

    /// Why the broker may have closed the socket during the login, which it does without a word.
    pub(super) fn likely_cause_of_a_cut_login(&self) -> Option<String> {
        let length = self.uri.authority.userinfo.password.len();
        if self.uri.query.auth_mechanism == Some(SASLMechanism::External) {
            Some("for auth_mechanism=external the broker needs the plugin rabbitmq_auth_mechanism_ssl, and EXTERNAL among its auth_mechanisms".to_owned())
        } else {
            (length > LONGEST_SAFE_PASSWORD).then(|| {
                format!("the password or token has {length} bytes, and may not fit the broker's first frame; shorten it, or raise initial_frame_max there")
            })
        }
    }

    pub(super) fn describe(&self) -> String {
        let AMQPUri { scheme, authority, .. } = &self.uri;
        format!("{scheme}://{}:{}", authority.host.escape_debug(), authority.port)
    }
}

pub(super) fn parse_all(options: &Config) -> Result<Vec<Address>> {
    let urls = split(options.urls.expose());
    let explain = |index: usize, why| match urls.len() {
        1 => Error::invalid(format_args!("the broker URL is not valid: {why}")),
        _ => Error::invalid(format_args!("broker URL number {} is not valid: {why}", index + 1)),
    };
    let parsed = urls
        .iter()
        .enumerate()
        .map(|(index, url)| parse(url, options).map_err(|why| explain(index, why)));
    let addresses = parsed.collect::<Result<Vec<_>>>()?;
    match addresses.iter().position(|address| address.uri.vhost != addresses[0].uri.vhost) {
        Some(index) => {
            Err(explain(index, "it names another virtual host than the first".to_owned()))
        }
        None => Ok(addresses),
    }
}

/// A comma starts a new URL only before a scheme, so a password may hold one.
fn split(urls: &str) -> Vec<String> {
    let mut found: Vec<String> = Vec::new();
    for piece in urls.trim().trim_end_matches(',').split(',') {
        match found.last_mut() {
            Some(last) if !piece.contains("://") => last.extend([",", piece]),
            _ => found.push(piece.trim().to_owned()),
        }
    }
    found
}

/// Finds the mistakes that the parser would misread, or blame on something else.
fn check_shape(url: &str) -> Result<(), &'static str> {
    if url.starts_with(['"', '\'']) {
        return Err("it has quotes around it");
    }
    let lower_case = url.to_ascii_lowercase();
    let rest = lower_case.strip_prefix("amqp://").or(lower_case.strip_prefix("amqps://"));
    let rest = rest.ok_or("it must start with amqp://, amqps:// or memory://")?;
    if rest.contains("amqp://") || rest.contains("amqps://") {
        return Err("several URLs need commas between them");
    }
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // Read as written, part of such a password would become the host, and reach the logs.
    if tail.contains('@') {
        return Err("write / ? # and @ in a password or virtual host as %2F %3F %23 and %40");
    }
    let host = authority.rsplit('@').next().unwrap_or_default();
    if host.contains([',', ';']) {
        return Err("each URL in a list needs its own amqp://, with commas between them");
    }
    Ok(())
}

fn parse(url: &str, options: &Config) -> Result<Address, String> {
    check_shape(url)?;
    let parameters = Parameters::of(url)?;
    let mut uri: AMQPUri = url.parse()?;

    let login = &mut uri.authority.userinfo;
    if let Some(username) = &options.username {
        login.username.clone_from(username);
    }
    if let Some(password) = &options.password {
        password.expose().clone_into(&mut login.password);
    }
    if let Some(virtual_host) = &options.virtual_host {
        check_name(virtual_host)?;
        uri.vhost.clone_from(virtual_host);
    }
    // To the letter a trailing slash names the empty virtual host; nobody means that.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);

    let asks_for_tls = parameters.ask_for_tls();
    #[cfg(feature = "tls")]
    let asks_for_tls = asks_for_tls || options.tls.is_some();
    #[cfg(feature = "tls")]
    let is_check_off = options.tls.as_ref().is_some_and(super::Tls::skips_verification);
    match uri.scheme {
        AMQPScheme::AMQP if asks_for_tls => {
            Err("TLS is configured, so it must start with amqps://".to_owned())
        }
        AMQPScheme::AMQPS if cfg!(not(feature = "tls")) => {
            Err("amqps:// needs tower-rabbitmq's `tls` feature".to_owned())
        }
        // A URL is copied from place to place, so it can only agree with what the program has chosen.
        #[cfg(feature = "tls")]
        AMQPScheme::AMQPS if parameters.skip_verification().is_some_and(|skips| skips != is_check_off) => {
            Err("its verify disagrees with whether the broker's certificate is checked, which only \
                 ACEMQ_TLS__VERIFICATION or `Tls::danger_skip_verification` decides".to_owned())
        }
        _ => Ok(Address {
            connect_timeout: options
                .connect_timeout
                .or(uri.query.connection_timeout())
                .unwrap_or(Config::DEFAULT_CONNECT_TIMEOUT),
            #[cfg(feature = "tls")]
            tls: options.tls.clone().unwrap_or_default().or(parameters.tls()),
            uri,
        }),
    }
}
