//! The stack's futures, each in a task of its own.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{task::JoinSet, time::Instant};
use tower_rabbitmq_layers::{Message, Outcome, Stack};
use tracing::{Instrument, Span};

use super::{Context, state::intake::Ticket};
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
}

impl Handlers {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, tasks: JoinSet::new() }
    }

    pub(super) fn running(&self) -> usize {
        self.tasks.len()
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
        // The stack's future is dropped in this task, which frees its permit before any backoff or forward.
        let finished =
            outcome.map(move |outcome| Finished { ticket, outcome, took: start.elapsed() });
        self.tasks.spawn(finished.instrument(span));
    }

    pub(super) fn poll_finished(&mut self, cx: &mut task::Context<'_>) -> Option<Finished> {
        while let Poll::Ready(Some(joined)) = self.tasks.poll_join_next(cx) {
            self.context.metrics.in_flight.decrement(1);
            // A task fails only when its runtime shuts down. Its delivery goes back with the channel.
            if let Ok(finished) = joined {
                return Some(finished);
            }
        }
        None
    }

    /// Aborts the handlers without waiting for them, since one may be blocking its thread.
    pub(super) fn abandon(&mut self) -> usize {
        let abandoned = std::mem::take(&mut self.tasks).len();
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
