//! For whoever feeds a stack with messages and settles them, as `tower-rabbitmq`'s consumer does.
//! An application needs none of this.

use std::{
    sync::Weak,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::WaitForCancellationFutureOwned;
use tower::BoxError;

use crate::{
    Message, Outcome, Outgoing, Shutdown, Source, Stack, catch_panic, hooks,
    message::{AttemptState, CURRENT, Rerun},
    settle::{Settlement, conclude},
};
pub use crate::{
    message::Observer,
    settle::plan::{Plan, Purpose, Republish, Then},
    shutdown::{CHANNEL_CLOSE, Stage, background},
};

/// Runs a stack for one subscription.
///
/// Build each message with its [`source`](Self::source). Unless the message
/// [is early](Plan::if_early), wait until the stack is ready and [`call`](Self::call)
/// it. Carry out the [plan](Plan) for the outcome, and say how it [ended](Self::settle).
///
/// ```
/// # use tower_rabbitmq_layers::{driver::*, settle::*, *};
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
        let shutdown = shutdown.child_with_bound(bound);
        Self { source: Source::in_group(queue.into(), prefetch, subscriptions, shutdown, true) }
    }

    /// Sets the source's [size limit](Source::max_message_size), which is 16 MiB at first.
    pub fn set_max_message_size(&self, bytes: usize) {
        self.source.set_max_message_size(bytes);
    }

    /// Sets the source's [virtual host](Source::virtual_host). Only the first call counts.
    pub fn set_virtual_host(&self, name: impl Into<String>) {
        self.source.set_virtual_host(name.into());
    }

    /// Sets the source's [scope](Source::scope). Only the first call counts.
    pub fn set_scope(&self, scope: impl Into<String>) {
        self.source.set_scope(scope.into());
    }

    /// Why a layer has [refused](crate::placement::refuse) the stack, if one has. No more should start then.
    pub fn refusal(&self) -> Option<&str> {
        self.source.refusal()
    }

    /// What the layers see of this subscription.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Has `observer` hear what the layers observe, for as long as it lives. Only the first call counts.
    pub fn set_observer(&self, observer: Weak<dyn Observer>) {
        self.source.set_observer(observer);
    }

    /// Asks whether `stack` is ready, with `message` as the [current](Message::current) one.
    ///
    /// # Errors
    /// The stack's own.
    pub fn poll_ready_for(
        stack: &mut impl Stack,
        message: &Message,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BoxError>> {
        CURRENT.sync_scope(message.clone(), || stack.poll_ready(cx).map_err(Into::into))
    }

    /// Calls `stack`, which must be ready, and then the [hooks] that its answer is for. The future gives
    /// an outcome whatever happens, a panic included. Dropping it drops the stack's future.
    pub fn call<S: Stack>(
        &self,
        stack: &mut S,
        message: &Message,
    ) -> impl Future<Output = Outcome> + Send + use<S> {
        message.set_with_the_stack(true);
        message.set_rerun(None);
        let running = Running(message.clone());
        // A stack's future is large, and each wrapper around it would copy it again.
        let call = || Box::pin(stack.call(message.clone()));
        let called = CURRENT.sync_scope(message.clone(), || catch_panic(call));
        CURRENT.scope(message.clone(), async move {
            let Running(message) = &running;
            let answer = match called {
                Ok(response) => hooks::outcome_of(response, message).await,
                Err(panic) => Outcome::retry(panic),
            };
            conclude(answer, message).await
        })
    }

    /// How long the last run of a call that `began` then took. Earlier
    /// [runs in place](crate::settle::run_in_place) have been reported with their own times.
    pub fn last_run_took(message: &Message, began: Instant) -> Duration {
        match message.rerun() {
            None => began.elapsed(),
            Some(Rerun::Began(rerun)) => rerun.elapsed(),
            Some(Rerun::Awaited) => Duration::ZERO,
        }
    }

    /// Sets the time from which `message` [may not start](Message::may_start), and is dead-lettered instead.
    pub fn set_expiry(message: &mut Message, expires_at: Instant) {
        message.expires_at = Some(expires_at);
    }

    /// Sets the [delivery count](Message::delivery_count), where `x-delivery-count` does not hold it.
    pub fn set_delivery_count(message: &mut Message, count: u32) {
        message.delivery_count = Some(count);
    }

    /// The exchange and routing key of this very delivery, whereas its envelope has the first ones.
    pub fn route_of(message: &Message) -> (&str, &str) {
        message.route()
    }

    /// A hash of the id and the body that `message` came with. Its redeliveries have the same, in every
    /// process and every release.
    pub fn likeness(message: &Message) -> u64 {
        message.likeness()
    }

    /// Whether a layer has said that `message` only [waits](Message::wait).
    pub fn is_waiting(message: &Message) -> bool {
        message.progress() == AttemptState::Waiting
    }

    /// Sets whether the source [is paused](Source::is_paused).
    pub fn set_paused(&self, is_paused: bool) {
        self.source.set_paused(is_paused);
    }

    /// Sets the source's [prefetch](Source::prefetch).
    pub fn set_prefetch(&self, prefetch: u16) {
        self.source.set_prefetch(prefetch);
    }

    /// How many of the stack's futures are [at rest](Message::rest). The task is woken when another
    /// is, on a [refusal](Self::refusal), and when the pause or the prefetch is set.
    pub fn poll_resting(&self, cx: &mut Context<'_>) -> usize {
        self.source.poll_resting(cx)
    }

    /// Ends `message`, which withdraws it from every layer that waits with it. Only the first call
    /// for a delivery counts.
    pub fn settle(message: &Message, settlement: Settlement) {
        message.set_settlement(settlement);
        hooks::release(message);
    }
}

/// A message that the stack has. If the stack is dropped before it answers, nothing is committed.
struct Running(Message);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.set_with_the_stack(false);
        hooks::drop_commits(&self.0);
    }
}

/// `outgoing` as it is sent, and so [sealed](Outgoing::seal). One with a delay goes to the delay queues, and has its target in headers.
pub fn as_sent(outgoing: Outgoing) -> Outgoing {
    outgoing.into_sent()
}

/// Awaits `sending`, unless `outgoing` is [shared](Outgoing::shared) and one of its clones is confirmed.
/// Dropping it drops `sending`.
///
/// # Errors
/// That of `sending`.
pub async fn send_once<E>(
    outgoing: &Outgoing,
    sending: impl Future<Output = Result<(), E>>,
) -> Result<(), E> {
    match outgoing.confirmed() {
        Some(confirmed) => confirmed.get_or_try_init(|| sending).await.copied(),
        None => sending.await,
    }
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
