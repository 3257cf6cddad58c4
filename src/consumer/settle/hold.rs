//! Keeps a delivery between the tries of its forward, and says so once that looks stuck.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, PublishErrorKind};

use super::send::SendError;
use crate::{
    backoff::Backoff,
    broker::stuck::StuckForward,
    consumer::{Context, state::remedy::CopyFailure},
};

/// A reconnect or an election is over sooner.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// It spans the tries of one publish. Dropping it ends its part in health.
pub(super) struct Hold {
    context: Arc<Context>,
    tag: u64,
    first_try: Instant,
    backoff: Backoff,
    is_stuck: bool,
}

impl Hold {
    pub(super) fn new(context: Arc<Context>, tag: u64) -> Self {
        Self { context, tag, first_try: Instant::now(), backoff: Backoff::new(), is_stuck: false }
    }

    /// Notes a failed try, and gives the pause before the next.
    pub(super) fn failed(
        &mut self,
        message: &Message,
        target: String,
        cause: &SendError,
    ) -> Duration {
        let cannot_succeed = matches!(
            cause.failure(),
            CopyFailure::Publish(PublishErrorKind::TooLarge | PublishErrorKind::Invalid)
        );
        if cannot_succeed || self.first_try.elapsed() >= STUCK_AFTER {
            let id = format!("{:.100}", message.envelope().id());
            self.context
                .stuck
                .insert(self.tag, StuckForward { id, target, cause: cause.to_string() });
            if !std::mem::replace(&mut self.is_stuck, true) {
                self.context.metrics.held.increment(1);
            }
        }
        self.backoff.next()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_stuck {
            self.context.stuck.remove(self.tag);
            self.context.metrics.held.decrement(1);
        }
    }
}
