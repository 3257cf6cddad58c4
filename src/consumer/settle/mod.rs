//! Carries out a plan. The one rule: a delivery is acked only after all that its plan publishes has
//! been confirmed. Any other end keeps it or hands it back, unless the user has chosen a reject.

mod copy;
mod hold;
mod on_stream;
mod reply;
mod rungs;
mod send;

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep, timeout_at};
use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Outgoing, PublishError, PublishErrorKind, Verdict,
    driver::{Plan, Purpose, Republish, Stage, Then, reached, send_once},
    format::{
        delay, epoch_millis,
        limits::{LONG_WAIT, LONGEST_WAIT},
        names, now,
    },
    settle::Settlement,
};

pub use self::on_stream::{OnFailure, Stopped};
use self::send::{SendError, leads_back, note_failed_publish, note_unsent, send};
pub(super) use self::{
    hold::StuckTracker,
    on_stream::{is_on_a_stream, offset_of},
    rungs::{Rungs, make_rung},
    send::{Copying, zero_failure_counters},
};
use super::{
    Context,
    state::{
        remedy::{self, CopyFailure, CopyRemedy, History, PublishRemedy},
        returns::Returns,
        suspects::is_suspect,
    },
};
use crate::{
    backoff::Backoff,
    telemetry::{Disposition, log_copy, log_copy_in_place},
    transport::{Acknowledgement, overdue},
    wire::Error,
};

/// How a delivery ends: for the broker, for the layers, and in the metrics.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub(super) acknowledgement: Acknowledgement,
    pub(super) settlement: Settlement,
    pub(super) disposition: Disposition,
}

impl Ending {
    pub(super) const ACKED: Self = Self {
        acknowledgement: Acknowledgement::Ack,
        settlement: Settlement::Acked,
        disposition: Disposition::Acked,
    };
    pub(super) const REQUEUED: Self = Self {
        acknowledgement: Acknowledgement::Requeue,
        settlement: Settlement::HandedBack,
        disposition: Disposition::Requeued,
    };
    const REJECTED: Self = Self {
        acknowledgement: Acknowledgement::Reject,
        settlement: Settlement::Forwarded,
        disposition: Disposition::Rejected,
    };

    fn after(confirmed: &Republish) -> Self {
        let settlement = match confirmed.purpose {
            Purpose::Requeue => Settlement::HandedBack,
            _ => Settlement::Forwarded,
        };
        Self { settlement, disposition: Disposition::of(confirmed), ..Self::ACKED }
    }
}

/// How a [`Forward`] came out.
pub(super) enum Forwarded {
    Ended(Ending),
    /// Its own queue refused the copy, or is a stream, so the delivery stays open, to run as `rerun`.
    Kept {
        rerun: Message,
        /// What the run before counts as, if there was one.
        counts_as: Option<Disposition>,
        hold: StuckTracker,
    },
    /// It has failed for good, and that stops the reader of its stream.
    Stopped(Error),
}

/// Why a plan did not reach its ack.
enum Halt {
    HandBack,
    RunInPlace,
    Stop(Error),
    /// A copy at the back of its queue has taken its place.
    Replaced(Ending),
    /// It has failed after all, and this is the plan for that.
    Replan(Box<Plan>),
}

/// What decides how a delivery from a queue may go back to it.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) arrived: Instant,
    pub(super) returns: Returns,
    /// How often the broker has had this very copy back.
    pub(super) returns_so_far: u32,
    pub(super) keeps_order: bool,
}

/// The settling of one delivery, where that takes time. Its rare steps are boxed, since every forward would
/// otherwise allocate and move their room.
pub(super) struct Forward {
    context: Arc<Context>,
    message: Message,
    hold: StuckTracker,
    standing: Standing,
    /// When a fresh copy in its own queue replaces it, if its destination still takes nothing.
    replace_at: Option<Instant>,
    /// The end of the wait that the handler asked for, which that copy must keep.
    due: Option<SystemTime>,
}

impl Forward {
    pub(super) fn new(
        context: Arc<Context>,
        message: Message,
        hold: StuckTracker,
        standing: Standing,
    ) -> Self {
        // At the consumer timeout the broker would take back all that the channel holds, and count a return.
        let longest_hold = context.options.longest_wait.saturating_mul(3) / 2;
        let may_be_replaced = !standing.keeps_order && standing.returns != Returns::Harmless;
        let replace_at = standing.arrived.checked_add(longest_hold).filter(|_| may_be_replaced);
        Self { context, message, hold, standing, replace_at, due: None }
    }

