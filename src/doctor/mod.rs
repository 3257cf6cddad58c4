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
mod whereabouts;

use std::fmt;

use self::{
    facts::{Kind, QueueFacts},
    gather::Management,
};
pub use self::{
    finding::{Diagnosis, Finding, Severity},
    whereabouts::Whereabouts,
};
use crate::{
    broker::{Broker, check_queue_name},
    replay::{Failures, safety::Looks},
    settings::Settings,
    topology::{SideNames, SideQueues},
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

    /// The management API that the environment or `.env` names.
    pub fn management_url(settings: &Settings) -> Option<&str> {
        settings.management_url()
    }

    /// The hosts of the broker's URLs.
    pub fn hosts(&self) -> &[String] {
        &self.login.hosts
    }

    /// The virtual host that it examines.
    pub fn virtual_host(&self) -> &str {
        &self.login.virtual_host
    }

    /// Whether it has a management API that is on none of the broker's [hosts](Self::hosts).
    pub fn manages_another_host(&self) -> bool {
        self.management.as_ref().is_some_and(|it| !it.http.is_on_a_broker_host)
    }

    /// For workers that were given these names, and that may
    /// [reject failures](crate::Consumer::reject_failures). Dropping the future has no effect.
    ///
    /// # Errors
    /// If there is no such queue, or the broker or its management API fails.
    pub async fn examine(
        &self,
        broker: &Broker,
        queue: &str,
        names: SideNames,
        rejects: bool,
    ) -> Result<Diagnosis> {
        check_queue_name(queue)?;
        SideQueues { names: names.clone(), rejects, ..SideQueues::of(queue) }.check_names()?;
        let partitions = broker.find_partitions(queue).await?;
        let (sources, names) = match &partitions {
            Some(partitions) => (partitions.queues(), partitions.side_names(names)),
            None => (vec![queue.to_owned()], names),
        };
        let mut diagnosis = Diagnosis::of(queue);
        let mut granted = Vec::new();
        for source in sources {
            let side = SideQueues { names: names.clone(), rejects, ..SideQueues::of(source) };
            let facts = gather::facts(self, broker, side).await?;
            let findings = remedy::complete(&facts, checks::all(&facts), &mut granted);
            diagnosis.add(facts.version, findings, facts.not_checked);
        }
        if let Some(partitions) = &partitions {
            diagnosis.join_those_of_all(&partitions.queues());
        }
        Ok(diagnosis)
    }

    /// Tells `failures` what the management API shows of the queues that it would read.
    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// If the management API fails.
    pub async fn inform(&self, broker: &Broker, failures: Failures) -> Result<Failures> {
        let Some(management) = &self.management else { return Ok(failures) };
        let version = broker.consuming().current()?.version();
        let queues = management.queues_named(&failures.queues()).await?;
        let shown = queues.iter().map(|queue| (queue.name.clone(), looks(queue, version)));
        Ok(failures.shown(shown.collect()))
    }
}

fn looks(queue: &QueueFacts, version: BrokerVersion) -> Looks {
    match (queue.kind, queue.delivery_limit(version)) {
        _ if queue.is_auto_delete => Looks::DeleteTheQueue,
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
