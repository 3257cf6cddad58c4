//! Carries out a plan. The one rule: a delivery is acked only after all that its plan publishes has
//! been confirmed. Any other end keeps it or hands it back, unless the user has chosen a reject.

mod copy;
mod hold;
mod on_stream;
mod rungs;
mod send;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Outgoing, PublishErrorKind, Verdict,
    driver::{Stage, reached},
    format::{delay, limits::LONG_WAIT, names},
    settle::{Plan, Purpose, Republish, Settlement, Then},
};

use self::send::SendError;
pub(super) use self::{hold::Hold, on_stream::offset_of, rungs::Rungs};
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
    transport::Acknowledgement,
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
    Ended {
        ending: Ending,
        plan: Option<Plan>,
    },
    /// Its own queue refused the copy, or is a stream, so the delivery stays open, to run as `rerun`.
    Kept {
        rerun: Message,
        /// What the run before counts as, if there was one.
        counts_as: Option<Disposition>,
        hold: Hold,
    },
    /// It has failed for good, and that stops the reader of its stream.
    Stopped {
        reason: String,
        plan: Plan,
    },
}

/// Why a plan did not reach its ack.
enum Halt {
    HandBack,
    RunInPlace,
    Stop,
    /// A copy at the back of its queue has taken its place.
    Replaced(Ending),
    /// The ack has turned into this failure.
    FallBack(Outcome),
}

/// What decides how a delivery from a queue may go back to it.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) arrived: Instant,
    pub(super) returns: Returns,
    pub(super) keeps_order: bool,
}

/// The settling of one delivery, where that takes time.
pub(super) struct Forward {
    context: Arc<Context>,
    message: Message,
    hold: Hold,
    /// A stream's reader has none.
    standing: Option<Standing>,
    /// When to stop holding it for a queue that takes no copy.
    give_way_at: Option<Instant>,
}

impl Forward {
    pub(super) fn new(
        context: Arc<Context>,
        message: Message,
        hold: Hold,
        standing: Option<Standing>,
    ) -> Self {
        // At the consumer timeout the broker would take back all that the channel holds, and count a return.
        let longest_hold = context.options.longest_wait.saturating_mul(3) / 2;
        let may_give_way = |it: &Standing| !it.keeps_order && it.returns != Returns::Harmless;
        let give_way_at =
            standing.filter(may_give_way).and_then(|it| it.arrived.checked_add(longest_hold));
        Self { context, message, hold, standing, give_way_at }
    }

    pub(super) async fn carry_out(mut self, mut first: Plan) -> Forwarded {
        let mut fallback = None;
        let ending = loop {
            let plan = fallback.as_mut().unwrap_or(&mut first);
            match self.try_plan(plan).await {
                Ok(ending) | Err(Halt::Replaced(ending)) => break Some(ending),
                Err(Halt::FallBack(failure)) => {
                    fallback = Some(plan.fall_back(failure, &self.message));
                }
                Err(Halt::RunInPlace) => return self.run_in_place(plan),
                Err(Halt::Stop) => {
                    let reason = plan.outcome().reason();
                    return Forwarded::Stopped { reason, plan: first };
                }
                Err(Halt::HandBack) if self.goes_to_the_back() => {
                    break self.hand_back_by_copy(fresh_copy()).await.ok();
                }
                Err(Halt::HandBack) => break Some(Ending::REQUEUED),
            }
        };
        let Some(ending) = ending else {
            let requeue = Plan::of(Outcome::requeue(), &self.message);
            return self.run_in_place(&requeue);
        };
        Forwarded::Ended { ending, plan: Some(first) }
    }

