//! Says that a delivery is stuck, once its copies have kept failing.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, PublishErrorKind};

use super::send::SendError;
use crate::{
    broker::stuck::StuckForward,
    consumer::{Context, state::remedy::CopyFailure},
};

/// A reconnect or an election is over sooner.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// One delivery's run of failed tries, which goes on through its runs in place. Dropping it ends the
/// delivery's part in health.
pub(in crate::consumer) struct StuckTracker {
    context: Arc<Context>,
    tag: u64,
    first_try: Option<Instant>,
    is_stuck: bool,
}

impl StuckTracker {
    pub(in crate::consumer) fn new(context: Arc<Context>, tag: u64) -> Self {
        Self { context, tag, first_try: None, is_stuck: false }
    }

    pub(super) fn trying(&mut self) {
        self.first_try.get_or_insert_with(Instant::now);
    }

    /// The try has failed, and the delivery will be held for `wait` at least.
    pub(super) fn failed(
        &mut self,
        message: &Message,
        target: String,
        cause: &SendError,
        wait: Duration,
    ) {
        let cannot_succeed = cause.failure() == CopyFailure::Publish(PublishErrorKind::TooLarge);
        if cannot_succeed || self.tried_for().saturating_add(wait) >= STUCK_AFTER {
            self.note_stuck(message, target, cause);
        }
    }

    pub(super) fn tried_for(&self) -> Duration {
        self.first_try.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub(super) fn succeeded(&mut self) {
        self.first_try = None;
        if std::mem::take(&mut self.is_stuck) {
            self.context.member.stuck.remove(self.tag);
            self.context.metrics.held.decrement(1);
        }
    }

    fn note_stuck(&mut self, message: &Message, target: String, cause: impl fmt::Display) {
        let id = format!("{:.100}", message.envelope().id());
        let forward = StuckForward { id, target, cause: cause.to_string() };
        self.context.member.stuck.insert(self.tag, forward);
        if !std::mem::replace(&mut self.is_stuck, true) {
            self.context.metrics.held.increment(1);
        }
    }
}

impl Drop for StuckTracker {
    fn drop(&mut self) {
        self.succeeded();
    }
}
