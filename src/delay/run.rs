//! Carries out the steps for one delivery.
//!
//! The relay sends its copies itself, and does not leave that to a plan. A plan's copy is sent again as
//! it is, and after an outage the rung that was right before would make the message late.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_rabbitmq_layers::{
    Message, Observation, Outcome, PublishError, PublishErrorKind, driver::as_arrived, format::now,
};

use super::{
    RelayInner,
    delayed::Delayed,
    step::{Expiry, Step, rungs_for},
};
use crate::{
    link::declaring::declare,
    telemetry::DelayOutcome,
    topology::{
        Declaration,
        delay_queues::{OVERDUE, OVERDUE_WAIT},
    },
    wire::{Error, refusal::not_sent, rfc3339},
};

/// The waits after the first tries. Each later one is made in the overdue queue.
const FIRST_WAITS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];
/// Between tries while no delay queue takes the message.
const PAUSE: Duration = Duration::from_secs(1);

struct Run<'a> {
    relay: &'a RelayInner,
    message: &'a Message,
    delayed: Delayed,
}

pub(super) async fn run(relay: &RelayInner, message: &Message) -> Outcome {
    if !message.try_start() {
        return Outcome::requeue();
    }
    let delayed = match Delayed::read(&as_arrived(message)) {
        Ok(delayed) => delayed,
        Err(why) => return Outcome::park(why),
    };
    // It only waits for the broker, so after some crashes it need not run alone.
    let _resting = message.rest();
    tokio::select! {
        biased;
        _ = message.settlement() => Outcome::requeue(),
        outcome = Run { relay, message, delayed }.until_passed_on() => outcome,
        () = message.source().shutdown().cancelled() => Outcome::requeue(),
    }
}

