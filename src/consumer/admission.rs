//! Carries out the intake's steps, on the session and the service.
//!
//! The consumer holds a delivery, then asks `poll_ready`, then calls at once: one that was ready on
//! an empty queue would sit on a permit of a shared limit.

use std::{
    sync::Arc,
    task::{self, Poll, ready},
};

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, Stack, catch_panic};

use super::{
    Context,
    handlers::Handlers,
    session::Session,
    state::{
        intake::{First, Holdings, Intake, Step},
        suspects::{Suspicion, hands_back_by_copy},
    },
    timer::Timer,
};
use crate::{
    broker::registry::Activity,
    wire::{Error, ErrorKind, Result},
};

pub(super) struct Admission<S> {
    context: Arc<Context>,
    service: S,
    /// The delivery that the service was last unready for. It is still in line on that one's behalf.
    asked_for: Option<Message>,
    timer: Timer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admitted {
    /// Something was started, sent or handed back, so the session and the handlers need another poll.
    Something,
    Nothing,
}

impl<S: Stack> Admission<S> {
    pub(super) fn new(context: Arc<Context>, service: S) -> Self {
        Self { context, service, asked_for: None, timer: Timer::default() }
    }

    /// Takes steps until the intake has to wait. Fails if the service does.
    pub(super) fn poll(
        &mut self,
        intake: &mut Intake,
        session: &mut Session,
        handlers: &mut Handlers,
        cx: &mut task::Context<'_>,
    ) -> Result<Admitted> {
        let now = Instant::now();
        let mut admitted = Admitted::Nothing;
        while !self.context.source().shutdown().is_draining() {
            let holdings = self.holdings(session, handlers, cx);
            let step = match intake.next(&holdings, now) {
                Step::Offer if self.poll_ready(cx)?.is_pending() => {
                    self.asked_for = session.first().cloned().or(self.asked_for.take());
                    self.note_unready(intake, &holdings, now)
                }
                Step::Offer => Step::Offer,
                other => {
                    let _ = self.poll_pass_on_permit(cx)?;
                    other
                }
            };
            match step {
                Step::Subscribe { prefetch } => session.subscribe(prefetch),
                Step::Cancel => session.cancel(),
                Step::HandBack { keep } => session.hand_back_waiting(keep),
                Step::Offer => self.start_first(intake, session, handlers, now),
                Step::Wait(Some(until)) if self.timer.poll_at(until, cx) => {
                    return Ok(Admitted::Something);
                }
                Step::Wait(_) => break,
            }
            admitted = Admitted::Something;
        }
        Ok(admitted)
    }

    /// For when the delivery that the service is in line for has gone. tower has no way to leave
    /// that line, and a permit that is granted and never used would stop every other consumer of a
    /// shared limit. So it takes the permit, and spends it on a call that it drops unpolled.
    pub(super) fn poll_pass_on_permit(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        let Some(gone) = self.asked_for.clone() else { return Poll::Ready(Ok(())) };
        ready!(self.poll_ready(cx))?;
        self.asked_for = None;
        let withdrawn = if gone.is_withdrawn() { gone } else { gone.stand_in() };
        drop(catch_panic(|| drop(self.service.call(withdrawn))));
        Poll::Ready(Ok(()))
    }

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        let polled = catch_panic(|| self.service.poll_ready(cx).map_err(Into::into));
        polled.unwrap_or_else(|panic| Poll::Ready(Err(panic))).map_err(|error| {
            let queue = self.context.source().queue();
            Error::caused_by(
                ErrorKind::Service,
                format_args!("the service of {queue:?} failed"),
                error,
            )
        })
    }

    fn start_first(
        &mut self,
        intake: &mut Intake,
        session: &mut Session,
        handlers: &mut Handlers,
        now: Instant,
    ) {
        let Some(starting) = session.start_first() else { return };
        self.asked_for = None;
        intake.started(starting.ticket, Suspicion::of(&starting.message), now);
        handlers.start(&mut self.service, starting);
    }

    fn note_unready(&self, intake: &mut Intake, holdings: &Holdings, now: Instant) -> Step {
        let was_paused = intake.is_paused();
        let step = intake.unready(holdings, now);
        if intake.is_paused() && !was_paused {
            self.context.registration.set(Activity::Paused);
            let queue = self.context.source().queue();
            tracing::warn!(queue, "the service is not ready; pausing");
        }
        step
    }

    fn holdings(
        &self,
        session: &mut Session,
        handlers: &Handlers,
        cx: &mut task::Context<'_>,
    ) -> Holdings {
        let first = session.first().map(|it| (Suspicion::of(it), hands_back_by_copy(it)));
        Holdings {
            first: first.map(|(suspicion, goes_back_by_copy)| First {
                suspicion,
                goes_back_by_copy,
                // Asking sends the acks that have gathered, so it is asked only where it matters.
                follows_unwritten_acks: suspicion != Suspicion::None
                    && session.poll_written(cx).is_pending(),
            }),
            waiting: session.waiting(),
            running: handlers.running(),
            unsettled: session.unsettled(),
            is_ordered: self.context.source().is_ordered(),
        }
    }
}
