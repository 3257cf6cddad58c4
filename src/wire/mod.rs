//! What every other module speaks of: content, errors and reports.

mod content;
pub(crate) mod direct_reply;
mod error;
pub(crate) mod refusal;
mod report;
mod republish;
pub(crate) mod said;
pub(crate) mod version;

use std::time::SystemTime;

pub(crate) use self::{
    content::Content,
    error::{Obstacle, Result},
    report::Reports,
    republish::{
        bare, forget_foreign_record, hold_priority_back, last_death, republishable,
        restore_held_back,
    },
    version::BrokerVersion,
};
pub use self::{
    error::{Error, ErrorKind},
    report::{QueueReport, Report},
};

/// As `2026-02-03T04:05:06.789Z`: always three digits, always UTC.
pub(crate) fn rfc3339(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX))
}
