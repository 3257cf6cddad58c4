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

pub(super) async fn stop_when_idle(context: &Context) -> Infallible {
    if let Some(idle_for) = context.options.stop_when_idle {
        while !stays_idle(context, idle_for).await {}
        tracing::info!(queue = context.source().queue(), "there is no more work");
        ConsumerHandle(context.control.clone()).begin_to_stop();
    }
    pending().await
}

async fn stays_idle(context: &Context, idle_for: Duration) -> bool {
    sleep(LOOK_EVERY).await;
    let Some(deliveries) = deliveries_if_idle(context) else { return false };
    let since = Instant::now();
    let is_still_idle = || deliveries_if_idle(context) == Some(deliveries);
    while since.elapsed() + LOOK_EVERY < idle_for {
        sleep(LOOK_EVERY).await;
        if !is_still_idle() {
            return false;
        }
    }
    if !is_queue_empty(context).await {
        return false;
    }
    sleep(LOOK_EVERY).await;
    is_queue_empty(context).await && is_still_idle()
}

/// How many deliveries the group has ever had, if it is consuming and holds none of them now.
fn deliveries_if_idle(context: &Context) -> Option<u64> {
    context.control.group.read(|group| {
        let counts = || group.members.iter().map(|member| &member.counts);
        let holds_any =
            counts().any(|it| it.unsettled.load(Relaxed) + it.running.load(Relaxed) > 0);
        let is_idle = state_of(group) == ConsumerState::Consuming && !holds_any;
        is_idle.then(|| counts().map(|counts| counts.deliveries.load(Relaxed)).sum())
    })
}

async fn is_queue_empty(context: &Context) -> bool {
    for queue in context.queues() {
        let status = context.broker.queue_status(&queue).await;
        if !matches!(status, Ok(Some(status)) if status.messages == 0) {
            return false;
        }
    }
    true
}
