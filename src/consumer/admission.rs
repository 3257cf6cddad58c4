//! Carries out the intake's steps, on the session and the service.
//!
//! The consumer holds a delivery, then asks `poll_ready`, then calls at once: one that was ready on
//! an empty queue would sit on a permit of a shared limit.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{self, Poll, ready},
};

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, Stack, catch_panic, driver::Driver, release_readiness};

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
        while self.may_admit(session) {
            let running = handlers.running().saturating_sub(resting);
            let was_ordered = self.context.source().is_ordered();
            // A stack tells the current message's source that it is ordered, so it gets one before any runs.
            let first_ever =
                if self.has_been_asked { None } else { session.first_message().cloned() };
            let holdings = session.holdings(running, handlers.orphans(), cx);
            let (first, step) = (holdings.first, intake.next(&holdings, now));
            if holdings.stuck > 0 {
                self.context.member.stuck.set_stalled(intake.is_stalled(&holdings));
            }
            if step == Step::Offer && first_ever.is_some() {
                self.asked_for = first_ever;
            }
            let step = match step {
                Step::Offer if self.poll_ready(cx)?.is_pending() => {
                    let step = intake.unready(&holdings, now);
                    let waiting = first.and_then(|first| session.message_of(&first));
                    self.asked_for = waiting.cloned().or(self.asked_for.take());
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
                Step::StartOver { prefetch } => session.end(too_heavy(prefetch)),
                Step::HandBack(selection) => {
                    self.learn_whether_ordered(session, cx)?;
                    // The intake chose this step for an unordered consumer, so it must choose again if that was wrong.
                    if self.context.source().is_ordered() == was_ordered {
                        session.hand_back(selection);
                    }
                }
                // Its subscription may now have to make sure that the queue has no other consumer.
                Step::Offer if self.context.source().is_ordered() != was_ordered => {}
                Step::Offer => {
                    let Some(it) = first.and_then(|first| session.start(first.tag)) else { break };
                    self.asked_for = None;
                    intake.started(it.ticket, &it.waiter, now);
                    handlers.start(
                        &mut self.service,
                        it.ticket,
                        &it.message,
                        it.waiter.arrived,
                        it.span,
                    );
                }
                Step::Wait(Some(until)) if self.timer.poll_at(until, cx) => {
                    admitted = Admitted::Something;
                    break;
                }
                Step::Wait(_) => break,
            }
            admitted = Admitted::Something;
        }
        self.note_pause(intake.pause());
        Ok(admitted)
    }

    fn may_admit(&self, session: &Session) -> bool {
        !self.context.source().shutdown().is_draining()
            && session.loss().is_none()
            && self.context.member.driver.refusal().is_none()
    }

    /// Has the next [idle](Self::while_idle) moment ask the stack for its readiness, so that it can say
    /// that it is ordered. By its first delivery, a second replica has already broken the order.
    pub(super) fn ask_before_any_delivery(&mut self) {
        self.asked_for = Some(Message::builder().source(self.context.source().clone()).build());
    }

    /// A stack says that it is ordered when it is asked for its readiness, or called. So if a hand-back
    /// that depends on this comes before the first call, the stack is asked on behalf of that message.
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

    /// Awaits `work`, and meanwhile passes on any permit that the service was in line for.
    pub(super) async fn while_idle<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            Err(failure) = poll_fn(|cx| self.poll_pass_on_permit(cx)) => Err(failure),
            done = work => Ok(done),
        }
    }

    pub(super) fn has_been_asked(&self) -> bool {
        self.has_been_asked
    }

    /// For when the delivery that the service is in line for has gone. tower has no way to leave
    /// that line, and a permit that is granted and never used would stop every other consumer of a
    /// shared limit. So it takes the permit, and spends it on a call that it drops unpolled.
    fn poll_pass_on_permit(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        if self.asked_for.is_some() {
            ready!(self.poll_ready(cx))?;
        }
        if let Some(gone) = self.asked_for.take() {
            release_readiness(&mut self.service, &gone);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.has_been_asked = true;
        let polled = catch_panic(|| match &self.asked_for {
            Some(message) => Driver::poll_ready_for(&mut self.service, message, cx),
            None => self.service.poll_ready(cx).map_err(Into::into),
        });
        polled.unwrap_or_else(|panic| Poll::Ready(Err(panic))).map_err(|error| {
            let queue = self.context.source().queue();
            Error::of_the_application(
                ErrorKind::Service,
                format_args!("the service of {queue:?} failed"),
                error,
            )
        })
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