    pub(super) async fn carry_out(mut self, mut plan: Plan) -> Forwarded {
        loop {
            match self.try_plan(&mut plan).await {
                Ok(ending) | Err(Halt::Replaced(ending)) => return Forwarded::Ended(ending),
                Err(Halt::Replan(next)) => plan = *next,
                Err(Halt::RunInPlace) => return self.run_in_place(&plan),
                Err(Halt::Stop(failure)) => return Forwarded::Stopped(failure),
                Err(Halt::HandBack) if self.goes_to_the_back() => break,
                Err(Halt::HandBack) => return Forwarded::Ended(Ending::REQUEUED),
            }
        }
        // Its work before the ack may hold a claim, which the copy is about to need.
        drop(plan);
        match Box::pin(self.hand_back_by_copy(fresh_copy())).await {
            Ok(ending) => Forwarded::Ended(ending),
            Err(_) => {
                let requeue = Plan::of(Outcome::requeue(), &self.message);
                self.run_in_place(&requeue)
            }
        }
    }

    pub(super) async fn hand_back_unrun(mut self) -> Forwarded {
        // Only a run clears a suspect.
        let is_suspect = is_suspect(self.message.delivery_count(), 0);
        let copy = if is_suspect { self.counted_copy() } else { fresh_copy() };
        let copied = self.hand_back_by_copy(copy).await;
        self.end_unrun(copied)
    }

    fn counted_copy(&self) -> Outcome {
        fresh_copy()
            .with_header(names::RETURNS, i64::from(self.message.delivery_count()))
            .with_header(names::RETURNED_TO, self.message.source().queue())
    }

    /// Has a copy take its place and carry its count of returns on.
    pub(super) async fn replace(mut self) -> Forwarded {
        let counted = self.counted_copy();
        let mut copied = self.hand_back_by_copy(counted.clone()).await;
        // A queue fills up while its consumer keeps crashing, and a rung holds the copy until there is room.
        if matches!(copied, Err(CopyFailure::Publish(PublishErrorKind::Nacked)))
            && !self.context.side.is_temporary
        {
            copied = self
                .hand_back_by_copy(counted.with_destination(Destination::Rung(LONG_WAIT)))
                .await;
        }
        self.end_unrun(copied)
    }

    fn end_unrun(self, copied: Result<Ending, CopyFailure>) -> Forwarded {
        match copied {
            Ok(ending) => Forwarded::Ended(ending),
            Err(_) => Forwarded::Kept { rerun: self.message, counts_as: None, hold: self.hold },
        }
    }

    async fn try_plan(&mut self, plan: &mut Plan) -> Result<Ending, Halt> {
        if let Then::Republish(copy) = plan.then()
            && copy.purpose.sets_aside()
            && leads_back(&self.context, &self.message, &copy.destination)
        {
            forget_destination(plan, &self.message);
        }
        if is_on_a_stream(&self.context, &self.message) {
            Box::pin(on_stream::keep_out_of_the_stream(&self.context, &self.message, plan)).await?;
        }
        if *plan.then() == Then::HandBack {
            pause(&self.message, plan.wait(), Stage::Draining).await?;
            return Err(Halt::HandBack);
        }
        // What arose outside the order layer, as in a commit or a timeout, must not cost a place by a copy.
        if self.message.source().is_ordered()
            && matches!(plan.outcome().verdict(), Verdict::Retry | Verdict::Defer)
            && !plan.is_early()
            && let Some(wait) = plan.wait_in_place()
        {
            pause(&self.message, wait, Stage::Draining).await?;
            return Err(Halt::RunInPlace);
        }
        if self.context.side.is_temporary
            && matches!(
                plan.then(),
                Then::Republish(Republish { destination: Destination::Rung(_), .. })
            )
        {
            plan.wait_here(&self.message, self.context.options.longest_wait);
            // A message that counts as stuck takes no slot from the others.
            if plan.wait() >= LONG_WAIT {
                let cause = SendError::NoSafeRung(Error::invalid("a temporary queue has no rungs"));
                self.note_held(&Destination::Source, &cause, plan.wait());
            }
        }
        self.due = plan.asked_wait().map(|wait| now() + wait.min(LONGEST_WAIT));
        self.wait(plan).await?;
        self.publish_all(plan).await?;
        let ending = self.republish(plan).await?;
        let work = self.message.source().watch("the work before an ack", plan.before_ack());
        work.await.map_err(|error| {
            Halt::Replan(Box::new(Plan::after_failed_work(error, &self.message)))
        })?;
        Ok(ending)
    }

