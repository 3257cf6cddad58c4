//! The figures of many queues, each together with its side queues.

use std::cmp::Reverse;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tower_rabbitmq::{
    inspect::{Layout, Probe},
    topology::SideNames,
};

use crate::{
    args::Holders,
    doctor::{Family, QueueFacts},
    failed::{Exit, Failed, Result},
    selection::Selection,
    session::Session,
};

const QUESTIONS_AT_ONCE: usize = 16;

/// A figure is `None` if the broker did not give it.
#[derive(Serialize)]
pub(crate) struct Line {
    #[serde(skip)]
    pub(crate) family: Family,
    pub(crate) queue: String,
    pub(crate) state: Condition,
    pub(crate) messages: Option<u64>,
    pub(crate) unacked: Option<u64>,
    pub(crate) consumers: Option<u64>,
    /// On rungs, and so in a backoff or a delay.
    pub(crate) waiting: Option<u64>,
    pub(crate) dead: Option<u64>,
    pub(crate) parked: Option<u64>,
}

/// The worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Condition {
    Down,
    /// It has messages, and no consumer.
    Unconsumed,
    Failures,
    /// The broker did not give all its figures.
    Unknown,
    Ok,
}

impl Condition {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Unconsumed => "unconsumed",
            Self::Failures => "failures",
            Self::Unknown => "unknown",
            Self::Ok => "ok",
        }
    }
}

impl Line {
    /// In the order in which they are shown.
    pub(crate) fn figures(&self) -> [Option<u64>; 6] {
        [self.messages, self.unacked, self.consumers, self.waiting, self.dead, self.parked]
    }

    pub(crate) fn failures(&self) -> u64 {
        self.dead.unwrap_or(0) + self.parked.unwrap_or(0)
    }
}

impl Family {
    /// All of its failures.
    pub(crate) fn selection(&self) -> Selection {
        if !self.sources.is_empty() {
            return Selection { queue: Some(self.name.clone()), ..Selection::default() };
        }
        let holders =
            Holders { dead_letter_queue: self.dead.clone(), parked_queue: self.parked.clone() };
        Selection { holders, ..Selection::default() }
    }
}

impl Session {
    /// The worst first.
    pub(crate) async fn overview(&self, families: Vec<Family>) -> Result<Vec<Line>> {
        let lines: Vec<_> = families.into_iter().map(|family| self.line(family)).collect();
        let lines: Vec<_> = stream::iter(lines).buffered(QUESTIONS_AT_ONCE).collect().await;
        let mut lines = lines.into_iter().collect::<Result<Vec<_>>>()?;
        lines.sort_by_key(|line| (line.state, Reverse(line.failures()), Reverse(line.messages)));
        Ok(lines)
    }

    /// As far as AMQP shows it.
    pub(crate) async fn family_named(&self, name: &str) -> Result<Family> {
        let probe = Probe::new(&self.broker)?;
        let side = Layout::new(probe.version(), name, SideNames::new(), false)?;
        let existing = async |queue: String| {
            Ok::<_, Failed>(self.broker.queue_status(&queue).await?.map(|_| queue))
        };
        let sources =
            match probe.partitions(name).await? {
                Some(partitions) => partitions,
                None => vec![existing(name.to_owned()).await?.ok_or_else(|| {
                    Failed(Exit::NoSuchQueue, format!("there is no queue {name:?}"))
                })?],
            };
        let (dead, parked) = (existing(side.dead_letter()).await?, existing(side.parked()).await?);
        Ok(Family { name: name.to_owned(), sources, dead, parked, rungs: Vec::new() })
    }

    /// The messages that are ready, and the consumers. AMQP's figures are exact, where the API's can lag by seconds.
    pub(crate) async fn count(
        &self,
        queue: &str,
        listed: Option<&QueueFacts>,
    ) -> (Option<u64>, Option<u64>) {
        if listed.is_none_or(QueueFacts::can_be_asked)
            && let Ok(Some(status)) = self.broker.queue_status(queue).await
        {
            // AMQP counts none of a stream's readers.
            let consumers = Some(status.consumers.into())
                .filter(|_| !listed.is_some_and(QueueFacts::is_stream));
            return (Some(status.messages.into()), consumers);
        }
        (listed.and_then(|it| it.ready), None)
    }

    async fn line(&self, family: Family) -> Result<Line> {
        let doctor = self.doctor()?;
        let (mut messages, mut unacked, mut consumers, mut is_unconsumed) =
            (Some(0), Some(0), Vec::new(), false);
        for queue in &family.sources {
            let (ready, of_this) = self.count(queue, doctor.listed(queue)).await;
            messages = add(messages, ready);
            unacked = add(unacked, doctor.listed(queue).and_then(|it| it.unacked));
            is_unconsumed |= ready > Some(0) && of_this == Some(0);
            consumers.push(of_this);
        }
        let waiting = self.all_in(&family.rungs).await?.filter(|_| self.site.management.is_some());
        let (dead, parked) = (
            self.all_in(family.dead.as_slice()).await?,
            self.all_in(family.parked.as_slice()).await?,
        );
        // Its dead letters are then in a queue that we do not know.
        let mut sources = family.sources.iter().filter_map(|it| doctor.listed(it));
        let dead = dead.filter(|_| {
            family.dead.is_some() || !sources.any(QueueFacts::has_dead_letter_exchange)
        });
        let queues = family.sources.iter().chain(&family.rungs).chain(family.holders());
        let is_down = queues.filter_map(|it| doctor.listed(it)).any(|it| it.is_down);
        let state = match () {
            () if is_down => Condition::Down,
            () if is_unconsumed => Condition::Unconsumed,
            () if dead > Some(0) || parked > Some(0) => Condition::Failures,
            () if [messages, dead, parked].contains(&None) => Condition::Unknown,
            () => Condition::Ok,
        };
        let consumers = consumers.into_iter().min().flatten();
        Ok(Line {
            queue: family.name.clone(),
            family,
            state,
            messages,
            unacked,
            consumers,
            waiting,
            dead,
            parked,
        })
    }

    /// With those that a reader holds.
    async fn all_in(&self, queues: &[String]) -> Result<Option<u64>> {
        let mut all = Some(0);
        for queue in queues {
            let listed = self.doctor()?.listed(queue);
            let (ready, readers) = self.count(queue, listed).await;
            // A quorum queue's count lags, so a look that has ended would count twice.
            let is_held = readers > Some(0) || ready == Some(0);
            let held = listed.filter(|_| is_held).and_then(|it| it.total?.checked_sub(it.ready?));
            all = add(all, ready.map(|ready| ready + held.unwrap_or(0)));
        }
        Ok(all)
    }
}

fn add(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    Some(one? + other?)
}
