//! Broker URLs. No error here quotes one, since it may hold a password.

use lapin::uri::{AMQPScheme, AMQPUri};
use tower_rabbitmq_layers::format::limits::check_name;

use crate::{
    credentials::Credentials,
    transport::Config,
    wire::{Error, Result},
};

/// Finds a dead link in about 30 s. RabbitMQ's own proposal takes two minutes.
const HEARTBEAT_SECONDS: u16 = 15;

pub(super) fn parse_all(options: &Config) -> Result<Vec<AMQPUri>> {
    let urls = split(options.urls.expose());
    let explain = |index: usize, why| match urls.len() {
        1 => Error::invalid(format_args!("the broker URL is not valid: {why}")),
        _ => Error::invalid(format_args!("broker URL number {} is not valid: {why}", index + 1)),
    };
    urls.iter()
        .enumerate()
        .map(|(index, url)| parse(url, options).map_err(|why| explain(index, why)))
        .collect()
}

pub(super) fn with_credentials(address: &AMQPUri, credentials: Option<&Credentials>) -> AMQPUri {
    let mut address = address.clone();
    if let Some(credentials) = credentials {
        let login = &mut address.authority.userinfo;
        credentials.secret.expose().clone_into(&mut login.password);
        if let Some(username) = &credentials.username {
            login.username.clone_from(username);
        }
    }
    address
}

pub(super) fn describe(address: &AMQPUri) -> String {
    format!(
        "{}://{}:{}",
        address.scheme,
        address.authority.host.escape_debug(),
        address.authority.port
    )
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

fn parse(url: &str, options: &Config) -> Result<AMQPUri, String> {
    let rest = match url.split_once("://") {
        Some((scheme, rest))
            if ["amqp", "amqps"].contains(&scheme.to_ascii_lowercase().as_str()) =>
        {
            rest
        }
        _ => return Err("it must start with amqp://, amqps:// or memory://".to_owned()),
    };
    // Read as written, part of such a password would become the host, and reach the logs.
    if rest.find(['/', '?', '#']).is_some_and(|end| rest[end..].contains('@')) {
        return Err(
            "write / ? # and @ in a password or virtual host as %2F %3F %23 and %40".to_owned()
        );
    }
    let mut address: AMQPUri = url.parse()?;
    if address.authority.host.contains(',') {
        return Err("each URL in a list needs its own amqp://".to_owned());
    }

    let login = &mut address.authority.userinfo;
    if let Some(username) = &options.username {
        login.username.clone_from(username);
    }
    if let Some(password) = &options.password {
        password.expose().clone_into(&mut login.password);
    }
    if let Some(virtual_host) = &options.virtual_host {
        check_name(virtual_host)?;
        address.vhost.clone_from(virtual_host);
    }
    // To the letter a trailing slash names the empty virtual host; nobody means that.
    if address.vhost.is_empty() {
        address.vhost = "/".to_owned();
    }
    address.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);

    match address.scheme {
        #[cfg(feature = "tls")]
        AMQPScheme::AMQP if options.tls.is_some() => {
            Err("TLS is configured, so it must start with amqps://".to_owned())
        }
        AMQPScheme::AMQPS if cfg!(not(feature = "tls")) => {
            Err("amqps:// needs tower-rabbitmq's `tls` feature".to_owned())
        }
        _ => Ok(address),
    }
}
