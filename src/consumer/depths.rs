//! Measures how many messages wait in a consumer's queue, and in its dead-letter and parked queues.
//!
//! The broker has such metrics too, but whoever runs a consumer often cannot scrape its broker.

use std::{convert::Infallible, sync::Arc, time::Duration};

use metrics::Gauge;
use tokio::time::{Instant, sleep};

use super::{Context, settle::OnFailure};
use crate::{
    broker::registry::Activity,
    transport::Connection,
    wire::{ErrorKind, Result},
};

const MEASURE_EVERY: Duration = Duration::from_secs(30);
/// The broker logs each question that it refuses.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(600);

struct Depth {
    /// One, or the partitions of one.
    queues: Vec<String>,
    gauge: Gauge,
    not_before: Instant,
}

pub(super) async fn measure_depths(context: &Context) -> Infallible {
    let mut depths = depths_of(context);
    loop {
        sleep(MEASURE_EVERY).await;
        let is_the_first = context.control.group.read(|group| {
            group.members.first().is_some_and(|first| Arc::ptr_eq(first, &context.member))
        });
        for depth in depths.iter_mut().filter(|it| is_the_first && it.not_before <= Instant::now())
        {
            Box::pin(depth.measure(context)).await;
        }
        // Otherwise a test that sleeps for a year of paused time would measure a million times.
        if let Some(memory) = context.broker.memory() {
            memory.next_change().await;
        }
    }
}

fn depths_of(context: &Context) -> Vec<Depth> {
    let (side, on_failure) = (&context.side, context.options.on_stream_failure);
    let set_aside = side.set_aside_queues();
    let sets_aside =
        |queue: &String| on_failure != Some(OnFailure::Stop) && set_aside.contains(queue);
    // What a stream holds is no backlog.
    let own = Some(("ready", context.queues())).filter(|_| on_failure.is_none());
    let beside = [("dead_letters", side.dead_letter()), ("parked", side.parked())];
    let beside = beside.into_iter().filter(|(_, queue)| sets_aside(queue));
    let parts = own.into_iter().chain(beside.map(|(part, queue)| (part, vec![queue])));
    let depth = |(part, queues)| Depth {
        queues,
        gauge: context.metrics.depth(part),
        not_before: Instant::now(),
    };
    parts.map(depth).collect()
}

impl Depth {
    async fn measure(&mut self, context: &Context) {
        // A question about a queue on a dead node holds a channel for a minute. A subscription shows
        // that the consumer's own queue is not one of those.
        let activity = context.member.registration.activity();
        if !matches!(activity, Some(Activity::Subscribed | Activity::Paused)) {
            return;
        }
        let _turn = match self.queues.contains(&context.side.source) {
            true => None,
            false => context.broker.depth_questions().acquire().await.ok(),
        };
        let connection = context.broker.consuming().current().ok();
        let Some(connection) =
            connection.filter(|it| self.queues.iter().all(|queue| it.can_refuse(queue)))
        else {
            return;
        };
        match sum_of_depths(&*connection, &self.queues).await {
            Ok(messages) => self.gauge.set(messages),
            Err(error) if error.kind() == ErrorKind::Connection => {}
            Err(refusal) => {
                self.not_before = Instant::now() + AFTER_A_REFUSAL;
                if !refusal.is_of_a_dead_node() {
                    self.gauge.set(0);
                }
            }
        }
    }
}

async fn sum_of_depths(connection: &dyn Connection, queues: &[String]) -> Result<u32> {
    let mut sum = 0_u32;
    for queue in queues {
        sum = sum.saturating_add(connection.queue_status(queue).await?.messages);
    }
    Ok(sum)
}

/// A depth that nobody measures any more must not keep an alert firing.
impl Drop for Depth {
    fn drop(&mut self) {
        self.gauge.set(0);
    }
}