impl Run<'_> {
    async fn until_passed_on(mut self) -> Outcome {
        let expiry = Expiry::of(&self.message.properties().headers, &self.relay.side);
        if expiry.is_some_and(|expiry| expiry.is_well_after(now())) {
            self.degrade("the relay's clock is behind the broker's, so delayed messages are late");
        }
        loop {
            // The step is chosen only once it can be taken. If there is no connection, it will say why.
            if self.unless_withdrawn(self.relay.broker.outbound().link.connected()).await.is_none()
            {
                return Outcome::requeue();
            }
            let passed_on = match Step::next(self.delayed.due, now(), expiry) {
                Step::Wait(left) => self.send_to_wait(self.rungs(left)).await,
                Step::WaitForTheBroker(left) => {
                    self.degrade("a relay's clock is ahead of the broker's");
                    self.send_to_wait(self.rungs(left)).await
                }
                Step::Sleep(left) => {
                    sleep(left).await;
                    continue;
                }
                Step::Deliver => self.deliver_or_keep().await,
                Step::TooFarAhead => {
                    let due = rfc3339(self.delayed.due);
                    let now = rfc3339(now());
                    return Outcome::park(format!(
                        "it is due at {due}, which is over a year ahead of the relay's clock, {now}"
                    ));
                }
            };
            match passed_on {
                Ok(()) => return Outcome::ack(),
                Err(cause) if is_for_good(&cause) => return Outcome::park(cause),
                Err(cause) => self.degrade(format!("delayed messages cannot move on: {cause}")),
            }
            if self.unless_withdrawn(sleep(PAUSE)).await.is_none() {
                return Outcome::requeue();
            }
        }
    }

    async fn deliver_or_keep(&mut self) -> Result<(), PublishError> {
        let delivered = self.deliver().await;
        let Delayed { due, exchange, routing_key, tries, .. } = &self.delayed;
        let outcome =
            if delivered.is_ok() { DelayOutcome::Delivered } else { DelayOutcome::Overdue };
        let lateness = now().duration_since(*due).unwrap_or_default();
        self.relay.metrics.record(exchange, routing_key, outcome, lateness);
        let cause = match delivered {
            Err(cause) if !is_for_good(&cause) => cause,
            ended => return ended,
        };

        // One failure may be a slow confirm or a reconnect, which nobody needs to hear of.
        if *tries > 0 {
            self.degrade(format!(
                "delayed messages for {} are overdue: {cause}",
                self.delayed.target()
            ));
        }
        if *tries == 1 {
            let id = self.message.envelope().id();
            tracing::warn!(id, exchange, routing_key, %cause, "a delayed message is overdue, and is kept");
        }
        let queues = match FIRST_WAITS.get(*tries) {
            Some(wait) => self.rungs(*wait),
            None => [vec![OVERDUE.to_owned()], self.rungs(OVERDUE_WAIT)].concat(),
        };
        self.delayed.count_try(&cause.to_string());
        self.send_to_wait(queues).await
    }

    async fn deliver(&self) -> Result<(), PublishError> {
        let RelayInner { broker, targets, .. } = self.relay;
        let Delayed { exchange, routing_key, is_mandatory, .. } = &self.delayed;
        let slots = self.message.source().group_prefetch();
        let room = targets.room(exchange, routing_key, slots).await;
        let room = room.ok_or_else(|| not_sent("its target has not confirmed earlier ones"))?;
        let make = |_| Ok(self.delayed.for_its_target());
        let confirm = targets.timing(broker.outbound().send_holding(room, *is_mandatory, make));
        targets.unless_crowded(confirm, slots).await.unwrap_or_else(|| {
            Err(PublishError::new(PublishErrorKind::Unknown, "no confirm came in time"))
        })
    }

    fn rungs(&self, left: Duration) -> Vec<String> {
        rungs_for(left).map(|rung| self.relay.side.rung(rung)).collect()
    }

    /// Sends the message to the first of `queues` that takes it. A shorter wait only costs more trips.
    async fn send_to_wait(&self, queues: Vec<String>) -> Result<(), PublishError> {
        let mut sent = Err(not_sent("there is no queue to wait in"));
        for queue in &queues {
            sent = self.send_declaring(queue).await;
            let Err(cause) = &sent else { break };
            if !matches!(cause.kind(), PublishErrorKind::Unroutable | PublishErrorKind::Nacked) {
                break;
            }
            self.degrade(format!("delayed messages cannot wait in {queue:?}: {cause}"));
        }
        sent
    }

    async fn send_declaring(&self, queue: &str) -> Result<(), PublishError> {
        // Another queue has taken its name, and may never give the message back.
        if let Some(refusal) = self.relay.broker.restorer().refusal_of(queue) {
            return Err(PublishError::new(PublishErrorKind::Unroutable, refusal));
        }
        let RelayInner { broker, targets, .. } = self.relay;
        let send =
            || targets.timing(broker.outbound().send(true, |_| Ok(self.delayed.waiting_in(queue))));
        let sent: Result<(), PublishError> = send().await;
        let is_missing = sent.as_ref().is_err_and(|it| it.kind() == PublishErrorKind::Unroutable);
        if !is_missing {
            return sent;
        }
        // Where this process did not declare the queue, an operator owns it.
        let Some(declared) = self.relay.broker.declared().queue(queue) else { return sent };
        let Ok(_alone) = self.relay.declaring.try_lock() else { return sent };
        let declaring = async {
            let connection = self.relay.broker.consuming().current()?;
            declare(&*connection, &Declaration::Queue(declared)).await
        };
        let declared: Result<(), Error> = declaring.await;
        match declared {
            Ok(()) => send().await,
            Err(cause) => {
                tracing::warn!(%cause, "cannot make a missing queue");
                sent
            }
        }
    }

    async fn unless_withdrawn<T>(&self, waiting: impl Future<Output = T>) -> Option<T> {
        let mut waiting = pin!(waiting);
        match waiting.as_mut().now_or_never() {
            Some(done) => Some(done),
            None => self.message.wait(waiting).await,
        }
    }

    fn degrade(&self, reason: impl AsRef<str>) {
        self.message.source().report(Observation::Trouble(reason.as_ref()));
    }
}

/// Whether the fault is in the message, so that no later try would fare better.
fn is_for_good(cause: &PublishError) -> bool {
    matches!(cause.kind(), PublishErrorKind::Invalid | PublishErrorKind::TooLarge)
}
