//! Stops a consumer that has run out of work.
//!
//! A queue's depth leaves out what consumers hold, so it counts only while they hold nothing. A
//! delivery may be on its way even then, so the queue must be found empty twice, with none between.

use std::{convert::Infallible, future::pending, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    Context,
    handle::{ConsumerHandle, ConsumerState, state_of},
};

const LOOK_EVERY: Duration = Duration::from_millis(250);

impl Context {
    pub(super) async fn stop_when_idle(&self) -> Infallible {
        if let Some(idle_for) = self.options.stop_when_idle {
            while !self.stays_idle(idle_for).await {}
            tracing::info!(queue = self.source().queue(), "there is no more work");
            ConsumerHandle(self.control.clone()).begin_to_stop();
        }
        pending().await
    }

    async fn stays_idle(&self, idle_for: Duration) -> bool {
        sleep(LOOK_EVERY).await;
        let Some(deliveries) = self.deliveries_if_idle() else { return false };
        let since = Instant::now();
        let is_still_idle = || self.deliveries_if_idle() == Some(deliveries);
        while since.elapsed() + LOOK_EVERY < idle_for {
            sleep(LOOK_EVERY).await;
            if !is_still_idle() {
                return false;
            }
        }
        if !self.is_queue_empty().await {
            return false;
        }
        sleep(LOOK_EVERY).await;
        self.is_queue_empty().await && is_still_idle()
    }

    /// How many deliveries the group has ever had, if it is consuming and holds none of them now.
    fn deliveries_if_idle(&self) -> Option<u64> {
        self.control.group.read(|group| {
            let counts = || group.members.iter().map(|member| &member.counts);
            let holds_any =
                counts().any(|it| it.unsettled.load(Relaxed) + it.running.load(Relaxed) > 0);
            let is_idle = state_of(group) == ConsumerState::Consuming && !holds_any;
            is_idle.then(|| counts().map(|counts| counts.deliveries.load(Relaxed)).sum())
        })
    }

    async fn is_queue_empty(&self) -> bool {
        let status = self.broker.queue_status(self.source().queue()).await;
        matches!(status, Ok(Some(status)) if status.messages == 0)
    }
}