    pub(super) async fn hand_back_unrun(mut self) -> Forwarded {
        // Only a run clears a suspect. In order, the count may be made of our own requeues.
        let is_unordered = self.standing.is_some_and(|it| !it.keeps_order);
        let is_suspect = is_unordered && is_suspect(self.message.delivery_count(), 0);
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
            Ok(ending) => Forwarded::Ended { ending, plan: None },
            Err(_) => Forwarded::Kept { rerun: self.message, counts_as: None, hold: self.hold },
        }
    }

    async fn try_plan(&mut self, plan: &mut Plan) -> Result<Ending, Halt> {
        if self.context.is_on_a_stream(&self.message) {
            self.keep_out_of_the_stream(plan).await?;
        }
        if *plan.then() == Then::HandBack {
            self.pause(plan.wait(), Stage::Draining).await?;
            return Err(Halt::HandBack);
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
        self.wait(plan).await?;
        self.publish_all(plan).await?;
        let ending = self.republish(plan).await?;
        plan.before_ack().await.map_err(|error| Halt::FallBack(Outcome::retry(error)))?;
        Ok(ending)
    }

    async fn publish_all(&mut self, plan: &Plan) -> Result<(), Halt> {
        for outgoing in plan.publishes() {
            self.publish(outgoing, plan.outcome().verdict()).await?;
        }
        Ok(())
    }

    async fn publish(&mut self, outgoing: &Outgoing, verdict: Verdict) -> Result<(), Halt> {
        let mut backoff = Backoff::new();
        self.hold.trying();
        while let Err(cause) = self.context.broker.publisher().send(outgoing.clone()).await {
            self.context.note_failed_publish(&self.message, &cause);
            match remedy::for_publish(outgoing, cause.kind(), verdict, self.history()) {
                PublishRemedy::Hold => {
                    self.note_held(&destination_of(outgoing), &cause.into(), Duration::ZERO);
                    self.hold_on(backoff.next()).await?;
                }
                PublishRemedy::Retry => return Err(Halt::FallBack(Outcome::retry(cause))),
                PublishRemedy::Reject => {
                    return Err(Halt::FallBack(Outcome::retry(cause).into_fatal()));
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
                self.context.note_rejected(&self.message);
                log_copy(&self.message, copy, plan.outcome());
                return Ok(Ending { disposition: Disposition::of(copy), ..Ending::REJECTED });
            }
            let Err(error) = self.context.send(&self.message, plan, copy).await else {
                self.hold.succeeded();
                log_copy(&self.message, copy, plan.outcome());
                return Ok(Ending::after(copy));
            };
            self.context.note_unsent(&self.message, plan, copy, &error);
            let destination = copy.destination.clone();
            match remedy::for_copy(error.failure(), plan, self.history()) {
                CopyRemedy::WaitHere => {
                    plan.wait_here(&self.message, self.context.options.longest_wait);
                    self.note_held(&destination, &error, plan.wait());
                    self.wait(plan).await?;
                }
                CopyRemedy::Requeue => {
                    self.note_held(&destination, &error, Duration::ZERO);
                    self.pause(Plan::REQUEUE_PAUSE, Stage::Draining).await?;
                    return Err(Halt::HandBack);
                }
                CopyRemedy::RunInPlace => {
                    self.context.note_run_in_place(&error);
                    self.note_held(&destination, &error, Duration::ZERO);
                    // With no trip through the queue, nothing else keeps it from spinning.
                    let pause = if plan.wait().is_zero() { plan.wait_in_place() } else { None };
                    self.pause(pause.unwrap_or_default(), Stage::Draining).await?;
                    return Err(Halt::RunInPlace);
                }
                CopyRemedy::Reject => {
                    let id = self.message.envelope().id();
                    tracing::warn!(id, "rejected a message that is too large to copy");
                    return Ok(Ending::REJECTED);
                }
                CopyRemedy::Hold => {
                    self.note_held(&destination, &error, Duration::ZERO);
                    self.hold_on(backoff.next()).await?;
                }
                CopyRemedy::DeadLetter => {
                    *plan = Plan::of(no_room_to_count(), &self.message);
                    self.publish_all(plan).await?;
                }
            }
        }
        Ok(Ending::ACKED)
    }

    /// Pauses before the next try. Before the consumer timeout it tries once to go back as a fresh copy.
    async fn hold_on(&mut self, pause: Duration) -> Result<(), Halt> {
        let until_giving_way =
            self.give_way_at.map(|at| at.saturating_duration_since(Instant::now()));
        self.pause(until_giving_way.map_or(pause, |left| left.min(pause)), Stage::Draining).await?;
        let plan = Plan::of(fresh_copy(), &self.message);
        if self.give_way_at.take_if(|at| *at <= Instant::now()).is_some()
            && let Then::Republish(copy) = plan.then()
            && self.context.send(&self.message, &plan, copy).await.is_ok()
        {
            return Err(Halt::Replaced(Ending::after(copy)));
        }
        Ok(())
    }

    fn run_in_place(self, plan: &Plan) -> Forwarded {
        log_copy_in_place(&self.message, plan);
        let mut rerun = self.message;
        plan.prepare_rerun(&mut rerun);
        Forwarded::Kept { rerun, counts_as: Some(Disposition::in_place_of(plan)), hold: self.hold }
    }

    /// A requeued message stays at the head of its queue. One that is requeued again and again would
    /// keep the rest waiting, on a queue that does not count too.
    fn goes_to_the_back(&self) -> bool {
        let source = self.message.source();
        let may_loop =
            self.message.redelivered() && !source.is_ordered() && !source.shutdown().is_draining();
        let count = self.message.delivery_count();
        may_loop
            || self.standing.is_some_and(|it| it.returns.hands_back_by_copy(count, it.keeps_order))
    }

    /// A hand-back that starts the broker's delivery count over. An error if the copy certainly did not
    /// arrive, so that the delivery is kept. It falls back to a requeue only in the drain.
    async fn hand_back_by_copy(&mut self, copy: Outcome) -> Result<Ending, CopyFailure> {
        let plan = Plan::of(copy, &self.message);
        let mut backoff = Backoff::new();
        self.hold.trying();
        while let Then::Republish(copy) = plan.then() {
            let Err(error) = self.context.send(&self.message, &plan, copy).await else {
                return Ok(Ending::after(copy));
            };
            self.context.note_unsent(&self.message, &plan, copy, &error);
            self.note_held(&copy.destination, &error, Duration::ZERO);
            if self.message.source().shutdown().is_draining() {
                break;
            }
            if error.failure() != CopyFailure::Publish(PublishErrorKind::Unknown) {
                return Err(error.failure());
            }
            if self.pause(backoff.next(), Stage::Draining).await.is_err() {
                break;
            }
        }
        Ok(Ending::REQUEUED)
    }

    fn note_held(&mut self, destination: &Destination, cause: &SendError, wait: Duration) {
        self.hold.failed(&self.message, self.context.describe(destination), cause, wait);
    }

    async fn wait(&self, plan: &mut Plan) -> Result<(), Halt> {
        if plan.wait().is_zero() {
            return Ok(());
        }
        let began = Instant::now();
        let ends_at =
            if self.context.options.wait_out_backoff { Stage::Cancelled } else { Stage::Draining };
        match self.pause(plan.wait(), ends_at).await {
            Err(_) if plan.pass_wait_on(began.elapsed(), &self.message) => Ok(()),
            waited => waited,
        }
    }

    async fn pause(&self, duration: Duration, unless: Stage) -> Result<(), Halt> {
        tokio::select! {
            biased;
            () = reached(self.context.source().shutdown(), unless) => Err(Halt::HandBack),
            () = sleep(duration) => Ok(()),
        }
    }

    fn history(&self) -> History {
        History {
            has_a_return_to_spare: !self.message.redelivered() && !self.goes_to_the_back(),
            is_on_a_stream: self.context.is_on_a_stream(&self.message),
            is_ordered: self.message.source().is_ordered(),
            may_reject: self.context.options.reject_uncopyable,
        }
    }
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

/// The error's own text is left out, as no layer has redacted it.
fn no_room_to_count() -> Outcome {
    Outcome::reject("").into_fatal().with_reason("its headers leave no room to count attempts")
}
