//! The groups of settings, with AceMQ's names and defaults.

use std::{
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use serde::Deserialize;
use tower_rabbitmq_layers::RetryPolicy;

use super::values::{Seconds, http_status, word};
use crate::{secret::Secret, worker::Waits};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ConsumerGroup {
    pub(super) prefetch: Option<NonZeroU16>,
    pub(super) concurrency: Option<NonZeroU16>,
    pub(super) declare: bool,
    pub(super) auto_start: bool,
    pub(super) shutdown_timeout: Seconds,
    pub(super) retry: RetryGroup,
}

impl Default for ConsumerGroup {
    fn default() -> Self {
        Self {
            prefetch: None,
            concurrency: None,
            declare: true,
            auto_start: true,
            shutdown_timeout: Seconds::new(20),
            retry: RetryGroup::default(),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RetryGroup {
    enabled: Option<bool>,
    #[serde(deserialize_with = "word")]
    kind: Option<RetryKind>,
    max_attempts: Option<NonZeroU32>,
    initial_delay: Option<Seconds>,
    max_delay: Option<Seconds>,
    give_up_after: Option<Seconds>,
    wait_in_broker_from: Option<Seconds>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum RetryKind {
    #[default]
    Exponential,
    Fixed,
}

impl RetryGroup {
    /// `waits`, with each part that is set in its place.
    pub(super) fn policy_over(&self, waits: Waits) -> RetryPolicy {
        let or = |value: Option<Seconds>, default| value.map_or(default, |it| it.0);
        let attempts = match self.enabled {
            Some(false) => 1,
            _ => self.max_attempts.map_or(waits.attempts, NonZeroU32::get),
        };
        let first = or(self.initial_delay, waits.first);
        let policy = match self.kind.unwrap_or_default() {
            RetryKind::Exponential => Waits { attempts, first, ..waits }.policy(),
            RetryKind::Fixed => RetryPolicy::fixed(attempts, first),
        };
        self.max_delay
            .into_iter()
            .fold(policy, |policy, Seconds(cap)| policy.max_delay(cap))
            .max_age(or(self.give_up_after, Duration::ZERO))
            .rung_threshold(or(self.wait_in_broker_from, waits.on_rungs_from))
    }

    /// With AceMQ's defaults.
    pub(super) fn policy(&self) -> RetryPolicy {
        let waits =
            [self.initial_delay, self.max_delay, self.give_up_after, self.wait_in_broker_from];
        let is_described =
            self.kind.is_some() || self.max_attempts.is_some() || waits.iter().any(Option::is_some);
        let is_enabled = self.enabled.unwrap_or(is_described);
        let seconds = Duration::from_secs;
        let attempts = if is_enabled { 3 } else { 1 };
        let waits =
            Waits { attempts, first: seconds(1), multiplier: 2, on_rungs_from: seconds(30) };
        let is_exponential = matches!(self.kind.unwrap_or_default(), RetryKind::Exponential);
        let max_delay = self.max_delay.or(is_exponential.then(|| Seconds::new(60)));
        Self { max_delay, ..self.clone() }.policy_over(waits)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "tls"), allow(dead_code))]
pub(super) struct TlsGroup {
    /// This and the next two are each a path, or the PEM text itself.
    certificate_authority: Option<Secret>,
    client_certificate: Option<Secret>,
    client_key: Option<Secret>,
    client_key_password: Option<Secret>,
    server_name: Option<String>,
    #[serde(deserialize_with = "word")]
    verification: Verification,
    /// Read so that one set of variables serves a mixed fleet. No certificate is treated specially here.
    #[serde(rename = "allow_development_certificates")]
    _allow_development_certificates: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Verification {
    #[default]
    Certificate,
    NothingAtAll,
}

impl TlsGroup {
    /// A setting that would be passed over in silence, and why.
    pub(super) fn flaw(&self) -> Option<(&'static str, &'static str)> {
        if self.client_key.is_some() && self.client_certificate.is_none() {
            return Some(("TLS__CLIENT_KEY", "there is no client certificate to go with it"));
        }
        let is_ignored = cfg!(not(feature = "tls")) && self.applies_to("");
        is_ignored.then_some(("TLS", "these settings need tower-rabbitmq's `tls` feature"))
    }

    pub(super) fn for_another_server(self) -> Self {
        Self { server_name: None, verification: Verification::Certificate, ..self }
    }

    /// A key's password alone does not ask for TLS, but it may be for the URL's `keyfile`.
    pub(super) fn applies_to(&self, url: &str) -> bool {
        let is_tls = url.trim().to_ascii_lowercase().starts_with("amqps:");
        (is_tls && self.client_key_password.is_some())
            || self.certificate_authority.is_some()
            || self.client_certificate.is_some()
            || self.server_name.is_some()
            || self.verification != Verification::Certificate
    }

    #[cfg(feature = "tls")]
    pub(super) fn tls(&self) -> crate::transport::amqp::Tls {
        let mut tls = crate::transport::amqp::Tls::new();
        if let Some(authority) = &self.certificate_authority {
            tls = tls.certificate_authority(authority.expose());
        }
        if let Some(chain) = &self.client_certificate {
            // One PEM file may hold both.
            let key = self.client_key.as_ref().unwrap_or(chain);
            tls = tls.client_certificate(chain.expose(), key.expose());
        }
        if let Some(password) = &self.client_key_password {
            tls = tls.client_key_password(password.expose());
        }
        if let Some(name) = &self.server_name {
            tls = tls.server_name(name);
        }
        if self.verification == Verification::NothingAtAll {
            tls.danger_skip_verification()
        } else {
            tls
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(super) struct HealthGroup {
    pub(super) path: String,
    pub(super) timeout: Seconds,
    #[serde(deserialize_with = "http_status")]
    pub(super) unhealthy_status_code: u16,
}

impl Default for HealthGroup {
    fn default() -> Self {
        Self {
            path: "/health/acemq".to_owned(),
            timeout: Seconds::new(5),
            unhealthy_status_code: 503,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Format {
    #[default]
    Json,
}
