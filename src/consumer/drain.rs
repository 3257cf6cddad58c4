//! The drain of one consumer, top to bottom. Readiness is already false.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{self, Poll},
};

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tower_rabbitmq_layers::{
    Stack,
    driver::{Stage, reached},
};

use super::{
    Context,
    admission::Admission,
    gathering::Gathering,
    handlers::Handlers,
    session::Session,
    state::{
        intake::{Intake, Step},
        line::Selection,
    },
};
use crate::{transport::LastAcks, wire::QueueReport};

pub(super) struct Drain<S> {
    context: Arc<Context>,
    intake: Intake,
    handlers: Handlers,
    session: Option<Session>,
    /// The service, if it has never been asked for its readiness, and so has yet to say whether it is ordered.
    unasked: Option<Admission<S>>,
    gathering: Gathering,
    /// Whether the broker may have taken back a delivery whose handler was running.
    may_repeat: bool,
}

impl<S: Stack> Drain<S> {
    pub(super) fn new(
        context: Arc<Context>,
        intake: Intake,
        handlers: Handlers,
        session: Option<Session>,
        unasked: Option<Admission<S>>,
    ) -> Self {
        let may_repeat = session.is_none() && handlers.running() > 0;
        let gathering = Gathering::default();
        Self { context, intake, handlers, session, unasked, gathering, may_repeat }
    }

    /// `closing` is the close of a session that had ended just before.
    pub(super) async fn run(
        mut self,
        closing: Option<BoxFuture<'static, LastAcks>>,
    ) -> QueueReport {
        let start = Instant::now();
        let context = self.context.clone();
        // This consumer's own bound, if it has one, starts to count here.
        context.source().shutdown().trigger();

        // 1. Take no more.
        if let Some(session) = &mut self.session {
            // Where not one return is allowed, its copies must not come here again before the close.
            let stays_subscribed = session.keeps_order() && !session.returns().are_used_up(0);
            if self.intake.drain(stays_subscribed) == Step::Cancel {
                session.cancel();
            }
        }

        // 2. Hand back what never started; let handlers finish, and carry out their outcomes.
        //    At the bound they are told to stop, and have the grace to answer.
        self.finish_before(Stage::GraceOver).await;

        // 3. Abort the rest. Their deliveries stay unsettled.
        let stranded = self.handlers.abandon();

        // 4. What was decided in time is still filed.
        let in_time = self.finish_before(Stage::Closing).await;

        // 5. Send the last acks and close the subscription, which hands back all that is unsettled.
        let mut requeued = 0;
        let mut in_doubt = self.may_repeat;
        if let Some(session) = self.session {
            requeued =
                session.handed_back_in_the_drain() + session.unsettled().saturating_sub(stranded);
            in_doubt |= session.close().await == LastAcks::InDoubt;
        } else if let Some(closing) = closing {
            tokio::select! {
                biased;
                last_acks = closing => in_doubt |= last_acks == LastAcks::InDoubt,
                () = reached(context.source().shutdown(), Stage::Closed) => in_doubt = true,
            }
        }

        context.metrics.drained(start.elapsed(), stranded);
        let (queue, finished) = (context.control.queue.clone(), in_time && stranded == 0);
        let partition = context.options.partition.as_deref();
        tracing::info!(queue, partition, finished, requeued, stranded, in_doubt, "drained");
        QueueReport { queue, finished, requeued, stranded, in_doubt }
    }

    async fn finish_before(&mut self, deadline: Stage) -> bool {
        let deadline = reached(self.context.source().shutdown(), deadline);
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.poll_finish(cx)) => true,
            () = deadline => false,
        }
    }

    fn poll_finish(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        let Self { intake, handlers, unasked, gathering, may_repeat, .. } = self;
        let mut session = self.session.as_mut().filter(|session| session.is_open());
        while let Some(finished) = handlers.poll_finished(cx) {
            if let Some(session) = &mut session {
                session.conclude(finished);
            }
        }
        let mut is_done = handlers.running() == 0;
        if let Some(session) = session {
            *may_repeat |= poll_past_losses(session, intake, cx);
            // Until the cancel is answered, what went back could come straight here again.
            while !intake.is_cancelling() && session.waiting() > 0 {
                if let Some(admission) = unasked {
                    // A service that fails is not ordered, and its failure no longer matters.
                    let _ = admission.learn_whether_ordered(session, cx);
                    unasked.take_if(|admission| admission.has_been_asked());
                }
                session.hand_back(Selection::Everyone);
                session.flush_together();
                *may_repeat |= poll_past_losses(session, intake, cx);
            }
            if session.unflushed() > 0 && gathering.poll_is_over(session, cx) {
                session.flush_together();
            }
            is_done &= !session.is_open() || (session.forwarding() == 0 && !intake.is_cancelling());
        }
        // A handler may be waiting to learn that its delivery is lost.
        if let Some(closed) = self.session.as_mut().filter(|session| !session.is_open()) {
            closed.withdraw_running();
        }
        let tally = self.session.as_ref().map(Session::tally).unwrap_or_default();
        self.context.show_counts(self.handlers.running(), tally);
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// A channel whose subscription the broker has ended still takes acks, so its session goes on. Gives
/// whether that has happened.
fn poll_past_losses(
    session: &mut Session,
    intake: &mut Intake,
    cx: &mut task::Context<'_>,
) -> bool {
    let mut was_lost = false;
    session.poll(intake, cx);
    while session.is_open() && session.forget_loss() {
        was_lost = true;
        intake.cancelled();
        session.poll(intake, cx);
    }
    was_lost
}
