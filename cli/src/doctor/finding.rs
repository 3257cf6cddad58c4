use serde::Serialize;
use tower_rabbitmq::inspect::BrokerVersion;

/// What [`Doctor::examine`](super::Doctor::examine) found. It is the command's `--json`.
#[derive(Debug, Serialize)]
pub(crate) struct Diagnosis {
    /// The queue that was examined.
    pub(crate) queue: String,
    /// The broker's name and version.
    pub(crate) broker: String,
    /// Whether every finding is only advice.
    pub(crate) ok: bool,
    /// The gravest first.
    pub(crate) findings: Vec<Finding>,
    /// What could not be read, and why.
    pub(crate) not_checked: Vec<String>,
}

impl Diagnosis {
    pub(super) fn of(queue: &str, broker: BrokerVersion) -> Self {
        let (findings, not_checked) = Default::default();
        Self {
            queue: queue.to_owned(),
            broker: broker.to_string(),
            ok: true,
            findings,
            not_checked,
        }
    }

    /// Adds what was found for one queue. Partitions share side queues, so some of it may be known.
    pub(super) fn add(&mut self, findings: Vec<Finding>, not_checked: Vec<String>) {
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
                for alike in rest.extract_if(.., |it| is_alike(it)) {
                    first.commands.extend(alike.commands);
                    first.api_commands.extend(alike.api_commands);
                }
                first.queue.clone_from(&self.queue);
            }
            self.findings.push(first);
        }
    }
}

/// One thing to mend.
#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    /// The kind of finding, which `docs/doctor.md` lists.
    pub(crate) id: &'static str,
    /// How grave it is.
    pub(crate) severity: Severity,
    /// The queue that it is about.
    pub(crate) queue: String,
    /// What would be lost or stuck.
    pub(crate) problem: String,
    /// What mends it.
    pub(crate) remedy: String,
    /// The remedy for a POSIX shell, as far as commands can do it safely.
    pub(crate) commands: Vec<String>,
    /// The same through the management API, for a broker on which one cannot run `rabbitmqctl`.
    pub(crate) api_commands: Vec<String>,
}

/// How grave a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    /// Messages can be lost on a running broker.
    Loss,
    /// Messages can stop moving on a running broker.
    Stall,
    /// Neither.
    Advice,
}
