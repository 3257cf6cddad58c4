//! The query of a broker URL, with the parameters of RabbitMQ's own client. No error here quotes a
//! value, since one of them is a password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// lapin reads these and `auth_mechanism`, but does not say which one is wrong.
const NUMBERS: [&str; 4] = ["heartbeat", "connection_timeout", "channel_max", "frame_max"];
const FILES: [&str; 3] = ["cacertfile", "certfile", "keyfile"];
const OTHERS: [&str; 4] = ["auth_mechanism", "password", "server_name_indication", "verify"];
/// One is for servers alone, and the other asks for wildcard names, which rustls always matches.
const NEEDLESS: [&str; 2] = ["fail_if_no_peer_cert", "customize_hostname_check"];
/// One URL often serves a whole fleet, so these parameters of other clients are no mistake.
const OF_OTHER_CLIENTS: [&str; 14] = [
    "blocked_connection_timeout",
    "channelMax",
    "client_properties",
    "connection_attempts",
    "depth",
    "fail_fast",
    "frameMax",
    "heartbeat_interval",
    "locale",
    "name",
    "reconnect_interval",
    "retry_delay",
    "socket_timeout",
    "stack_timeout",
];

/// Those that have a value, by name.
pub(super) struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub(super) fn of(url: &str) -> Result<Self, String> {
        let query = url.split_once('?').map_or("", |(_, query)| query);
        let mut parameters = BTreeMap::new();
        // Not as a web form is read, where a `+` in a path or a password would become a space.
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or("a parameter has no value")?;
            let value = percent_decode_str(value).decode_utf8_lossy();
            // What follows a password may be the rest of it.
            check(name, &value).map_err(|why| match parameters.contains_key("password") {
                true => {
                    "a parameter after the password is not valid; write a `&` in a password as %26"
                        .to_owned()
                }
                false => why,
            })?;
            if !value.is_empty() {
                parameters.insert(name.to_owned(), value.into_owned());
            }
        }
        if parameters.contains_key("keyfile") && !parameters.contains_key("certfile") {
            return Err("it has a keyfile, and no certfile".to_owned());
        }
        Ok(Self(parameters))
    }

    pub(super) fn ask_for_tls(&self) -> bool {
        FILES.iter().any(|name| self.0.contains_key(*name))
            || self.0.get("server_name_indication").is_some_and(|name| name != "disable")
            || self.0.get("verify").is_some_and(|verify| verify == "verify_peer")
    }

    /// Whether they say to skip the check of the certificate, if they say.
    #[cfg(feature = "tls")]
    pub(super) fn skip_verification(&self) -> Option<bool> {
        self.0.get("verify").map(|verify| verify == "verify_none")
    }

    #[cfg(feature = "tls")]
    pub(super) fn tls(&self) -> super::Tls {
        let mut tls = super::Tls::new();
        if let Some(path) = self.0.get("cacertfile") {
            tls = tls.certificate_authority(path);
        }
        if let Some(chain) = self.0.get("certfile") {
            tls = tls.client_certificate(chain, self.0.get("keyfile").unwrap_or(chain));
        }
        if let Some(password) = self.0.get("password") {
            tls = tls.client_key_password(password);
        }
        if let Some(name) = self.0.get("server_name_indication").filter(|name| *name != "disable") {
            tls = tls.server_name(name);
        }
        tls
    }
}

fn check(name: &str, value: &str) -> Result<(), String> {
    let known = [&NUMBERS[..], &FILES, &OTHERS].concat();
    if OF_OTHER_CLIENTS.contains(&name) || (name, value) == ("server_name_indication", "disable") {
        tracing::warn!(parameter = name, "this parameter of the broker URL has no effect here");
    } else if NUMBERS.contains(&name) && value.parse::<u64>().is_err() {
        return Err(format!("its {name} is not a whole number"));
    } else if name == "verify" && !["verify_peer", "verify_none"].contains(&value) {
        return Err("its verify is neither verify_peer nor verify_none".to_owned());
    } else if !known.contains(&name) && !NEEDLESS.contains(&name) {
        return Err(format!("there is no parameter {name:?}; there are {}", known.join(", ")));
    }
    Ok(())
}
