//! `status`, `failures` and `doctor` with no queue named.

use std::{cmp::Reverse, collections::BTreeSet};

use serde_json::json;
use tower_rabbitmq::{inspect::Probe, replay::State};

use crate::{
    diagnosis::{print_findings, verdict},
    doctor::{Diagnosis, Family, QueueFacts, Severity, Whereabouts},
    failed::{Exit, Failed, Result},
    groups::print_groups_by_queue,
    overview::Line,
    selection::Selection,
    session::Session,
    terminal::{figure, print_json, print_table},
};

impl Session {
    pub(crate) async fn status_of_all(&self, json: bool) -> Result<Exit> {
        let lines = self.overview(self.doctor()?.families(&self.broker).await?).await?;
        let cells = |it: &Line| {
            let [messages, unacked, consumers, waiting, dead, parked] = it.figures().map(figure);
            [
                it.queue.clone(),
                it.state.name().to_owned(),
                messages,
                unacked,
                consumers,
                waiting,
                dead,
                parked,
            ]
        };
        match json {
            true => print_json(&json!(lines))?,
            false => print_table(
                ["QUEUE", "STATE", "MESSAGES", "UNACKED", "CONSUMERS", "WAITING", "DEAD", "PARKED"],
                lines.iter().map(cells),
            )?,
        }
        Ok(Exit::Done)
    }

    /// A queue that cannot be read does not hide the others. It decides the exit code.
    pub(crate) async fn failures_of_all(&self, wanted: &Selection, json: bool) -> Result<Exit> {
        let families = self.unless_interrupted(self.doctor()?.families(&self.broker)).await?;
        self.unless_interrupted(self.note_other_holders(&families)).await?;
        let with_holders =
            families.into_iter().filter(|it| it.holders().next().is_some()).collect();
        let lines = self.unless_interrupted(self.overview(with_holders)).await?;
        let may_have_any = |it: &Line| {
            let holders = [
                (State::Dead, &it.family.dead, it.dead),
                (State::Parked, &it.family.parked, it.parked),
            ];
            holders.into_iter().any(|(state, queue, count)| {
                wanted.state().is_none_or(|it| it == state) && queue.is_some() && count != Some(0)
            })
        };
        let (mut all, mut exit) = (Vec::new(), Exit::Done);
        for Line { family, .. } in lines.iter().filter(|it| may_have_any(it)) {
            let Selection { queue, holders, .. } = family.selection();
            let selection = Selection { queue, holders, ..wanted.clone() };
            let (groups, result) = self.group(&selection).await?;
            all.extend(
                groups.largest_first().into_iter().map(|group| (family.name.clone(), group)),
            );
            match result.map_err(Failed::from) {
                Ok(progress) if progress.interrupted => exit = Exit::Interrupted,
                Ok(progress) if progress.total == 0 => (self.note)(&format!(
                    "the failures of {:?} are hidden just now; name it to see why",
                    family.name
                )),
                Ok(progress) => self.note_what_was_left(&selection, progress),
                Err(Failed(code, why)) => {
                    (self.note)(&format!(
                        "the failures of {:?} were not all read: {why}",
                        family.name
                    ));
                    exit = code;
                }
            }
            if exit == Exit::Interrupted {
                break;
            }
        }
        all.sort_by_key(|(_, group)| Reverse(group.count));
        print_groups_by_queue(&all, json)?;
        Ok(exit)
    }

    /// A dead-letter exchange may also lead to a queue that is consumed, so these are not read unasked.
    async fn note_other_holders(&self, families: &[Family]) -> Result<()> {
        let doctor = self.doctor()?;
        let usual: Vec<_> = families.iter().flat_map(Family::holders).cloned().collect();
        let mut others = BTreeSet::new();
        for source in families.iter().flat_map(|it| &it.sources) {
            if let Whereabouts::Queues(queues) =
                doctor.find_dead_letters(&self.broker, source, &usual).await?
            {
                others.extend(queues);
            }
        }
        for queue in others {
            if let (Some(messages @ 1..), Some(0) | None) =
                self.count(&queue, doctor.listed(&queue)).await
            {
                (self.note)(&format!(
                    "the broker dead-letters to {queue:?} too, which has {messages}; read it with --dead-letter-queue"
                ));
            }
        }
        Ok(())
    }

    /// `None` if it has no queue that is meant to keep messages.
    pub(crate) async fn glance_at(&self, family: &Family) -> Result<Option<Diagnosis>> {
        let doctor = self.doctor()?;
        if family.sources.iter().all(|it| doctor.listed(it).is_some_and(QueueFacts::is_temporary)) {
            return Ok(None);
        }
        doctor.glance_at(&self.broker, family).await.map(Some)
    }

    pub(crate) async fn examine_all(&self, json: bool) -> Result<Exit> {
        let families = self.doctor()?.families(&self.broker).await?;
        let (mut findings, mut examined) = (Vec::new(), 0);
        let mut not_checked = vec![
            "permissions, and side queues that have other names; they take a QUEUE".to_owned(),
        ];
        for family in &families {
            let Some(diagnosis) = self.glance_at(family).await? else { continue };
            examined += 1;
            findings.extend(diagnosis.findings);
            not_checked.extend(
                diagnosis.not_checked.iter().map(|it| format!("of {:?}, {it}", family.name)),
            );
        }
        if examined < families.len() {
            let left = families.len() - examined;
            not_checked.push(format!(
                "{left} that were declared to be temporary, or of which only the failures are left"
            ));
        }
        findings.sort_by_key(|finding| finding.severity);
        let ok = findings.iter().all(|it| it.severity == Severity::Advice);
        let (broker, virtual_host) =
            (Probe::new(&self.broker)?.version().to_string(), self.broker.virtual_host());
        if json {
            print_json(&json!({
                "virtual_host": virtual_host, "queues": examined, "broker": broker, "ok": ok,
                "findings": findings, "not_checked": not_checked,
            }))?;
        } else {
            let summary = format!(
                "{examined} queues of {virtual_host:?} on {broker}: {}.",
                verdict(&findings, &not_checked)
            );
            print_findings(&findings, &not_checked, &summary)?;
        }
        Ok(if ok { Exit::Done } else { Exit::AtRisk })
    }
}
