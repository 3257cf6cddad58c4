//! For whoever feeds a stack with messages and settles them, as `tower-rabbitmq`'s consumer does.
#![allow(missing_docs)]

mod background;

use std::time::Duration;

use tokio_util::sync::WaitForCancellationFutureOwned;

pub use self::background::background;
use crate::{Message, Outcome, Shutdown, Source};
pub use crate::{
    message::source::Latch,
    outcome::classify::panic_error,
    shutdown::{CHANNEL_CLOSE, Stage},
};

tokio::task_local! {
    /// The message whose handler this task runs.
    pub static CURRENT: Message;
}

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
