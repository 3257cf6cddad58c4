//! The stack's futures, each in a task of its own.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;
use tower_rabbitmq_layers::{Message, Outcome, Stack};
use tracing::{Instrument, Span};

use super::{Context, state::intake::Ticket};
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

/// Dropping it aborts them. It is no `JoinSet`, since a task may be spawned later and by another.
pub(super) struct Handlers {
    context: Arc<Context>,
    running: usize,
    finish: mpsc::UnboundedSender<Option<Finished>>,
    finished: mpsc::UnboundedReceiver<Option<Finished>>,
    abort: CancellationToken,
}

impl Handlers {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let (finish, finished) = mpsc::unbounded_channel();
        let abort = CancellationToken::new();
        Self { context, running: 0, finish, finished, abort }
    }

    pub(super) fn running(&self) -> usize {
        self.running
    }

    /// The service must be ready.
    pub(super) fn start(
        &mut self,
        service: &mut impl Stack,
        ticket: Ticket,
        message: &Message,
        span: Span,
    ) {
        self.context.metrics.in_flight.increment(1);
        let start = Instant::now();
        let outcome = span.in_scope(|| self.context.call(service, message));
        // These follow the call, in which a layer may have read the envelope.
        self.context.metrics.started(message);
        record_foreign_envelope(&span, message);

        let end = TaskEnd { finish: self.finish.clone(), finished: None };
        let abort = self.abort.clone();
        // The stack's future is dropped in this task, which frees its permit before any backoff or forward.
        let task = async move {
            let outcome = tokio::select! {
                biased;
                () = abort.cancelled() => return,
                outcome = outcome => outcome,
            };
            end.finish(Finished { ticket, outcome, took: start.elapsed() });
        };
        hand_over::spawn(task.instrument(span).boxed(), start);
        self.running += 1;
    }

    pub(super) fn poll_finished(&mut self, cx: &mut task::Context<'_>) -> Option<Finished> {
        while self.running > 0
            && let Poll::Ready(Some(finished)) = self.finished.poll_recv(cx)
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

    /// Aborts the handlers without waiting for them, since one may be blocking its thread. No more can
    /// run after this.
    pub(super) fn abandon(&mut self) -> usize {
        self.abort.cancel();
        let abandoned = std::mem::take(&mut self.running);
        self.context.metrics.in_flight.decrement(abandoned as f64);
        abandoned
    }
}

impl Context {
    fn call<S: Stack>(
        &self,
        service: &mut S,
        message: &Message,
    ) -> impl Future<Output = Outcome> + Send + use<S> {
        let driver = &self.member.driver;
        #[cfg(feature = "simulation")]
        return match self.broker.witness() {
            Some(witness) => {
                witness.watch(message, &mut || driver.call(service, message).boxed()).left_future()
            }
            None => driver.call(service, message).right_future(),
        };
        #[cfg(not(feature = "simulation"))]
        driver.call(service, message)
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.abandon();
    }
}
