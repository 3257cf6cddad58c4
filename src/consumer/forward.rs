//! Carries out everything but a plain ack. The one rule: a delivery is acked only after its copy
//! has been confirmed. Any other end hands it back.

use std::time::Duration;

use tokio::time::sleep;
use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Properties, PublishError, PublishErrorKind,
    driver::{Stage, reached},
};

use super::{
    Context,
    action::Forward,
    copy,
    delivery_count::{hands_back_by_copy, is_held_after_failure},
};
use crate::{
    backoff::Backoff,
    link::declared::declare_available,
    telemetry::Fate,
    transport::Settlement,
    wire::{Content, bare},
};

/// Before a requeue that may well be followed by another.
const REQUEUE_PAUSE: Duration = Duration::from_secs(1);
/// The longest wait in place of a rung: half of RabbitMQ's consumer timeout.
const LONGEST_HOLD: Duration = Duration::from_secs(15 * 60);

pub(super) type Ending = (Settlement, Fate);

pub(super) const REQUEUED: Ending = (Settlement::Requeue, Fate::Requeued);

enum Failure {
    Publish(PublishError),
    /// The message's own headers leave no room for ours.
    NoRoom,
}

impl From<PublishError> for Failure {
    fn from(error: PublishError) -> Self {
        Self::Publish(error)
    }
}

impl Context {
    pub(super) async fn forward(&self, message: &Message, mut forward: Forward) -> Ending {
        let mut backoff = Backoff::new();
        loop {
            if !self.wait_before(&mut forward).await {
                return self.hand_back(message).await;
            }
            let cause = match (self.send_declaring(message, &forward).await, &forward.destination) {
                (Ok(()), _) => {
                    log_forward(&forward);
                    return (Settlement::Ack, forward.fate);
                }
                (Err(Failure::NoRoom), &Destination::Rung(delay)) => {
                    forward = wait_here_instead(forward, delay);
                    continue;
                }
                (Err(Failure::NoRoom), _) => {
                    forward = dead_letter_instead(forward);
                    continue;
                }
                (Err(Failure::Publish(cause)), &Destination::Rung(delay)) if is_missing(&cause) => {
                    tracing::warn!(
                        rung = self.side.rung(delay),
                        "the rung is missing, so the message waits in the consumer"
                    );
                    self.metrics.rung_missing(self.side.rung(delay));
                    forward = wait_here_instead(forward, delay);
                    continue;
                }
                (Err(Failure::Publish(cause)), _) => cause,
            };

            self.count_failure(message, &forward, &cause);
            let holds = is_held_after_failure(message);
            let pause = if holds { backoff.next() } else { REQUEUE_PAUSE };
            if !(self.pause(pause, Stage::Draining).await && holds) {
                return self.hand_back(message).await;
            }
        }
    }

    /// For a stack that asked for it. The pause keeps one that always asks from spinning.
    pub(super) async fn hand_back_unhurried(&self, message: &Message) -> Ending {
        self.pause(REQUEUE_PAUSE, Stage::Draining).await;
        self.hand_back(message).await
    }

    async fn hand_back(&self, message: &Message) -> Ending {
        if hands_back_by_copy(message) { self.hand_back_by_copy(message).await } else { REQUEUED }
    }

    /// Falls back to a requeue only in the drain.
    pub(super) async fn hand_back_by_copy(&self, message: &Message) -> Ending {
        let mut backoff = Backoff::new();
        loop {
            let refresh = Forward::refresh();
            match self.send(message, &refresh).await {
                Ok(()) => return (Settlement::Ack, Fate::Requeued),
                Err(Failure::Publish(cause)) => self.count_failure(message, &refresh, &cause),
                Err(Failure::NoRoom) => break,
            }
            if !self.pause(backoff.next(), Stage::Draining).await {
                break;
            }
        }
        REQUEUED
    }

    /// False if the drain cut the wait short.
    async fn wait_before(&self, forward: &mut Forward) -> bool {
        let wait = std::mem::take(&mut forward.wait);
        wait.is_zero()
            || self
                .pause(
                    wait,
                    if self.options.wait_out_backoff { Stage::Cancelled } else { Stage::Draining },
                )
                .await
    }

    async fn pause(&self, duration: Duration, unless: Stage) -> bool {
        tokio::select! {
            biased;
            () = reached(self.source.shutdown(), unless) => false,
            () = sleep(duration) => true,
        }
    }