    async fn publish_all(&mut self, plan: &Plan) -> Result<(), Halt> {
        for outgoing in plan.publishes() {
            Box::pin(self.publish(outgoing, plan.outcome().verdict())).await?;
        }
        Ok(())
    }

    async fn publish(&mut self, outgoing: &Outgoing, verdict: Verdict) -> Result<(), Halt> {
        let mut backoff = Backoff::new();
        self.hold.trying();
        let (publisher, destination) = (self.context.broker.publisher(), destination_of(outgoing));
        loop {
            let deadline = self.context.broker.outbound().deadline();
            let sending = pin!(send_once(outgoing, reply::send(&publisher, outgoing.clone())));
            let note =
                |context: &_, message: &_, cause| note_failed_publish(context, message, &cause);
            let Err(cause) = self.await_confirm_past(deadline, sending, &destination, note).await?
            else {
                break;
            };
            note_failed_publish(&self.context, &self.message, &cause);
            let (tried_for, stuck) =
                (self.hold.tried_for(), self.context.member.stuck.count_from(0));
            match remedy::for_publish(outgoing, cause.kind(), verdict, tried_for, stuck) {
                PublishRemedy::HoldAside => {
                    self.note_held(&destination, &cause.into(), Duration::MAX);
                    Box::pin(self.hold_on(backoff.next())).await?;
                }
                PublishRemedy::Hold => {
                    self.note_held(&destination, &cause.into(), Duration::ZERO);
                    Box::pin(self.hold_on(backoff.next())).await?;
                }
                PublishRemedy::DeadLetter => {
                    self.hold.succeeded();
                    return Err(Halt::Replan(Box::new(unpublished(cause, &self.message))));
                }
                PublishRemedy::Skip => break,
            }
        }
        self.hold.succeeded();
        Ok(())
    }

    /// Sends the plan's copy, if it has one.
    async fn republish(&mut self, plan: &mut Plan) -> Result<Ending, Halt> {
        let mut backoff = Backoff::new();
        self.hold.trying();
        while let Then::Republish(copy) = plan.then() {
            if self.context.side.is_rejected(&copy.destination) {
                send::note_rejected(&self.context, &self.message);
                log_copy(&self.message, plan);
                return Ok(Ending { disposition: Disposition::of(copy), ..Ending::REJECTED });
            }
            let Err(error) = self.send_copy(plan, copy).await? else {
                self.hold.succeeded();
                log_copy(&self.message, plan);
                return Ok(Ending::after(copy));
            };
            note_unsent(&self.context, &self.message, plan, copy, &error);
            let destination = copy.destination.clone();
            match remedy::for_copy(error.failure(), plan, self.history()) {
                CopyRemedy::WaitHere => {
                    // A redelivery may have no return left, so a fresh copy does its waiting.
                    let has_come_back = plan.is_early() && self.message.redelivered();
                    let longest_hold = if has_come_back {
                        Duration::ZERO
                    } else {
                        self.context.options.longest_wait
                    };
                    plan.wait_here(&self.message, longest_hold);
                    self.note_held(&destination, &error, plan.wait());
                    self.wait(plan).await?;
                }
                CopyRemedy::Requeue => {
                    self.note_held(&destination, &error, Duration::ZERO);
                    pause(&self.message, Plan::REQUEUE_PAUSE, Stage::Draining).await?;
                    return Err(Halt::HandBack);
                }
                CopyRemedy::RunInPlace => {
                    send::note_run_in_place(&self.context, &error);
                    self.note_held(&destination, &error, Duration::ZERO);
                    // With no trip through the queue, nothing else keeps it from spinning.
                    let wait = if plan.wait().is_zero() { plan.wait_in_place() } else { None };
                    pause(&self.message, wait.unwrap_or_default(), Stage::Draining).await?;
                    return Err(Halt::RunInPlace);
                }
                CopyRemedy::Reject => {
                    let id = self.message.envelope().id();
                    tracing::warn!(id, "rejected a message that is too large to copy");
                    return Ok(Ending::REJECTED);
                }
                CopyRemedy::Hold => {
                    self.note_held(&destination, &error, Duration::ZERO);
                    Box::pin(self.hold_on(backoff.next())).await?;
                }
                CopyRemedy::DeadLetter => {
                    return Err(Halt::Replan(Box::new(Plan::of(
                        no_room_to_count(),
                        &self.message,
                    ))));
                }
            }
        }
        Ok(Ending::ACKED)
    }

