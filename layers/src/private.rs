//! What `tower-rabbitmq` needs and users do not. None of it is covered by semver.

use std::time::Duration;

use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::{Message, Outcome, Shutdown, Source};
pub use crate::{
    background::background,
    clock::now,
    message::{binary, names, source::Latch},
    outcome::classify::{describe, panic_error},
    router::topic::topic_matches,
    shutdown::{CHANNEL_CLOSE, Stage},
};

pub fn mark_settled(message: &Message) {
    message.mark_settled();
}

pub fn has_retry_layer(source: &Source) -> bool {
    source.has_retry_layer().get()
}

pub fn is_fatal(outcome: &Outcome) -> bool {
    outcome.is_fatal()
}

pub fn child(shutdown: &Shutdown, bound: Option<Duration>) -> Shutdown {
    shutdown.child(bound)
}

pub fn reached(shutdown: &Shutdown, stage: Stage) -> WaitForCancellationFutureOwned {
    shutdown.reached(stage)
}

pub async fn released(shutdown: &Shutdown) {
    shutdown.released().await;
}

pub fn source(queue: String, prefetch: u16, shutdown: &Shutdown, marks_starts: Latch) -> Source {
    Source::of_stack(queue, prefetch, shutdown, marks_starts)
}
