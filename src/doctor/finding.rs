use serde::Serialize;

use crate::wire::BrokerVersion;

/// What [`Doctor::examine`](super::Doctor::examine) found. It is the command's `--json`.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The queue that was examined.
    pub queue: String,
    /// The broker's name and version.
    pub broker: String,
    /// Whether every finding is only advice.
    pub ok: bool,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// What could not be read, and why.
    pub not_checked: Vec<String>,
}

impl Diagnosis {
    pub(super) fn of(queue: &str) -> Self {
        let (findings, not_checked) = Default::default();
        Self { queue: queue.to_owned(), broker: String::new(), ok: true, findings, not_checked }
    }

    /// Adds what was found for one queue. Partitions share side queues, so some of it may be known.
    pub(super) fn add(
        &mut self,
        broker: BrokerVersion,
        findings: Vec<Finding>,
        not_checked: Vec<String>,
    ) {
        self.broker = broker.to_string();
        self.ok &= findings.iter().all(|it| it.severity == Severity::Advice);
        let earlier = self.findings.len();
        for finding in findings {
            if !self.findings[..earlier]
                .iter()
                .any(|it| (it.id, &it.queue) == (finding.id, &finding.queue))
            {
                self.findings.push(finding);
            }
        }
        self.findings.sort_by_key(|finding| finding.severity);
        for omission in not_checked {
            if !self.not_checked.contains(&omission) {
                self.not_checked.push(omission);
            }
        }
    }

    /// Makes one finding, with all their commands, of what holds for each of the `partitions`.
    pub(super) fn join_those_of_all(&mut self, partitions: &[String]) {
        let mut rest = std::mem::take(&mut self.findings);
        while !rest.is_empty() {
            let (id, severity) = (rest[0].id, rest[0].severity);
            let is_alike = |it: &Finding| {
                (it.id, it.severity) == (id, severity) && partitions.contains(&it.queue)
            };
            let is_of_all = is_alike(&rest[0])
                && rest.iter().filter(|it| is_alike(it)).count() == partitions.len();
            let mut first = rest.remove(0);
            if is_of_all {
                first
                    .commands
                    .extend(rest.extract_if(.., |it| is_alike(it)).flat_map(|it| it.commands));
                first.queue.clone_from(&self.queue);
            }
            self.findings.push(first);
        }
    }
}

/// One thing to mend.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// The kind of finding, which `docs/doctor.md` lists.
    pub id: &'static str,
    /// How grave it is.
    pub severity: Severity,
    /// The queue that it is about.
    pub queue: String,
    /// What would be lost or stuck.
    pub problem: String,
    /// What mends it.
    pub remedy: String,
    /// The remedy for a POSIX shell, as far as commands can do it safely.
    pub commands: Vec<String>,
}

/// How grave a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Messages can be lost on a running broker.
    Loss,
    /// Messages can stop moving on a running broker.
    Stall,
    /// Neither.
    Advice,
}