    /// A side queue is declared when a copy finds it missing, which covers first use and deletion alike.
    async fn send_declaring(&self, message: &Message, forward: &Forward) -> Result<(), Failure> {
        let sent = self.send(message, forward).await;
        let steps = match (&sent, &forward.destination) {
            (Err(Failure::Publish(cause)), _) if !self.options.declare || !is_missing(cause) => {
                return sent;
            }
            (Err(Failure::Publish(_)), Destination::DeadLetter | Destination::Parked) => {
                self.side.declare_set_aside()
            }
            (Err(Failure::Publish(_)), &Destination::Rung(delay)) => {
                vec![self.side.declare_rung(delay)]
            }
            _ => return sent,
        };
        let declaring = async {
            let _one_at_a_time = self.declaring.lock().await;
            let connection = self.broker.consuming().current()?;
            declare_available(&*connection, &steps).await
        };
        match declaring.await {
            Ok(()) => self.send(message, forward).await,
            Err(cause) => {
                tracing::warn!(%cause, "cannot make a missing queue");
                sent
            }
        }
    }

    async fn send(&self, message: &Message, forward: &Forward) -> Result<(), Failure> {
        let copy = |frame_size| {
            let properties = match copy::annotated(message, forward, frame_size) {
                Some(properties) => properties,
                None if forward.is_retry()
                    || matches!(forward.destination, Destination::Rung(_)) =>
                {
                    return Err(Failure::NoRoom);
                }
                None => bare(message, frame_size),
            };
            Ok(self.address(message, &forward.destination, properties))
        };
        self.broker.outbound().send(true, copy).await
    }

    fn address(
        &self,
        message: &Message,
        destination: &Destination,
        properties: Properties,
    ) -> Content {
        let body = message.body().clone();
        match destination {
            Destination::Exchange { name, routing_key } => {
                let routing_key =
                    routing_key.as_deref().unwrap_or(message.envelope().routing_key()).to_owned();
                Content { exchange: name.clone(), routing_key, properties, body }
            }
            Destination::Queue(queue) => Content::to_queue(queue, properties, body),
            own => Content::to_queue(
                self.own_queue(own).unwrap_or_else(|| self.side.dead_letter()),
                properties,
                body,
            ),
        }
    }

    fn own_queue(&self, destination: &Destination) -> Option<String> {
        match destination {
            Destination::Source => Some(self.side.source.clone()),
            Destination::Rung(delay) => Some(self.side.rung(*delay)),
            Destination::DeadLetter => Some(self.side.dead_letter()),
            Destination::Parked => Some(self.side.parked()),
            _ => None,
        }
    }

    fn count_failure(&self, message: &Message, forward: &Forward, cause: &PublishError) {
        let (queue, id) = (self.source.queue(), message.envelope().id());
        tracing::warn!(queue, id, destination = ?forward.destination, %cause, "a forward failed; the message is kept");
        // A layer can compute destinations without limit, and labels must not.
        self.metrics.set_aside_failed(
            self.own_queue(&forward.destination).unwrap_or_else(|| "other".to_owned()),
        );
    }
}

/// A name too long to send is a queue that cannot exist.
fn is_missing(cause: &PublishError) -> bool {
    matches!(cause.kind(), PublishErrorKind::Unroutable | PublishErrorKind::Invalid)
}

fn wait_here_instead(forward: Forward, delay: Duration) -> Forward {
    let fate = if forward.is_retry() { Fate::RetriedHere } else { forward.fate };
    Forward { wait: delay.min(LONGEST_HOLD), destination: Destination::Source, fate, ..forward }
}

/// A retry that cannot be counted would never end. The error's text is left out, as no layer has redacted it.
fn dead_letter_instead(forward: Forward) -> Forward {
    let outcome = Outcome::reject("").with_reason("its headers leave no room to count attempts");
    Forward { destination: Destination::DeadLetter, fate: Fate::DeadLettered, outcome, ..forward }
}

fn log_forward(Forward { outcome, destination, fate, .. }: &Forward) {
    let reason = || copy::shortened(&outcome.reason(), usize::MAX);
    match (fate, destination) {
        (Fate::RetriedHere | Fate::RetriedOnRung, _) => {
            let delay = if let Destination::Rung(delay) = destination {
                Some(*delay)
            } else {
                outcome.delay()
            };
            tracing::info!(
                messaging.acemq.retry_delay_ms = delay.unwrap_or_default().as_millis() as i64,
                "message.retried"
            );
        }
        (Fate::DeadLettered | Fate::Rejected, _) => {
            tracing::warn!(messaging.acemq.reason = reason(), "message.dead_lettered")
        }
        (Fate::Parked, _) => tracing::warn!(messaging.acemq.reason = reason(), "message.parked"),
        _ => {}
    }
}
