use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::store::AnyStore;
use crate::consumer::settle::OnFailure;

/// Where a reader begins if it has no checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// With the oldest message that the stream still has.
    First,
    /// With the first message that is written after the reader has started.
    Next,
    /// At this offset. If the stream has not reached it, the reader waits until it has.
    Offset(u64),
    /// With what the broker wrote from this time on, rounded down to a whole second. A time that is
    /// yet to come means [`Next`](Self::Next).
    Time(SystemTime),
}

pub(super) struct ReaderOptions {
    pub(super) start: Start,
    pub(super) prefetch: u16,
    pub(super) allows_gaps: bool,
    pub(super) on_failure: OnFailure,
    /// Whether a message that stops the reader triggers the shared shutdown.
    pub(super) stop_drains_others: bool,
    /// `None` for a reader that has only its own memory as a store.
    pub(super) name: Option<String>,
    pub(super) store: Arc<dyn AnyStore>,
    pub(super) lease: Duration,
}

impl ReaderOptions {
    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}
