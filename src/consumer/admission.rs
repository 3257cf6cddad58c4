//! When the next delivery starts, and when the consumer stops taking more.
//!
//! It holds a delivery, then asks `poll_ready`, then calls at once: a consumer that was ready on an
//! empty queue would sit on a permit of a shared limit. So when it stops taking deliveries, for a
//! service that stays unready or for a suspect, it keeps the first and hands back the rest.

use std::{sync::Arc, task, time::Duration};

use tower::BoxError;
use tower_rabbitmq_layers::{Verdict, catch_panic};

use super::{
    Context, Stack,
    delivery_count::{hands_back_by_copy, is_prime_suspect, is_suspect},
    handlers::{Finished, Handlers},
    session::{Intake, Session, Ticket},
    timer::Timer,
};
use crate::broker::registry::Activity;

/// How long a suspect waits for other handlers, and they for it. Either may never return.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Admission {
    context: Arc<Context>,
    alone: Option<Ticket>,
    /// From a pause to the first ack after it, the prefetch is 1.
    cautious: bool,
    unready: Timer,
    held_up: Timer,
}

impl Admission {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            alone: None,
            cautious: false,
            unready: Timer::default(),
            held_up: Timer::default(),
        }
    }

    /// Starts what may start. Returns whether anything changed that needs another poll.
    pub(super) fn poll(
        &mut self,
        service: &mut impl Stack,
        session: &mut Session,
        handlers: &mut Handlers,
        cx: &mut task::Context<'_>,
    ) -> Result<bool, BoxError> {
        let intake = session.intake;
        let mut changed = intake == Intake::Cancelled && session.hand_back_waiting(1);
        if self.alone.is_some() && self.held_up.poll(PATIENCE, cx) {
            self.alone = None;
        }

        while self.alone.is_none()
            && !self.context.source.shutdown().is_draining()
            && let Some(head) = session.head()
        {
            let (suspect, prime_suspect) = (is_suspect(head), is_prime_suspect(head));
            if prime_suspect {
                session.cancel();
            }
            if suspect
                && !is_stage_clear(session, handlers, prime_suspect, cx)
                && !self.held_up.poll(PATIENCE, cx)
            {
                break;
            }
            if catch_panic(|| service.poll_ready(cx))?.map_err(Into::into)?.is_pending() {
                changed |= self.poll_pause(session, handlers, cx);
                break;
            }
            let Some(started) = session.start_head() else { break };
            self.alone = (suspect || session.intake == Intake::Cancelled).then_some(started.0);
            self.unready.reset();
            self.held_up.reset();
            handlers.start(service, started);
            changed = true;
        }

        let prefetch = self.context.source.prefetch();
        let is_clear =
            session.waiting() == 0 && self.alone.is_none() && session.unsettled() < prefetch.into();
        if session.intake == Intake::Cancelled && is_clear && session.lost.is_none() {
            session.subscribe(if self.cautious { 1 } else { prefetch });
            self.unready.reset();
            self.held_up.reset();
        }
        Ok(changed || session.intake != intake)
    }

    pub(super) fn note(&mut self, finished: &Finished, session: &mut Session) {
        if self.alone == Some(finished.ticket) {
            self.alone = None;
            self.held_up.reset();
        }
        if self.cautious
            && session.intake == (Intake::Open { prefetch: 1 })
            && finished.outcome.verdict() == Verdict::Ack
        {
            // A prefetch is fixed when subscribing, so widening it takes a new subscription.
            self.cautious = false;
            session.cancel();
        }
    }

    /// A service that is unready because its handlers are busy is only busy, not stalled.
    fn poll_pause(
        &mut self,
        session: &mut Session,
        handlers: &Handlers,
        cx: &mut task::Context<'_>,
    ) -> bool {
        if handlers.running() > 0 || self.context.source.is_ordered() {
            self.unready.reset();
            return false;
        }
        if !self.unready.poll(self.context.options.pause_after, cx) {
            return false;
        }
        if !matches!(self.context.registry.set(Activity::Paused), Some(Activity::Paused)) {
            tracing::warn!(
                queue = self.context.source.queue(),
                "the service is not ready; pausing"
            );
        }
        self.cautious = true;
        session.cancel();
        // Over a long pause, consumer timeouts would add to the count of the one delivery that is kept.
        session.intake == Intake::Cancelled
            && session.head().is_some_and(hands_back_by_copy)
            && session.hand_back_waiting(0)
    }
}

/// Whether a crash now would touch no other message: their acks are written, too.
fn is_stage_clear(
    session: &mut Session,
    handlers: &Handlers,
    of_held_too: bool,
    cx: &mut task::Context<'_>,
) -> bool {
    let nothing_else_held = session.intake == Intake::Cancelled && session.unsettled() == 1;
    handlers.running() == 0
        && (nothing_else_held || !of_held_too)
        && session.poll_written(cx).is_ready()
}
