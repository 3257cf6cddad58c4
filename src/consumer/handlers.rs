//! The stack's futures, each in a task of its own.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{task::JoinSet, time::Instant};
use tower::{BoxError, timeout::error::Elapsed};
use tower_rabbitmq_layers::{
    Message, Outcome, Verdict, catch_panic,
    driver::{CURRENT, has_retry_layer, panic_error},
};
use tracing::{Instrument, Span};

use super::{Context, Stack, session::Ticket};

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
        (ticket, message, span): (Ticket, Message, Span),
    ) {
        self.context.metrics.started(&message);
        self.context.metrics.in_flight.increment(1);
        let start = Instant::now();
        let called = span.in_scope(|| {
            CURRENT.sync_scope(message.clone(), || catch_panic(|| service.call(message.clone())))
        });

        // The future is dropped in here, which frees its permit before any backoff or forward.
        let outcome = async move {
            let result = called?.await;
            Ok::<_, BoxError>(CURRENT.with(|message| Outcome::from_result(result, message)))
        };
        let finished = AssertUnwindSafe(outcome).catch_unwind().map(move |outcome| {
            let outcome = outcome.map_err(panic_error).flatten().unwrap_or_else(Outcome::retry);
            Finished { ticket, outcome, took: start.elapsed() }
        });
        self.tasks.spawn(CURRENT.scope(message, finished).instrument(span));
    }

    pub(super) fn poll_finished(&mut self, cx: &mut task::Context<'_>) -> Option<Finished> {
        while let Poll::Ready(Some(joined)) = self.tasks.poll_join_next(cx) {
            self.context.metrics.in_flight.decrement(1);
            // A task fails only when its runtime shuts down. Its delivery goes back with the channel.
            if let Ok(finished) = joined {
                self.warn_of_misplaced_timeout(&finished.outcome);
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

    fn warn_of_misplaced_timeout(&self, outcome: &Outcome) {
        let unseen_by_retry = || {
            outcome.destination().is_none() && outcome.reason().starts_with("exhausted 1 attempt:")
        };
        if outcome.verdict() == Verdict::Retry
            && has_retry_layer(&self.context.source)
            && outcome.find_error::<Elapsed>().is_some()
            && unseen_by_retry()
            && !self.context.warned_of_timeout.swap(true, Relaxed)
        {
            tracing::warn!(
                queue = self.context.source.queue(),
                "a timeout stands outside RetryRungLayer, so what times out is dead-lettered with no retry; \
                 move `.timeout(..)` below the retry layer"
            );
        }
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        self.abandon();
    }
}