    async fn send_copy(
        &mut self,
        plan: &Plan,
        copy: &Republish,
    ) -> Result<Result<(), SendError>, Halt> {
        let (context, message) = (self.context.clone(), self.message.clone());
        let note = |context: &_, message: &_, cause| {
            note_unsent(context, message, plan, copy, &SendError::Publish(cause));
        };
        let (destination, deadline) = (&copy.destination, context.broker.outbound().deadline());
        let sending = pin!(send::send_first(&context, &message, plan, copy));
        match self.await_confirm_past(deadline, sending, destination, note).await? {
            Err(miss) if miss.is_of_something_missing() => {
                // On a slow link, this first answer may have taken long.
                self.note_held(destination, &miss, Duration::ZERO);
                let mut sending =
                    Box::pin(send::mend_and_send(&context, &message, plan, copy, miss));
                self.await_confirm_past(deadline, sending.as_mut(), destination, note).await
            }
            sent => Ok(sent),
        }
    }

    /// Awaits a publish past its confirm timeout, while the delivery shows as stuck. On a link that is
    /// only slow, a second copy would come later still, and both would arrive.
    async fn await_confirm_past<T>(
        &mut self,
        deadline: Instant,
        mut sending: Pin<&mut impl Future<Output = T>>,
        destination: &Destination,
        note_overdue: impl Fn(&Context, &Message, PublishError),
    ) -> Result<T, Halt> {
        let patience = self.context.broker.outbound().confirm_timeout();
        if let Ok(answer) = timeout_at(deadline, &mut sending).await {
            return Ok(answer);
        }
        // A replacement would go to the very queue that does not answer, and both might arrive.
        if *destination == Destination::Source {
            self.replace_at = None;
        }
        loop {
            note_overdue(&self.context, &self.message, overdue());
            self.note_held(destination, &overdue().into(), Duration::ZERO);
            tokio::select! {
                biased;
                answer = &mut sending => return Ok(answer),
                held = Box::pin(self.hold_on(patience)) => held?,
            }
        }
    }

    /// Pauses before the next try. Before the consumer timeout it tries once to go back as a fresh copy.
    async fn hold_on(&mut self, wait: Duration) -> Result<(), Halt> {
        let until_replaced = self.replace_at.map(|at| at.saturating_duration_since(Instant::now()));
        pause(&self.message, until_replaced.map_or(wait, |left| left.min(wait)), Stage::Draining)
            .await?;
        let replacement = match self.due.filter(|due| *due > now()) {
            Some(due) => fresh_copy()
                .with_header(names::NOT_BEFORE, epoch_millis(due))
                .with_header(names::DUE_ON, self.message.source().queue()),
            None => fresh_copy(),
        };
        let plan = Plan::of(replacement, &self.message);
        if self.replace_at.take_if(|at| *at <= Instant::now()).is_some()
            && let Then::Republish(copy) = plan.then()
            && let sending = send(&self.context, &self.message, &plan, copy)
            && let Ok(Ok(())) = timeout_at(self.context.broker.outbound().deadline(), sending).await
        {
            return Err(Halt::Replaced(Ending::after(copy)));
        }
        Ok(())
    }

    fn run_in_place(self, plan: &Plan) -> Forwarded {
        log_copy_in_place(&self.message, plan);
        let mut rerun = self.message;
        plan.prepare_rerun(&mut rerun);
        Forwarded::Kept {
            rerun,
            counts_as: Some(Disposition::in_place(plan.outcome().verdict())),
            hold: self.hold,
        }
    }

