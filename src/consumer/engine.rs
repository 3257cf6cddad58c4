//! A consumer's life: it subscribes, feeds the stack, and subscribes again whenever that ends, until the
//! shutdown or a failure. Then it drains.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{self, Poll},
};

use futures_util::future::{BoxFuture, select};
use tokio::time::{Instant, sleep};
use tower_rabbitmq_layers::{Stack, Verdict};

use super::{
    Consumer, Context,
    admission::{Admission, Admitted},
    control::Tally,
    depths::measure_depths,
    drain::Drain,
    gathering::Gathering,
    handlers::Handlers,
    idle::stop_when_idle,
    session::Session,
    settle::zero_failure_counters,
    state::intake::Intake,
    subscription::Subscriber,
};
use crate::{
    backoff::Backoff,
    broker::registry::Activity,
    transport::LastAcks,
    wire::{Error, ErrorKind, Obstacle, Report, Reports, Result, said::Said},
};

/// The intake and the handlers outlive sessions.
struct Engine {
    context: Arc<Context>,
    subscriber: Arc<dyn Subscriber>,
    intake: Intake,
    handlers: Handlers,
    session: Option<Session>,
    /// The close of the session before, which a drain must see through.
    closing: Option<BoxFuture<'static, LastAcks>>,
    paused_acks: Gathering,
    /// How many it has begun.
    sessions: u64,
}

/// How one attempt to subscribe and consume came to its end.
struct Ended {
    cause: Error,
    was_subscribed: bool,
    was_planned: bool,
}

pub(super) async fn run(
    consumer: Consumer,
    prepared: Result<()>,
    stack: impl Stack,
) -> Result<Report> {
    let Consumer { broker, options, subscriber, registration, mut membership, _expected } =
        consumer;
    let context = Context::begin(broker, options, registration, &mut membership);
    zero_failure_counters(&context);
    let _hold = context.source().shutdown().hold();
    let engine = Engine::new(context, subscriber);
    let result = engine.serve_and_drain(prepared, stack).await;
    membership.end(result.clone());
    result
}

impl Engine {
    fn new(context: Arc<Context>, subscriber: Arc<dyn Subscriber>) -> Self {
        let options = &context.options;
        Self {
            intake: Intake::new(
                context.source().prefetch(),
                options.pause_after,
                options.longest_wait,
            ),
            handlers: Handlers::new(context.clone()),
            context,
            subscriber,
            session: None,
            closing: None,
            paused_acks: Gathering::default(),
            sessions: 0,
        }
    }

    async fn serve_and_drain(mut self, prepared: Result<()>, stack: impl Stack) -> Result<Report> {
        let context = self.context.clone();
        let mut admission = Admission::new(context.clone(), stack);
        if context.options.may_keep_order {
            admission.ask_before_any_delivery();
        }
        let mut reports = Reports::default();
        tokio::select! {
            biased;
            () = context.source().shutdown().draining() => {}
            Err(failure) = async { prepared?; self.serve(&mut admission).await } => {
                self.note_failure(&failure);
                reports.add(Err(failure));
            }
            never = stop_when_idle(&context) => match never {},
            never = measure_depths(&context) => match never {},
        }
        // Dropping the service gives up its place in line at any shared limit.
        let unasked = Some(admission).filter(|admission| !admission.has_been_asked());
        let Self { intake, handlers, session, closing, .. } = self;
        reports.add(Ok(Drain::new(context, intake, handlers, session, unasked)
            .run(closing)
            .await
            .into()));
        reports.into_result()
    }

    fn note_failure(&self, failure: &Error) {
        let context = &self.context;
        tracing::error!(queue = context.source().scope(), %failure, "the consumer failed");
        context.set_activity(Activity::Failed(failure.clone()));
        // Whoever adds a consumer to a running service is told if it cannot start.
        if self.subscriber.note_failure(context, failure) && !context.is_being_added() {
            context.broker.shutdown().trigger();
        }
    }

    /// Returns only when the consumer cannot go on. It is safe to drop at any await.
    async fn serve(&mut self, admission: &mut Admission<impl Stack>) -> Result<Infallible> {
        let mut backoff = Backoff::new();
        let mut has_subscribed = false;
        loop {
            let since = Instant::now();
            let ended = self.run_session(admission, has_subscribed).await?;
            // One that has stood by has started too, and must outlast a queue that is made again.
            let activity = self.context.member.registration.activity();
            has_subscribed |=
                ended.was_subscribed || matches!(activity, Some(Activity::Subscribed));
            if self.is_hopeless(&ended, has_subscribed) {
                let queue = self.context.source().queue();
                return Err(ended.cause.context(format_args!("cannot consume {queue:?}")));
            }
            self.context.note_lost(ended.cause, has_subscribed);
            admission.forget_pause();
            if ended.was_planned {
                backoff = Backoff::new();
            } else if ended.was_subscribed {
                backoff.reset_if_stable(since.elapsed());
            }
            admission.while_idle(sleep(backoff.next())).await?;
        }
    }

