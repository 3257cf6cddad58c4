//! For whoever feeds a stack with messages and settles them, as `tower-rabbitmq`'s consumer does.
//! An application needs none of this. A layer may use [`reached`], to wait for a stage of the
//! shutdown, and make an [`Observation`].

mod background;
mod observe;

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Context,
    time::Duration,
};

use futures_util::FutureExt;
use tokio_util::sync::WaitForCancellationFutureOwned;
use tower::{BoxError, timeout::error::Elapsed};

pub use self::{
    background::background,
    observe::{LastRunTook, Observation, Observer},
};
pub use crate::shutdown::{CHANNEL_CLOSE, Stage};
use crate::{
    Message, Outcome, Shutdown, Source, Stack, Verdict, catch_panic,
    handler::{Panicked, box_error},
    settle::Settlement,
};

tokio::task_local! {
    /// The message whose stack this task runs, which an [`Outgoing`](crate::Outgoing) takes as its cause.
    pub(crate) static CURRENT: Message;
}

/// Runs a stack for one subscription.
///
/// Build each message with its [`source`](Self::source). Unless the message
/// [is early](crate::settle::Plan::if_early), wait until the stack is ready and [`call`](Self::call)
/// it. Carry out the [plan](crate::settle::Plan) for the outcome, and say how it [ended](Self::settle).
///
/// ```
/// # use tower_rabbitmq_layers::{driver::Driver, settle::*, *};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let driver = Driver::new("orders", 100, 1, &Shutdown::new(), None);
/// let message = Message::builder().source(driver.source().clone()).build();
///
/// let outcome = driver.call(&mut handler(|| async {}), &message).await;
/// assert_eq!(Plan::of(outcome, &message).then(), &Then::Ack);
/// Driver::settle(&message, Settlement::Acked);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Driver {
    source: Source,
    has_warned_of_timeout: Arc<AtomicBool>,
}

impl Driver {
    /// A driver for one of `subscriptions` to `queue` that run clones of one stack.
    ///
    /// Its source has a shutdown of its own, which follows `shutdown`, can also be triggered alone,
    /// and has the shorter `bound` if one is given.
    pub fn new(
        queue: impl Into<String>,
        prefetch: u16,
        subscriptions: usize,
        shutdown: &Shutdown,
        bound: Option<Duration>,
    ) -> Self {
        let source = Source::in_group(
            queue.into(),
            prefetch,
            subscriptions,
            shutdown.child_with_bound(bound),
        );
        Self { source, has_warned_of_timeout: Arc::default() }
    }

    /// Sets the source's [size limit](Source::max_message_size), which is 16 MiB at first.
    pub fn set_max_message_size(&self, bytes: usize) {
        self.source.set_max_message_size(bytes);
    }

    /// Sets the source's [scope](Source::scope). Only the first call counts.
    pub fn set_scope(&self, scope: impl Into<String>) {
        self.source.set_scope(scope.into());
    }

    /// Sets whether the source [stops on a failure](Source::stops_on_failure).
    pub fn set_stops_on_failure(&self, stops: bool) {
        self.source.set_stops_on_failure(stops);
    }

    /// What the layers see of this subscription.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Has `observer` hear what the layers observe, for as long as it lives. Only the first call counts.
    pub fn set_observer(&self, observer: Weak<dyn Observer>) {
        self.source.set_observer(observer);
    }

    /// Calls `stack`, which must be ready. The future gives an outcome whatever happens, a panic
    /// included. Dropping it drops the stack's future.
    pub fn call<S: Stack>(
        &self,
        stack: &mut S,
        message: &Message,
    ) -> impl Future<Output = Outcome> + Send + use<S> {
        // A stack's future is large, and each wrapper around it would copy it again.
        let call = || Box::pin(stack.call(message.clone()));
        let called = CURRENT.sync_scope(message.clone(), || catch_panic(call));
        let has_warned = self.has_warned_of_timeout.clone();
        let running = async move {
            let result = called?.await.map_err(box_error);
            CURRENT.with(|message| {
                let outcome = Outcome::from_result(result, message).apply_postponed(message);
                if has_misplaced_timeout(&outcome, message) && !has_warned.swap(true, Relaxed) {
                    tracing::warn!(
                        queue = message.source().queue(),
                        "a timeout stands outside RetryRungLayer, so what times out is dead-lettered \
                         with no retry; move `.timeout(..)` below the retry layer"
                    );
                }
                Ok::<_, BoxError>(outcome)
            })
        };
        let outcome = AssertUnwindSafe(running).catch_unwind().map(|caught| match caught {
            Ok(result) => result.unwrap_or_else(Outcome::retry),
            Err(payload) => Outcome::retry(Panicked::new(payload)),
        });
        CURRENT.scope(message.clone(), outcome)
    }

    /// Sets the [delivery count](Message::delivery_count), where `x-delivery-count` does not hold it.
    pub fn set_delivery_count(message: &mut Message, count: u32) {
        message.delivery_count = Some(count);
    }

    /// The exchange and routing key of this very delivery, whereas its envelope has the first ones.
    pub fn route_of(message: &Message) -> (&str, &str) {
        message.route()
    }

    /// Sets whether the source [is paused](Source::is_paused).
    pub fn set_paused(&self, is_paused: bool) {
        self.source.set_paused(is_paused);
    }

    /// Sets the source's [prefetch](Source::prefetch).
    pub fn set_prefetch(&self, prefetch: u16) {
        self.source.set_prefetch(prefetch);
    }

    /// How many of the stack's futures are [at rest](Source::rest). The task is woken when another
    /// is, and when the pause or the prefetch is set.
    pub fn poll_resting(&self, cx: &mut Context<'_>) -> usize {
        self.source.poll_resting(cx)
    }

    /// Ends `message`, which withdraws it from every layer that waits with it. Only the first call
    /// for a delivery counts.
    pub fn settle(message: &Message, settlement: Settlement) {
        message.set_settlement(settlement);
    }
}

/// A retry layer that saw the timeout would have sent the message back, or given up on it.
fn has_misplaced_timeout(outcome: &Outcome, message: &Message) -> bool {
    outcome.verdict() == Verdict::Retry
        && message.expects_retries()
        && outcome.is_dead_letter()
        && !outcome.is_final()
        && outcome.find_error::<Elapsed>().is_some()
}

/// The message whose stack this task runs, as the driver passed it in.
pub fn current_message() -> Option<Message> {
    CURRENT.try_with(Message::clone).ok()
}

/// `message` with the body and the properties that arrived, whatever layers have made of them. It is
/// for a service that passes deliveries on, which must not publish what a layer has decrypted.
pub fn as_arrived(message: &Message) -> Message {
    message.as_arrived()
}

/// Resolves when `shutdown` reaches `stage`, as long as a clone of it lives. Dropping it has no effect.
pub fn reached(shutdown: &Shutdown, stage: Stage) -> WaitForCancellationFutureOwned {
    shutdown.reached(stage)
}

/// Resolves when no [guard](Shutdown::hold) holds `shutdown` open. Dropping it has no effect.
pub async fn released(shutdown: &Shutdown) {
    shutdown.released().await;
}
