//! Finds what could lose or stall a queue's messages, and that a client cannot prevent.
//!
//! `gather` reads the facts, and changes nothing. `checks` turns them into findings, with no I/O,
//! and `remedy` gives each its commands.

mod checks;
mod facts;
mod finding;
mod gather;
mod http;
mod remedy;

use std::fmt;

pub use self::finding::{Diagnosis, Finding, Severity};
use self::{
    facts::{Kind, QueueFacts},
    gather::Management,
};
use crate::{
    broker::{Broker, check_queue_name},
    replay::{Failures, safety::Looks},
    settings::Settings,
    topology::SideQueues,
    transport::amqp::login::Login,
    wire::{BrokerVersion, Result},
};

/// Examines queues through AMQP and, if it has one, the management API.
pub struct Doctor {
    settings: Settings,
    login: Login,
    management: Option<Management>,
}

impl Doctor {
    /// For workers that have these settings. It connects to nothing yet.
    ///
    /// # Errors
    /// If a URL or a TLS file is not valid.
    pub fn new(settings: &Settings, management_url: Option<&str>) -> Result<Self> {
        let config = settings.broker().connection;
        let login = Login::of(&config)?;
        let management =
            management_url.map(|url| Management::new(url, &login, &login.tls)).transpose()?;
        Ok(Self { settings: settings.clone(), login, management })
    }

    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// If there is no such queue, or the broker or its management API fails.
    pub async fn examine(&self, broker: &Broker, queue: &str) -> Result<Diagnosis> {
        check_queue_name(queue)?;
        let facts = gather::facts(self, broker, queue).await?;
        let findings = remedy::complete(&facts, checks::all(&facts));
        Ok(Diagnosis {
            queue: queue.to_owned(),
            broker: facts.version.to_string(),
            ok: findings.iter().all(|it| it.severity == Severity::Advice),
            findings,
            not_checked: facts.not_checked,
        })
    }

    /// The failures of `queue`, told what the management API shows of their delivery limits.
    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// If the management API fails.
    pub async fn failures(&self, broker: &Broker, queue: &str) -> Result<Failures> {
        let failures = Failures::of(broker, queue);
        let Some(management) = &self.management else { return Ok(failures) };
        let version = broker.consuming().current()?.version();
        let queues = management.queues(&SideQueues::of(queue)).await?.queues;
        let shown = queues.iter().map(|queue| (queue.name.clone(), looks(queue, version)));
        Ok(failures.shown(shown.collect()))
    }
}

fn looks(queue: &QueueFacts, version: BrokerVersion) -> Looks {
    match (queue.kind, queue.delivery_limit(version)) {
        (Kind::Classic, _) => Looks::AreFree,
        // Before 4.0, a quorum queue with no limit moves what was looked at to its back.
        (Kind::Quorum, None) if !version.is_before(4, 0) => Looks::AreFree,
        (_, limit) => Looks::under(limit),
    }
}

impl fmt::Debug for Doctor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Doctor").finish_non_exhaustive()
    }
}
