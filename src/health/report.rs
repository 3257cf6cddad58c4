use std::{collections::BTreeMap, time::SystemTime};

use serde::Serialize;
use tower_rabbitmq_layers::{
    BoxError,
    format::{describe, now},
};

use crate::wire::rfc3339;

/// How well something is, from best to worst. The wire format fixes these three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthStatus {
    /// It works.
    Up,
    /// It works in part. The service is still ready.
    Degraded,
    /// It does not work. The service is not ready.
    Down,
}

/// The result of a check, or of all of them. It serializes to AceMQ's health body.
#[derive(Clone, Debug, Serialize)]
pub struct HealthReport {
    status: HealthStatus,
    #[serde(skip_serializing_if = "String::is_empty")]
    detail: String,
    #[serde(serialize_with = "as_rfc3339")]
    checked: SystemTime,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    parts: BTreeMap<String, Part>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum Part {
    Report(HealthReport),
    Fact(serde_json::Value),
}

impl HealthReport {
    /// A report made now.
    pub fn new(status: HealthStatus, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into(), checked: now(), parts: BTreeMap::new() }
    }

    /// The status. That of an aggregate is the worst of its parts.
    pub fn status(&self) -> HealthStatus {
        self.status
    }

    /// Words for a person; empty if there is nothing to say.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// One check of an aggregate: `broker`, `consumers`, or one of yours.
    pub fn part(&self, name: &str) -> Option<&Self> {
        match self.parts.get(name)? {
            Part::Report(report) => Some(report),
            Part::Fact(_) => None,
        }
    }

    pub(super) fn with_fact(mut self, name: &str, fact: impl Into<serde_json::Value>) -> Self {
        self.parts.insert(name.to_owned(), Part::Fact(fact.into()));
        self
    }

    pub(super) fn aggregate(parts: Vec<(String, Self)>) -> Self {
        let status = parts.iter().map(|(_, part)| part.status).max().unwrap_or(HealthStatus::Up);
        let worst =
            parts.iter().filter(|(_, part)| part.status == status && !part.detail.is_empty());
        let detail = worst.map(|(_, part)| part.detail.as_str()).collect::<Vec<_>>().join("; ");
        let parts = parts.into_iter().map(|(name, part)| (name, Part::Report(part))).collect();
        Self { parts, ..Self::new(status, detail) }
    }
}

/// `Ok` is up, and an error is down. Its text may hold a secret, so it goes to the log and not to the report.
impl<T, E: Into<BoxError>> From<Result<T, E>> for HealthReport {
    fn from(result: Result<T, E>) -> Self {
        match result {
            Ok(_) => Self::new(HealthStatus::Up, ""),
            Err(error) => {
                tracing::warn!(error = describe(&*error.into()), "a health check failed");
                Self::new(HealthStatus::Down, "it failed; the cause is in the log")
            }
        }
    }
}

fn as_rfc3339<S: serde::Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&rfc3339(*time))
}
