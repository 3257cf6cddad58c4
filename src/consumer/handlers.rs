//! The stack's futures, each in a task of its own.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::poll_fn,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

#[cfg(feature = "simulation")]
use futures_util::FutureExt;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower_rabbitmq_layers::{Message, Outcome, Stack, driver::Driver};
use tracing::{Instrument, Span};

use super::{
    Context,
    orphans::{Likeness, Orphans},
    state::intake::Ticket,
};
use crate::telemetry::record_foreign_envelope;

pub(super) struct Finished {
    pub(super) ticket: Ticket,
    pub(super) outcome: Outcome,
    pub(super) took: Duration,
}

/// Dropping it aborts them.
pub(super) struct Handlers {
    context: Arc<Context>,
    tasks: JoinSet<Finished>,
    orphans: Orphans,
    /// Those that have ended while there was no session to conclude them.
    unconcluded: VecDeque<Option<Finished>>,
}

impl Handlers {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let orphans = Orphans::new(context.clone());
        Self { context, tasks: JoinSet::new(), orphans, unconcluded: VecDeque::new() }
    }

    pub(super) fn running(&self) -> usize {
        self.tasks.len() + self.unconcluded.len()
    }

    /// How many of those that run have lost their channel.
    pub(super) fn orphans(&self) -> usize {
        self.orphans.count()
    }

    pub(super) fn note_orphans<'a>(
        &mut self,
        running: impl Iterator<Item = (Ticket, &'a Message)>,
    ) {
        running.for_each(|(ticket, message)| self.orphans.add(ticket, Likeness::of(message)));
    }

    pub(super) fn show_orphans(&mut self, deliveries_wait: bool) {
        self.orphans.show(deliveries_wait);
    }

    /// The service must be ready.
    pub(super) fn start(
        &mut self,
        service: &mut impl Stack,
        ticket: Ticket,
        message: &Message,
        arrived: Instant,
        span: Span,
    ) {
        self.context.metrics.in_flight.increment(1);
        let start = Instant::now();
        let outcome = span.in_scope(|| call(&self.context, service, message));
        // These follow the call, in which a layer may have read the envelope.
        self.context.metrics.started(message);
        record_foreign_envelope(&span, message);

        let (message, longest_wait) = (message.clone(), self.context.options.longest_wait);
        // The stack's future is dropped in this task, which frees its permit before any backoff or forward.
        let task = async move {
            let outcome = tokio::select! {
                biased;
                outcome = outcome => outcome,
                () = orphan_deadline(&message, arrived, longest_wait) => Outcome::requeue(),
            };
            Finished { ticket, outcome, took: Driver::last_run_took(&message, start) }
        };
        self.tasks.spawn(task.instrument(span));
    }

    pub(super) fn poll_finished(&mut self, cx: &mut task::Context<'_>) -> Option<Finished> {
        while let Some(finished) = self.unconcluded.pop_front().or_else(|| self.next_end(cx)) {
            self.context.metrics.in_flight.decrement(1);
            // A task dies when its runtime shuts down. Its delivery goes back with the channel.
            if finished.is_some() {
                return finished;
            }
        }
        None
    }

    fn next_end(&mut self, cx: &mut task::Context<'_>) -> Option<Option<Finished>> {
        let Poll::Ready(Some(joined)) = self.tasks.poll_join_next(cx) else { return None };
        let finished = joined.ok();
        finished.iter().for_each(|it| self.orphans.end(it.ticket));
        Some(finished)
    }

    /// For while this consumer has no subscription. Another of its group may have the redelivery of an
    /// orphan's message, and wait for that orphan's end. It is safe to drop.
    pub(super) async fn watch_orphans(&mut self) -> Infallible {
        poll_fn(|cx| {
            while let Some(finished) = self.next_end(cx) {
                self.unconcluded.push_back(finished);
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for all of them, and drops their outcomes. Dropping the future has no other effect.
    pub(super) async fn all_finished(&mut self) {
        poll_fn(|cx| {
            while self.poll_finished(cx).is_some() {}
            if self.running() == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Aborts the handlers without waiting for them, since one may be blocking its thread.
    pub(super) fn abandon(&mut self) -> usize {
        let abandoned = self.running();
        (self.tasks, self.unconcluded) = Default::default();
        self.context.metrics.in_flight.decrement(abandoned as f64);
        abandoned
    }
}

/// The redelivery of an orphan's message waits for it, and is handed back after `longest_wait`, which is
/// half the consumer timeout. So an orphan of that timeout is given up on well before then.
async fn orphan_deadline(message: &Message, arrived: Instant, longest_wait: Duration) {
    message.settlement().await;
    let limit = longest_wait.saturating_mul(5) / 2;
    Box::pin(sleep(limit.saturating_sub(arrived.elapsed()))).await;
    let (queue, id) = (message.source().queue(), message.envelope().id());
    tracing::warn!(queue, id, "aborted a handler that has outlasted the consumer timeout");
}

fn call<S: Stack>(
    context: &Context,
    service: &mut S,
    message: &Message,
) -> impl Future<Output = Outcome> + Send + use<S> {
    let driver = &context.member.driver;
    #[cfg(feature = "simulation")]
    return match context.broker.witness() {
        Some(witness) => {
            witness.watch(message, &mut || driver.call(service, message).boxed()).left_future()
        }
        None => driver.call(service, message).right_future(),
    };
    #[cfg(not(feature = "simulation"))]
    driver.call(service, message)
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.abandon();
    }
}
