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
    state::intake::{Intake, Pause, Step},
    timer::Timer,
};
use crate::{
    broker::registry::Activity,
    telemetry::PauseReason,
    wire::{Error, ErrorKind, Result},
};

pub(super) struct Admission<S> {
    context: Arc<Context>,
    service: S,
    /// The delivery that the service was last unready for. It is still in line on that one's behalf.
    asked_for: Option<Message>,
    has_been_asked: bool,
    timer: Timer,
    noted_pause: Option<Pause>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admitted {
    /// Something was started, sent or handed back, so the session and the handlers need another poll.
    Something,
    Nothing,
}

impl<S: Stack> Admission<S> {
    pub(super) fn new(context: Arc<Context>, service: S) -> Self {
        Self {
            context,
            service,
            asked_for: None,
            has_been_asked: false,
            timer: Timer::default(),
            noted_pause: None,
        }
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
        let resting = self.context.member.driver.poll_resting(cx);
        intake.set_paused(self.context.source().is_paused());
        intake.set_prefetch(self.context.source().prefetch());
        while !self.context.source().shutdown().is_draining() && session.lost.is_none() {
            let holdings = session.holdings(handlers.running().saturating_sub(resting), cx);
            let step = intake.next(&holdings, now);
            if holdings.stuck > 0 {
                self.context.member.stuck.set_stalled(intake.is_stalled(&holdings));
            }
            let step = match step {
                Step::Offer if self.poll_ready(cx)?.is_pending() => {
                    let step = intake.unready(&holdings, now);
                    self.asked_for = session.first().cloned().or(self.asked_for.take());
                    step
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
                Step::StartOver { prefetch } => session.lost = Some(too_heavy(prefetch)),
                Step::HandBack(selection) => {
                    let was_ordered = self.context.source().is_ordered();
                    self.learn_whether_ordered(session, cx)?;
                    // Otherwise the intake must think again.
                    if self.context.source().is_ordered() == was_ordered {
                        session.hand_back(selection);
                    }
                }
                Step::Offer => self.start_first(intake, session, handlers, now),
                Step::Wait(Some(until)) if self.timer.poll_at(until, cx) => {
                    admitted = Admitted::Something;
                    break;
                }
                Step::Wait(_) => break,
            }
            admitted = Admitted::Something;
        }
        // One that comes up paused has done all that it was asked to.
        session.has_subscribed |= intake.pause() == Some(Pause::ByUser);
        self.note_pause(intake.pause());
        Ok(admitted)
    }

    /// A stack says that it is ordered only when it is called. So if a hand-back that depends on this
    /// comes before the first call, the stack gets one that is dropped unpolled.
    pub(super) fn learn_whether_ordered(
        &mut self,
        session: &Session,
        cx: &mut task::Context<'_>,
    ) -> Result<()> {
        if !self.has_been_asked
            && let Some(message) = session.at_risk_of_losing_its_place()
        {
            self.asked_for = Some(message.clone());
            let _ = self.poll_pass_on_permit(cx)?;
        }
        Ok(())
    }

    /// The service once it is ready for `message`, for a caller that keeps a line of its own.
    pub(super) fn poll_ready_for(
        &mut self,
        message: &Message,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<&mut S>> {
        if self.poll_ready(cx)?.is_pending() {
            self.asked_for = Some(message.clone());
            return Poll::Pending;
        }
        self.asked_for = None;
        Poll::Ready(Ok(&mut self.service))
    }

    pub(super) fn has_been_asked(&self) -> bool {
        self.has_been_asked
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
        self.has_been_asked = true;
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
        intake.started(starting.ticket, &starting.waiter, now);
        handlers.start(&mut self.service, starting.ticket, &starting.message, starting.span);
    }

    fn note_pause(&mut self, pause: Option<Pause>) {
        self.context.metrics.set_paused(PauseReason::Unready, pause == Some(Pause::Unready));
        self.context.metrics.set_paused(PauseReason::User, pause == Some(Pause::ByUser));
        if std::mem::replace(&mut self.noted_pause, pause) == pause {
            return;
        }
        let queue = self.context.source().queue();
        match pause {
            Some(Pause::Unready) => {
                self.context.set_activity(Activity::Paused);
                tracing::warn!(queue, "the service is not ready; pausing");
            }
            Some(Pause::ByUser) => {
                self.context.note_subscribed();
                tracing::info!(queue, "paused");
            }
            None => self.context.member.registration.resume(),
        }
    }

    /// Health now tells of the lost channel, so a pause must be noted again on the next one.
    pub(super) fn forget_pause(&mut self) {
        self.noted_pause = None;
    }
}

fn too_heavy(prefetch: u16) -> Error {
    Error::connection(format_args!(
        "starting over with a prefetch of {prefetch}, since large messages keep coming back and may be \
         exhausting the memory"
    ))
}