    fn is_hopeless(
        &self,
        Ended { cause, was_subscribed, .. }: &Ended,
        has_subscribed: bool,
    ) -> bool {
        // At start-up a missing queue is a mistake. Later it is being made again.
        let is_missing_at_start =
            !has_subscribed && cause.kind() == ErrorKind::NotFound && !cause.is_of_a_dead_node();
        // The exclusive consumer or the lock that is in the way may be our own, on a connection that
        // the broker still takes to be alive.
        let is_taken =
            cause.said() == Some(&Said::InExclusiveUse) || cause.obstacle() == Some(Obstacle::Lock);
        let awaits_its_turn = has_subscribed && is_taken;
        let is_one_too_many =
            cause.obstacle() == Some(Obstacle::NoChannel) && self.context.is_being_added();
        is_missing_at_start
            || is_one_too_many
            || (cause.is_permanent() && !was_subscribed && !awaits_its_turn)
    }

    /// Fails only if the consumer cannot go on.
    async fn run_session(
        &mut self,
        admission: &mut Admission<impl Stack>,
        has_subscribed: bool,
    ) -> Result<Ended> {
        let opening = self.subscriber.open(&self.context, has_subscribed);
        let opened = tokio::select! {
            biased;
            opened = admission.while_idle(opening) => opened?,
            never = self.handlers.watch_orphans() => match never {},
        };
        let subscription = match opened {
            Ok(subscription) => subscription,
            Err(cause) => return Ok(Ended { cause, was_subscribed: false, was_planned: false }),
        };
        self.intake.new_channel();
        self.session = Some(Session::new(self.context.clone(), self.sessions, subscription));
        self.sessions += 1;
        let ended = poll_fn(|cx| self.poll_session(admission, cx)).await?;

        self.context.show_counts(self.handlers.running(), Tally::default());
        if let Some(session) = &mut self.session {
            self.handlers.note_orphans(session.running());
            if session.closes_after_its_handlers() {
                session.withdraw();
                session.cancel();
                let lingering = poll_fn(|cx| session.poll_linger(cx));
                admission.while_idle(select(pin!(self.handlers.all_finished()), lingering)).await?;
            }
        }
        if let Some(session) = self.session.take() {
            admission.while_idle(self.closing.insert(session.close())).await?;
            self.closing = None;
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
        loop {
            if let Some(why) = context.member.driver.refusal() {
                let queue = context.source().queue();
                return Poll::Ready(Err(Error::invalid(format_args!(
                    "cannot run the stack of {queue:?}: {why}"
                ))));
            }
            while let Some(finished) = handlers.poll_finished(cx) {
                intake.finished(finished.ticket, finished.outcome.verdict() == Verdict::Ack);
                session.conclude(finished);
            }
            session.poll(intake, cx);
            if let Some(failure) = session.take_failure() {
                return Poll::Ready(Err(failure));
            }
            // The shutdown may begin during this poll, and the session is then the drain's to end.
            let is_draining = || context.source().shutdown().is_draining();
            let was_planned = session.has_retired(handlers.running()) && !is_draining();
            if was_planned {
                session.end(Error::connection("the connection is being replaced, for a new login"));
            }
            if let Some(cause) = session.loss().cloned() {
                let was_subscribed = session.has_subscribed();
                return Poll::Ready(Ok(Ended { cause, was_subscribed, was_planned }));
            }
            if admission.poll(intake, session, handlers, cx)? == Admitted::Nothing {
                // What went back before the drain's cancel would come straight here again.
                if is_draining() {
                    return Poll::Pending;
                }
                // A drain learns from the answer to its cancel that the queue has taken its acks. A paused
                // consumer has cancelled already, so it paces its acks as a drain would afterwards.
                if !context.source().is_paused()
                    || (session.unflushed() > 0 && paused_acks.poll_is_over(session, cx))
                {
                    session.flush();
                }
                handlers.show_orphans(session.waiting() > 0);
                context.show_counts(handlers.running(), session.tally());
                return Poll::Pending;
            }
        }
    }
}