    /// A requeued message stays at the head of its queue. One that is requeued again and again would
    /// keep the rest waiting, on a queue that does not count too.
    fn goes_to_the_back(&self) -> bool {
        let source = self.message.source();
        let may_loop =
            self.message.redelivered() && !source.is_ordered() && !source.shutdown().is_draining();
        let Standing { returns, returns_so_far, keeps_order, .. } = self.standing;
        may_loop
            || returns.hands_back_by_copy(
                self.message.delivery_count(),
                returns_so_far,
                keeps_order,
            )
    }

    /// A hand-back that starts the broker's delivery count over. An error if the copy certainly did not
    /// arrive, so that the delivery is kept. It falls back to a requeue only in the drain.
    async fn hand_back_by_copy(&mut self, copy: Outcome) -> Result<Ending, CopyFailure> {
        let plan = Plan::of(copy, &self.message);
        let mut backoff = Backoff::new();
        self.hold.trying();
        // This is the copy that it would give way to.
        self.replace_at = None;
        while let Then::Republish(copy) = plan.then() {
            let error = match self.send_copy(&plan, copy).await {
                Ok(Ok(())) => return Ok(Ending::after(copy)),
                Ok(Err(error)) => error,
                Err(_draining) => break,
            };
            note_unsent(&self.context, &self.message, &plan, copy, &error);
            self.note_held(&copy.destination, &error, Duration::ZERO);
            if self.message.source().shutdown().is_draining() {
                break;
            }
            if error.failure() != CopyFailure::Publish(PublishErrorKind::Unknown) {
                return Err(error.failure());
            }
            if pause(&self.message, backoff.next(), Stage::Draining).await.is_err() {
                break;
            }
        }
        Ok(Ending::REQUEUED)
    }

    fn note_held(&mut self, destination: &Destination, cause: &SendError, wait: Duration) {
        self.hold.failed(&self.message, send::describe(&self.context, destination), cause, wait);
    }

    async fn wait(&self, plan: &mut Plan) -> Result<(), Halt> {
        if plan.wait().is_zero() {
            return Ok(());
        }
        let began = Instant::now();
        let ends_at =
            if self.context.options.wait_out_backoff { Stage::Cancelled } else { Stage::Draining };
        match pause(&self.message, plan.wait(), ends_at).await {
            Err(_) if plan.pass_wait_on(began.elapsed(), &self.message) => Ok(()),
            waited => waited,
        }
    }

    fn history(&self) -> History {
        History {
            has_a_return_to_spare: !self.message.redelivered() && !self.goes_to_the_back(),
            is_on_a_stream: is_on_a_stream(&self.context, &self.message),
            is_ordered: self.message.source().is_ordered(),
            may_reject: self.context.options.reject_uncopyable,
        }
    }
}

async fn pause(message: &Message, duration: Duration, unless: Stage) -> Result<(), Halt> {
    tokio::select! {
        biased;
        () = reached(message.source().shutdown(), unless) => Err(Halt::HandBack),
        () = sleep(duration) => Ok(()),
    }
}

fn forget_destination(plan: &mut Plan, message: &Message) {
    let (queue, destination) = (message.source().queue(), plan.outcome().destination());
    tracing::warn!(queue, ?destination, "left out a destination that leads back to its own queue");
    plan.forget_destination();
}

/// The handler has done its work, so running it again would cure nothing.
fn unpublished(cause: PublishError, message: &Message) -> Plan {
    let failure = Outcome::from_result(Err::<(), _>(cause), message).into_fatal();
    Plan::of(failure.with_preface("it was handled, but its publish failed"), message)
}

fn fresh_copy() -> Outcome {
    Outcome::requeue().with_destination(Destination::Source)
}

fn destination_of(outgoing: &Outgoing) -> Destination {
    match outgoing.exchange() {
        _ if outgoing.due().is_some() => Destination::Queue(delay::QUEUE.to_owned()),
        "" => Destination::Queue(outgoing.routing_key().to_owned()),
        name => Destination::Exchange { name: name.to_owned(), routing_key: None },
    }
}

fn no_room_to_count() -> Outcome {
    Outcome::reject("").into_fatal().with_reason("its headers leave no room to count attempts")
}
