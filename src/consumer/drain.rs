//! The drain of one consumer, top to bottom. Readiness is already false.

use std::{
    future::poll_fn,
    task::{self, Poll},
};

use tokio::time::Instant;
use tower_rabbitmq_layers::{
    Stack,
    driver::{Stage, reached},
};

use super::{
    Engine,
    admission::Admission,
    gathering::Gathering,
    session::Session,
    state::{
        intake::{Intake, Step},
        line::Selection,
    },
};
use crate::{transport::LastAcks, wire::QueueReport};

struct Drain<S> {
    /// The service, if it has never been called, and so has yet to say whether it is ordered.
    unasked: Option<Admission<S>>,
    gathering: Gathering,
    /// Whether the broker may have taken back a delivery whose handler was running.
    may_repeat: bool,
}

impl<S: Stack> Drain<S> {
    fn hand_back_what_waits(&mut self, session: &mut Session, cx: &mut task::Context<'_>) {
        if let Some(admission) = &mut self.unasked {
            // A service that fails is not ordered, and its failure no longer matters.
            let _ = admission.learn_whether_ordered(session, cx);
            self.unasked.take_if(|admission| admission.has_been_asked());
        }
        session.hand_back(Selection::Everyone);
    }

    /// A channel whose subscription the broker has ended still takes acks, so its session goes on.
    fn poll_session(
        &mut self,
        session: &mut Session,
        intake: &mut Intake,
        cx: &mut task::Context<'_>,
    ) {
        session.poll(intake, cx);
        while session.channel.is_open() && session.lost.take().is_some() {
            self.may_repeat = true;
            intake.cancelled();
            session.poll(intake, cx);
        }
    }
}

impl Engine {
    pub(super) async fn drain(mut self, unasked: Option<Admission<impl Stack>>) -> QueueReport {
        let start = Instant::now();
        let context = self.context.clone();
        // This consumer's own bound, if it has one, starts to count here.
        context.source().shutdown().trigger();

        let may_repeat = self.session.is_none() && self.handlers.running() > 0;
        let mut drain = Drain { unasked, gathering: Gathering::default(), may_repeat };

        // 1. Take no more.
        if let Some(session) = &mut self.session {
            session.requeued = 0;
            // Where not one return is allowed, its copies must not come here again before the close.
            let stays_subscribed =
                context.source().is_ordered() && !session.returns().are_used_up(0);
            if self.intake.drain(stays_subscribed) == Step::Cancel {
                session.cancel();
            }
        }

        // 2. Hand back what never started; let handlers finish, and carry out their outcomes.
        //    At the bound they are told to stop, and have the grace to answer.
        self.finish_before(Stage::GraceOver, &mut drain).await;

        // 3. Abort the rest. Their deliveries stay unsettled.
        let stranded = self.handlers.abandon();

        // 4. What was decided in time is still filed.
        let in_time = self.finish_before(Stage::Closing, &mut drain).await;

        // 5. Send the last acks and close the channel, which hands back all that is unsettled.
        let mut requeued = 0;
        let mut in_doubt = drain.may_repeat;
        if let Some(session) = self.session {
            requeued = session.requeued + session.unsettled().saturating_sub(stranded);
            in_doubt |= session.close().await == LastAcks::InDoubt;
        }

        context.metrics.drained(start.elapsed(), stranded);
        let report = QueueReport {
            queue: context.source().queue().to_owned(),
            finished: in_time && stranded == 0,
            requeued,
            stranded,
            in_doubt,
        };
        tracing::info!(
            queue = report.queue,
            report.finished,
            requeued,
            stranded,
            in_doubt,
            "drained"
        );
        report
    }

    async fn finish_before(&mut self, deadline: Stage, drain: &mut Drain<impl Stack>) -> bool {
        let deadline = reached(self.context.source().shutdown(), deadline);
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.poll_finish(drain, cx)) => true,
            () = deadline => false,
        }
    }

    fn poll_finish(
        &mut self,
        drain: &mut Drain<impl Stack>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let mut session = self.session.as_mut().filter(|session| session.channel.is_open());
        while let Some(finished) = self.handlers.poll_finished(cx) {
            if let Some(session) = &mut session {
                session.conclude(finished);
            }
        }
        let mut is_done = self.handlers.running() == 0;
        if let Some(session) = session {
            drain.poll_session(session, &mut self.intake, cx);
            // Until the cancel is answered, what went back could come straight here again.
            while !self.intake.is_cancelling() && session.waiting() > 0 {
                drain.hand_back_what_waits(session, cx);
                session.flush_together();
                drain.poll_session(session, &mut self.intake, cx);
            }
            if session.unflushed() > 0 && drain.gathering.poll_is_over(session, cx) {
                session.flush_together();
            }
            is_done &= !session.channel.is_open()
                || (session.forwarding() == 0 && !self.intake.is_cancelling());
        }
        let (waiting, unsettled) =
            self.session.as_ref().map_or((0, 0), |it| (it.waiting(), it.unsettled()));
        self.context.member.counts.set(waiting, self.handlers.running(), unsettled);
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }
}
