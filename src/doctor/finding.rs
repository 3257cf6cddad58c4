use serde::Serialize;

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
