//! Carries out a plan. The one rule: a delivery is acked only after all that its plan publishes has
//! been confirmed. Any other end hands it back.

mod copy;
mod send;

use std::time::Duration;

use tokio::time::sleep;
use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Outgoing, Verdict,
    driver::{Stage, reached},
    settle::{Plan, Purpose, Republish, Settlement, Then},
};

use self::send::SendError;
use super::{
    Context,
    state::{
        remedy::{self, CopyRemedy, History, PublishRemedy},
        suspects::hands_back_by_copy,
    },
};
use crate::{backoff::Backoff, telemetry::Disposition, transport::Acknowledgement};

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

    fn after(confirmed: &Republish) -> Self {
        let settlement = match confirmed.purpose {
            Purpose::Requeue => Settlement::HandedBack,
            _ => Settlement::Forwarded,
        };
        Self { settlement, disposition: Disposition::of(confirmed), ..Self::ACKED }
    }
}

/// Why a plan did not reach its ack.
enum Halt {
    HandBack,
    /// The ack has turned into this failure.
    FallBack(Outcome),
}

impl Context {
    pub(super) async fn carry_out(&self, message: &Message, plan: &mut Plan) -> Ending {
        let mut fallback = None;
        loop {
            let plan = fallback.as_mut().unwrap_or(&mut *plan);
            match self.try_plan(message, plan).await {
                Ok(ending) => return ending,
                Err(Halt::FallBack(failure)) => fallback = Some(plan.fall_back(failure, message)),
                Err(Halt::HandBack) if hands_back_by_copy(message) => {
                    return self.hand_back_by_copy(message).await;
                }
                Err(Halt::HandBack) => return Ending::REQUEUED,
            }
        }
    }

    async fn try_plan(&self, message: &Message, plan: &mut Plan) -> Result<Ending, Halt> {
        if *plan.then() == Then::HandBack {
            self.pause(plan.wait(), Stage::Draining).await?;
            return Err(Halt::HandBack);
        }
        self.wait(plan).await?;
        for outgoing in plan.publishes() {
            self.publish(message, outgoing, plan.outcome().verdict()).await?;
        }
        let ending = self.republish(message, plan).await?;
        plan.before_ack().await.map_err(|error| Halt::FallBack(Outcome::retry(error)))?;
        Ok(ending)
    }

    async fn publish(
        &self,
        message: &Message,
        outgoing: &Outgoing,
        verdict: Verdict,
    ) -> Result<(), Halt> {
        let mut backoff = Backoff::new();
        while let Err(cause) = self.broker.publisher().send(outgoing.clone()).await {
            self.note_failed_publish(message, &cause);
            match remedy::for_publish(cause.kind(), verdict, history(message)) {
                PublishRemedy::Hold => self.pause(backoff.next(), Stage::Draining).await?,
                PublishRemedy::Retry => return Err(Halt::FallBack(Outcome::retry(cause))),
                PublishRemedy::Reject => {
                    return Err(Halt::FallBack(Outcome::retry(cause).into_fatal()));
                }
                PublishRemedy::Skip => break,
            }
        }
        Ok(())
    }

    /// Sends the plan's copy, if it has one.
    async fn republish(&self, message: &Message, plan: &mut Plan) -> Result<Ending, Halt> {
        let mut backoff = Backoff::new();
        while let Then::Republish(copy) = plan.then() {
            let Err(error) = self.send_declaring(message, plan, copy).await else {
                log_forward(copy, plan.outcome());
                return Ok(Ending::after(copy));
            };
            let remedy = remedy::for_copy(error.failure(), plan, history(message));
            match (&error, &copy.destination) {
                (SendError::Publish(_), &Destination::Rung(delay))
                    if remedy == CopyRemedy::WaitHere =>
                {
                    self.note_missing_rung(delay);
                }
                (SendError::Publish(cause), _) => self.note_failed_copy(message, copy, cause),
                (SendError::NoRoom, _) => {}
            }
            match remedy {
                CopyRemedy::WaitHere => {
                    plan.wait_here(message);
                    self.wait(plan).await?;
                }
                CopyRemedy::DeadLetter => *plan = Plan::of(no_room_to_count(), message),
                CopyRemedy::Requeue => {
                    self.pause(Plan::REQUEUE_PAUSE, Stage::Draining).await?;
                    return Err(Halt::HandBack);
                }
                CopyRemedy::Hold => self.pause(backoff.next(), Stage::Draining).await?,
            }
        }
        Ok(Ending::ACKED)
    }

    /// A hand-back that starts the broker's delivery count over. It falls back to a requeue only in
    /// the drain.
    pub(super) async fn hand_back_by_copy(&self, message: &Message) -> Ending {
        let plan = Plan::of(Outcome::requeue().with_destination(Destination::Source), message);
        let mut backoff = Backoff::new();
        while let Then::Republish(copy) = plan.then() {
            match self.send(message, &plan, copy).await {
                Ok(()) => return Ending::after(copy),
                Err(SendError::Publish(cause)) => self.note_failed_copy(message, copy, &cause),
                Err(SendError::NoRoom) => break,
            }
            if self.pause(backoff.next(), Stage::Draining).await.is_err() {
                break;
            }
        }
        Ending::REQUEUED
    }

    async fn wait(&self, plan: &Plan) -> Result<(), Halt> {
        match plan.wait() {
            Duration::ZERO => Ok(()),
            wait if self.options.wait_out_backoff => self.pause(wait, Stage::Cancelled).await,
            wait => self.pause(wait, Stage::Draining).await,
        }
    }

    async fn pause(&self, duration: Duration, unless: Stage) -> Result<(), Halt> {
        tokio::select! {
            biased;
            () = reached(self.source().shutdown(), unless) => Err(Halt::HandBack),
            () = sleep(duration) => Ok(()),
        }
    }
}

fn history(message: &Message) -> History {
    History { is_redelivered: message.redelivered(), is_ordered: message.source().is_ordered() }
}

/// The error's own text is left out, as no layer has redacted it.
fn no_room_to_count() -> Outcome {
    Outcome::reject("").into_fatal().with_reason("its headers leave no room to count attempts")
}

fn log_forward(copy: &Republish, outcome: &Outcome) {
    let reason = || copy::shortened(&outcome.reason(), usize::MAX);
    match copy.purpose {
        Purpose::Retry => {
            let on_rung = match copy.destination {
                Destination::Rung(delay) => Some(delay),
                _ => None,
            };
            let delay = on_rung.or(outcome.delay()).max(outcome.least_wait()).unwrap_or_default();
            let millis = i64::try_from(delay.as_millis()).unwrap_or(i64::MAX);
            tracing::info!(messaging.acemq.retry_delay_ms = millis, "message.retried");
        }
        Purpose::DeadLetter | Purpose::Reject => {
            tracing::warn!(messaging.acemq.reason = reason(), "message.dead_lettered")
        }
        Purpose::Park => tracing::warn!(messaging.acemq.reason = reason(), "message.parked"),
        _ => {}
    }
}
