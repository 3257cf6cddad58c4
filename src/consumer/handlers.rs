//! The stack's futures, each in a task of its own.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::poll_fn,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tower_rabbitmq_layers::{Message, Outcome, Stack, driver::Driver};
use tracing::{Instrument, Span};

use super::{
    Context,
    orphans::{Likeness, Orphans},
    state::intake::Ticket,
};
use crate::{hand_over, telemetry::record_foreign_envelope};

pub(super) struct Finished {
    pub(super) ticket: Ticket,
    pub(super) outcome: Outcome,
    pub(super) took: Duration,
}

/// Tells of a task's end when it is dropped, so also if the task dies.
struct TaskEnd {
    finish: mpsc::UnboundedSender<Option<Finished>>,
    finished: Option<Finished>,
}

impl TaskEnd {
    fn finish(mut self, finished: Finished) {
        self.finished = Some(finished);
    }
}

impl Drop for TaskEnd {
    fn drop(&mut self) {
        let _ = self.finish.send(self.finished.take());
    }
}

/// Dropping it aborts them. It is no `JoinSet`, since `hand_over` spawns each task, perhaps later.
pub(super) struct Handlers {
    context: Arc<Context>,
    running: usize,
    orphans: Orphans,
    finish: mpsc::UnboundedSender<Option<Finished>>,
    finished: mpsc::UnboundedReceiver<Option<Finished>>,
    /// Those that have ended while there was no session to conclude them.
    unconcluded: VecDeque<Option<Finished>>,
    abort: CancellationToken,
}

impl Handlers {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let (finish, finished) = mpsc::unbounded_channel();
        let abort = CancellationToken::new();
        Self {
            orphans: Orphans::new(context.clone()),
            context,
            running: 0,
            finish,
            finished,
            unconcluded: VecDeque::new(),
            abort,
        }
    }

    pub(super) fn running(&self) -> usize {
        self.running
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

        let end = TaskEnd { finish: self.finish.clone(), finished: None };
        let (abort, message) = (self.abort.clone(), message.clone());
        let longest_wait = self.context.options.longest_wait;
        // The stack's future is dropped in this task, which frees its permit before any backoff or forward.
        let task = async move {
            let outcome = tokio::select! {
                biased;
                () = abort.cancelled() => return,
                outcome = outcome => outcome,
                () = orphan_deadline(&message, arrived, longest_wait) => Outcome::requeue(),
            };
            end.finish(Finished { ticket, outcome, took: Driver::last_run_took(&message, start) });
        };
        hand_over::spawn(task.instrument(span).boxed(), start);
        self.running += 1;
    }

    pub(super) fn poll_finished(&mut self, cx: &mut task::Context<'_>) -> Option<Finished> {
        while self.running > 0
            && let Some(finished) = self.unconcluded.pop_front().or_else(|| self.next_end(cx))
        {
            self.running -= 1;
            self.context.metrics.in_flight.decrement(1);
            // A task dies when its runtime shuts down. Its delivery goes back with the channel.
            if finished.is_some() {
                return finished;
            }
        }
        None
    }

    fn next_end(&mut self, cx: &mut task::Context<'_>) -> Option<Option<Finished>> {
        let Poll::Ready(Some(finished)) = self.finished.poll_recv(cx) else { return None };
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
            if self.running == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Aborts the handlers without waiting for them, since one may be blocking its thread. No more can
    /// run after this.
    pub(super) fn abandon(&mut self) -> usize {
        self.abort.cancel();
        let abandoned = std::mem::take(&mut self.running);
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
