//! All that decides one run of a user's simulation.

use std::{fmt, sync::Arc};

use super::{fault::Fault, setup::Setup, text::count};

/// How much there is to a run with no faults.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub(super) messages: usize,
    /// Up to the broker's last event before the final shutdown.
    pub(super) awaits: usize,
    /// Nobody published anything. Only a run with no faults can tell, since one may stop a publish.
    pub(super) is_silent: bool,
}

pub(super) struct Case<T> {
    pub(super) setup: Arc<Setup<T>>,
    /// For ids, jitter, and the user's own use of `fastrand`.
    pub(super) seed: u64,
    /// The seed of the latencies. With none they are all the same.
    pub(super) timing: Option<u64>,
    pub(super) messages: usize,
    /// The places of the messages that are not sent.
    pub(super) left_out: Vec<usize>,
    pub(super) replicas: usize,
    /// Each strikes at the await of that number.
    pub(super) faults: Vec<(usize, Fault)>,
    pub(super) awaits: usize,
    pub(super) is_silent: bool,
    /// If so, its failure counts only where it passes with no fault and no latency.
    pub(super) must_pass_when_calm: bool,
}

impl<T> Clone for Case<T> {
    fn clone(&self) -> Self {
        Self {
            setup: self.setup.clone(),
            left_out: self.left_out.clone(),
            faults: self.faults.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Display for Case<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = count(self.messages - self.left_out.len(), "message");
        let replicas = count(self.replicas, "replica");
        let mut faults = self.faults.clone();
        faults.sort();
        let names: Vec<_> = faults.iter().map(|(_, fault)| format!("{fault:?}")).collect();
        match names.len() {
            0 => write!(f, "{messages}, {replicas} and no fault."),
            some => {
                write!(
                    f,
                    "{messages}, {replicas} and {} ({}).",
                    count(some, "fault"),
                    names.join(", ")
                )
            }
        }
    }
}
