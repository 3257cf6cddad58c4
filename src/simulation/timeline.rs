use std::time::Duration;

use super::event::Event;
use crate::transport::memory::simulated::Census;

/// Everything that happened in a run.
///
/// `{}` tells what matters in plain words, and `{:#}` lists every event. Both leave out what differs
/// between runs.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// In order, each with its time since the start.
    pub events: Vec<(Duration, Event)>,
    pub(super) census: Census,
    pub(super) url: String,
}

impl Timeline {
    /// Errors quote the broker's URL, which is random so that runs can go on side by side.
    pub(super) fn without_url(&self, text: &str) -> String {
        if self.url.is_empty() { text.to_owned() } else { text.replace(&self.url, "memory://") }
    }
}
