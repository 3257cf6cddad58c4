//! The running phase: subscribe, feed the service, and subscribe again whenever the channel is lost.

use std::{
    convert::Infallible,
    future::poll_fn,
    task::{self, Poll},
};

use tokio::time::{Instant, sleep};
use tower_rabbitmq_layers::{Stack, Verdict};

use super::{
    Context, Engine,
    admission::{Admission, Admitted},
    session::Session,
};
use crate::{
    backoff::Backoff,
    broker::registry::Activity,
    link::Event,
    wire::{Error, ErrorKind, Obstacle, Result},
};

/// How one attempt to subscribe and consume came to its end.
struct Ended {
    cause: Error,
    was_subscribed: bool,
}

impl Engine {
    /// Returns only when the consumer cannot go on. It is safe to drop at any await.
    pub(super) async fn serve(
        &mut self,
        admission: &mut Admission<impl Stack>,
    ) -> Result<Infallible> {
        let mut backoff = Backoff::new();
        let mut has_subscribed = false;
        loop {
            let since = Instant::now();
            let Ended { cause, was_subscribed } =
                self.run_session(admission, has_subscribed).await?;

            has_subscribed |= was_subscribed;
            // At start-up a missing queue is a mistake. Later it is being made again, or its node is down.
            let is_missing_at_start = !has_subscribed && cause.kind() == ErrorKind::NotFound;
            // The one that is in the way may be our own, on a connection that the broker thinks alive.
            let awaits_its_turn = has_subscribed && cause.is_exclusive_use();
            let is_one_too_many =
                cause.obstacle() == Some(Obstacle::NoChannel) && self.context.is_being_added();
            if is_missing_at_start
                || is_one_too_many
                || (cause.is_permanent() && !was_subscribed && !awaits_its_turn)
            {
                let queue = self.context.source().queue();
                return Err(cause.context(format_args!("cannot consume {queue:?}")));
            }
            self.context.note_lost(cause, has_subscribed);
            admission.forget_pause();
            if was_subscribed {
                backoff.reset_if_stable(since.elapsed());
            }
            between_sessions(admission, sleep(backoff.next())).await?;
        }
    }

    /// Fails only if the service does.
    async fn run_session(
        &mut self,
        admission: &mut Admission<impl Stack>,
        has_subscribed: bool,
    ) -> Result<Ended> {
        let opening = self.context.open_channel(has_subscribed);
        let channel = match between_sessions(admission, opening).await? {
            Ok(channel) => channel,
            Err(cause) => return Ok(Ended { cause, was_subscribed: false }),
        };
        self.intake.new_channel();
        self.session = Some(Session::new(self.context.clone(), self.sessions, channel));
        self.sessions += 1;
        let ended = poll_fn(|cx| self.poll_session(admission, cx)).await?;
        self.context.member.counts.set(0, self.handlers.running(), 0);
        if let Some(session) = self.session.take() {
            between_sessions(admission, session.close()).await?;
        }
        Ok(ended)
    }

    fn poll_session(
        &mut self,
        admission: &mut Admission<impl Stack>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Ended>> {
        let Self { session: Some(session), context, handlers, intake, paused_acks, .. } = self
        else {
            return Poll::Pending;
        };
        let mut started = 0;
        loop {
            while let Some(finished) = handlers.poll_finished(cx) {
                intake.finished(finished.ticket, finished.outcome.verdict() == Verdict::Ack);
                session.conclude(finished);
            }
            session.poll(intake, cx);
            if let Some(cause) = session.lost.clone() {
                return Poll::Ready(Ok(Ended { cause, was_subscribed: session.has_subscribed }));
            }
            let running_before = handlers.running();
            let admitted = admission.poll(intake, session, handlers, cx)?;
            started += handlers.running() - running_before;
            if admitted == Admitted::Nothing {
                if started > 1 {
                    // tokio runs a woken task next, which would send an ack after each handler. A
                    // task that wakes itself goes behind them all, and quick ones share an ack.
                    cx.waker().wake_by_ref();
                }
                // A pause has used up the cancel, so a stop that follows cannot wait for these acks.
                if !context.source().is_paused()
                    || (session.unflushed() > 0 && paused_acks.poll_is_over(session, cx))
                {
                    session.flush();
                }
                context.member.counts.set(
                    session.waiting(),
                    handlers.running(),
                    session.unsettled(),
                );
                return Poll::Pending;
            }
        }
    }
}

/// Awaits `work`, and meanwhile passes on any permit that the service was in line for.
pub(super) async fn between_sessions<T>(
    admission: &mut Admission<impl Stack>,
    work: impl Future<Output = T>,
) -> Result<T> {
    tokio::select! {
        biased;
        Err(failure) = poll_fn(|cx| admission.poll_pass_on_permit(cx)) => Err(failure),
        done = work => Ok(done),
    }
}

impl Context {
    pub(super) fn note_lost(&self, cause: Error, has_subscribed: bool) {
        let queue = self.source().queue().to_owned();
        if has_subscribed
            && !matches!(
                self.set_activity(Activity::Resubscribing(cause.clone())),
                Some(Activity::Resubscribing(_))
            )
        {
            self.broker.announcer().announce(Event::SubscriptionLost { queue, cause });
        } else {
            tracing::warn!(queue, %cause, "not subscribed yet");
        }
    }
}
