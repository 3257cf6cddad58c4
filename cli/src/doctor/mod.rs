//! Finds what could lose or stall a queue's messages, and that a client cannot prevent.
//!
//! `gather` reads the facts, and changes nothing. `checks` turns them into findings, with no I/O,
//! and `remedy` gives each its commands.

mod checks;
mod facts;
mod family;
mod finding;
mod gather;
mod http;
mod remedy;
mod whereabouts;

use tower_rabbitmq::{
    Broker, ErrorKind, QueueStatus, Settings,
    inspect::{BrokerVersion, Layout, Login, Probe, QueueShape},
    replay::{Failures, Looks},
    topology::SideNames,
};

use self::{
    facts::Kind,
    gather::{Depth, Management},
};
pub(crate) use self::{
    facts::QueueFacts,
    family::{DELAYS, Family},
    finding::{Diagnosis, Finding, Severity},
    whereabouts::Whereabouts,
};
use crate::failed::{Failed, Result};

/// Examines queues through AMQP and, if it has one, the management API. It remembers what that has
/// answered, so each look at the broker needs a new one.
pub(crate) struct Doctor {
    settings: Settings,
    login: Login,
    management: Option<Management>,
}

impl Doctor {
    /// For workers that have these settings. It connects to nothing yet.
    pub(crate) fn new(settings: &Settings, management_url: Option<&str>) -> Result<Self> {
        let login = Login::of(settings)?;
        let management = management_url.map(|url| Management::new(url, &login)).transpose()?;
        Ok(Self { settings: settings.clone(), login, management })
    }

    /// Whether it has a management API that is on none of the broker's hosts.
    pub(crate) fn manages_another_host(&self) -> bool {
        self.management.as_ref().is_some_and(|it| !it.http.is_on_a_broker_host)
    }

    /// For workers that were given these names, and that may reject failures.
    pub(crate) async fn examine(
        &self,
        broker: &Broker,
        queue: &str,
        names: SideNames,
        rejects: bool,
    ) -> Result<Diagnosis> {
        let probe = Probe::new(broker)?;
        let whole = Layout::new(probe.version(), queue, names.clone(), rejects)?;
        let partitions = probe.partitions(queue).await?;
        self.examine_each(broker, whole, names, partitions, Depth::Thorough).await
    }

    /// As one among many: it asks nothing through AMQP, and so checks no permission.
    pub(crate) async fn glance_at(&self, broker: &Broker, family: &Family) -> Result<Diagnosis> {
        if self.management.is_none() {
            return self.examine(broker, &family.name, SideNames::new(), false).await;
        }
        let whole =
            Layout::new(Probe::new(broker)?.version(), &family.name, SideNames::new(), false)?;
        let depth = Depth::Glance { is_ours: family.dead.is_some() || family.parked.is_some() };
        let partitions = Some(family.sources.clone()).filter(|it| *it != [&*family.name]);
        self.examine_each(broker, whole, SideNames::new(), partitions, depth).await
    }

    async fn examine_each(
        &self,
        broker: &Broker,
        whole: Layout,
        names: SideNames,
        partitions: Option<Vec<String>>,
        depth: Depth,
    ) -> Result<Diagnosis> {
        let version = Probe::new(broker)?.version();
        let mut diagnosis = Diagnosis::of(whole.source(), version);
        let shared = names.dead_letter_queue(whole.dead_letter()).parked_queue(whole.parked());
        let sides = match &partitions {
            Some(queues) => queues
                .iter()
                .map(|it| Layout::new(version, it, shared.clone(), false))
                .collect::<Result<_, _>>()?,
            None => vec![whole],
        };
        let mut granted = Vec::new();
        for side in sides {
            let facts = gather::facts(self, broker, side, depth).await?;
            let findings = remedy::complete(&facts, checks::all(&facts), &mut granted);
            diagnosis.add(findings, facts.not_checked);
        }
        if let Some(partitions) = &partitions {
            diagnosis.join_those_of_all(partitions);
        }
        Ok(diagnosis)
    }

    /// Every queue of the virtual host, each with its side queues. Later questions are answered from this list.
    pub(crate) async fn families(&self, broker: &Broker) -> Result<Vec<Family>> {
        let management = self.management.as_ref().ok_or_else(|| {
            Failed::bad_input("only the management API can list a virtual host's queues; pass --management, or name a QUEUE")
        })?;
        let version = Probe::new(broker)?.version();
        Ok(Family::all(version, management.every_queue(version).await?))
    }

    /// What the management API shows of the queues that have one of `parts` in their name. Without it, nothing.
    pub(crate) async fn counted(
        &self,
        broker: &Broker,
        parts: &[String],
    ) -> Result<Vec<QueueFacts>> {
        let Some(management) = &self.management else { return Ok(Vec::new()) };
        management.counted(Probe::new(broker)?.version(), parts).await
    }

    /// Those rungs of a `Worker` that exist. AMQP cannot list queues, so it asks for each by name.
    pub(crate) async fn workers_rungs(
        &self,
        broker: &Broker,
        side: &Layout,
    ) -> Result<Vec<(QueueShape, QueueStatus)>> {
        let probe = Probe::new(broker)?;
        let mut found = Vec::new();
        for rung in side.rungs_of_a_worker(&self.settings) {
            if !probe.can_ask_of(&rung.name) {
                continue;
            }
            match broker.queue_status(&rung.name).await {
                Ok(status) => found.extend(status.map(|status| (rung, status))),
                Err(it)
                    if matches!(it.kind(), ErrorKind::AccessRefused | ErrorKind::InvalidInput) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(found)
    }

    /// What [`families`](Self::families) has found of this queue.
    pub(crate) fn listed(&self, queue: &str) -> Option<&QueueFacts> {
        self.management.as_ref()?.listed(queue)
    }

    /// Tells `failures` what the management API shows of the queues that it would read.
    pub(crate) async fn inform(&self, broker: &Broker, failures: Failures) -> Result<Failures> {
        let Some(management) = &self.management else { return Ok(failures) };
        let version = Probe::new(broker)?.version();
        let queues = management.queues_named(version, &failures.queues()).await?;
        Ok(queues
            .iter()
            .fold(failures, |failures, queue| failures.shown(&queue.name, looks(queue, version))))
    }
}

fn looks(queue: &QueueFacts, version: BrokerVersion) -> Looks {
    match (queue.kind, queue.delivery_limit(version)) {
        _ if queue.is_auto_delete => Looks::DeleteTheQueue,
        (Kind::Classic, _) => Looks::AreFree,
        // Before 4.0, a quorum queue with no limit moves what was looked at to its back.
        (Kind::Quorum, None) if !version.is_before(4, 0) => Looks::AreFree,
        (_, Some(0)) => Looks::Drop,
        _ => Looks::MayCount,
    }
}
