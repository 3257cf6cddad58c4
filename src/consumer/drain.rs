//! The drain of one consumer, top to bottom. Readiness is already false, and the service has been
//! dropped, which gave up its place in line at any shared limit.

use std::{
    future::poll_fn,
    task::{self, Poll},
    time::Duration,
};

use tokio::time::Instant;
use tower_rabbitmq_layers::driver::{Stage, reached};

use super::{
    Worker,
    state::{intake::Step, line::Selection},
    timer::Timer,
};
use crate::wire::QueueReport;

/// A quorum queue forgets a burst of acks that a close follows, so here they gather before they go.
const ACK_GATHERING: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Gathering {
    until: Option<Instant>,
    timer: Timer,
}

impl Gathering {
    /// The first poll starts a gathering, and so does the first after it is over.
    fn poll_is_over(&mut self, cx: &mut task::Context<'_>) -> bool {
        let until = self.until.unwrap_or_else(|| Instant::now() + ACK_GATHERING);
        let is_over = self.timer.poll_at(until, cx);
        self.until = (!is_over).then_some(until);
        is_over
    }
}

impl Worker {
    pub(super) async fn drain(mut self) -> QueueReport {
        let start = Instant::now();
        let context = self.context.clone();
        // This consumer's own bound, if it has one, starts to count from the shared trigger.
        context.source().shutdown().trigger();

        // 1. Take no more.
        if let Some(session) = &mut self.session {
            session.requeued = 0;
            if self.intake.drain(context.source().is_ordered()) == Step::Cancel {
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

        // 5. Send the last acks and close the channel, which hands back all that is unsettled.
        let mut requeued = 0;
        if let Some(session) = self.session {
            requeued = session.requeued + session.unsettled().saturating_sub(stranded);
            session.close().await;
        }

        context.metrics.drained(start.elapsed(), stranded);
        let report = QueueReport {
            queue: context.source().queue().to_owned(),
            finished: in_time && stranded == 0,
            requeued,
            stranded,
        };
        tracing::info!(queue = report.queue, report.finished, requeued, stranded, "drained");
        report
    }

    async fn finish_before(&mut self, deadline: Stage) -> bool {
        let deadline = reached(self.context.source().shutdown(), deadline);
        let mut gathering = Gathering::default();
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.poll_finish(&mut gathering, cx)) => true,
            () = deadline => false,
        }
    }

    fn poll_finish(&mut self, gathering: &mut Gathering, cx: &mut task::Context<'_>) -> Poll<()> {
        while let Some(finished) = self.handlers.poll_finished(cx) {
            if let Some(session) = self.session.as_mut().filter(|session| session.lost.is_none()) {
                session.conclude(finished);
            }
        }
        let mut is_done = self.handlers.running() == 0;
        if let Some(session) = self.session.as_mut().filter(|session| session.lost.is_none()) {
            session.poll(&mut self.intake, cx);
            // Until the cancel is answered, what went back could come straight here again.
            while !self.intake.is_cancelling() && session.waiting() > 0 {
                session.hand_back(Selection::Everyone);
                session.flush();
                session.poll(&mut self.intake, cx);
            }
            if session.unflushed() > 0 && gathering.poll_is_over(cx) {
                session.flush();
            }
            is_done &= session.lost.is_some()
                || (session.forwarding() == 0 && !self.intake.is_cancelling());
        }
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }
}
