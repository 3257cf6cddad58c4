//! Gets one copy to its destination, and says so when that fails.

use std::{fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Properties, PublishError,
    format::names,
    settle::{Plan, Purpose, Republish},
};

use super::copy;
use crate::{
    consumer::{
        Context,
        state::remedy::{CopyFailure, is_missing},
    },
    link::declared::declare_available,
    wire::{Content, Error, bare},
};

/// A layer can compute destinations without limit, and labels must not.
const OTHER_TARGET: &str = "other";
/// How long health tells of a copy that could not take its usual way.
const DETOUR_SHOWS_FOR: Duration = Duration::from_secs(60);

pub(super) enum SendError {
    Publish(PublishError),
    NoRoom,
    NoReturnRoute(Error),
}

impl SendError {
    pub(super) fn failure(&self) -> CopyFailure {
        match self {
            Self::Publish(cause) => CopyFailure::Publish(cause.kind()),
            Self::NoRoom => CopyFailure::NoRoom,
            Self::NoReturnRoute(_) => CopyFailure::NoReturnRoute,
        }
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Publish(cause) => cause.fmt(f),
            Self::NoRoom => f.write_str("the message's headers leave no room for ours"),
            Self::NoReturnRoute(cause) => write!(f, "the rung has no way back: {cause}"),
        }
    }
}

impl From<PublishError> for SendError {
    fn from(error: PublishError) -> Self {
        Self::Publish(error)
    }
}

impl Context {
    /// A side queue is declared when a copy finds it missing, which covers first use and deletion alike.
    pub(super) async fn send_declaring(
        &self,
        message: &Message,
        plan: &Plan,
        republish: &Republish,
    ) -> Result<(), SendError> {
        if let Destination::Rung(delay) = republish.destination {
            Box::pin(self.ensure_way_back(delay)).await.map_err(SendError::NoReturnRoute)?;
        }
        let sent = self.send(message, plan, republish).await;
        let found_missing =
            matches!(&sent, Err(SendError::Publish(cause)) if is_missing(cause.kind()));
        let steps = match republish.destination {
            _ if !found_missing || !self.options.declare => return sent,
            Destination::DeadLetter | Destination::Parked => self.side.declare_set_aside(),
            Destination::Rung(delay) => vec![self.side.declare_rung(delay)],
            _ => return sent,
        };
        let declaring = async {
            let _one_at_a_time = self.declaring.lock().await;
            let connection = self.broker.consuming().current()?;
            declare_available(&*connection, &steps).await
        };
        // Boxed, like the other rare steps, so that the future of every forward need not be as large.
        match Box::pin(declaring).await {
            Ok(()) => self.send(message, plan, republish).await,
            Err(cause) => {
                tracing::warn!(%cause, "cannot make a missing queue");
                sent
            }
        }
    }

    pub(super) async fn send(
        &self,
        message: &Message,
        plan: &Plan,
        republish: &Republish,
    ) -> Result<(), SendError> {
        let make = |frame_size| {
            let properties = match copy::annotated(message, republish, plan.outcome(), frame_size) {
                Some(properties) => properties,
                None if plan.waits_elsewhere() || counts_a_failure(republish) => {
                    return Err(SendError::NoRoom);
                }
                None => bare(message, frame_size),
            };
            Ok(self.address(message, &republish.destination, properties))
        };
        self.broker.outbound().send(true, make).await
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
            own => {
                let queue = self.own_queue(own).unwrap_or_else(|| self.side.dead_letter());
                Content::to_queue(queue, properties, body)
            }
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

    /// Where a copy goes, as words for a sentence.
    pub(super) fn describe(&self, destination: &Destination) -> String {
        match destination {
            Destination::Exchange { name, .. } => format!("the exchange {name:?}"),
            Destination::Queue(queue) => format!("the queue {queue:?}"),
            own => format!("the queue {:?}", self.own_queue(own).unwrap_or_default()),
        }
    }

    /// Makes the series that failed copies count in, for the targets that are known by now.
    pub(in crate::consumer) fn zero_failure_counters(&self) {
        let side = &self.side;
        let of_policy = self.options.rungs.iter().flat_map(|it| side.rungs_of(it)).flatten();
        let mut rungs = self.broker.declared().rungs(side);
        rungs.extend(of_policy.map(|delay| side.rung(delay)));
        for rung in &rungs {
            self.metrics.missed_rungs(rung.clone()).increment(0);
        }
        let always = [side.source.clone(), side.dead_letter(), side.parked(), OTHER_TARGET.into()];
        for target in always.into_iter().chain(rungs) {
            self.metrics.failed_forwards(target).increment(0);
        }
    }

    pub(super) fn note_unsent(&self, message: &Message, copy: &Republish, cause: &SendError) {
        let queue = self.source().queue();
        let destination = &copy.destination;
        let target = self.own_queue(destination).unwrap_or_else(|| OTHER_TARGET.to_owned());
        match (cause, destination) {
            (SendError::NoRoom, _) => {}
            (SendError::NoReturnRoute(_), _) => {
                tracing::warn!(rung = target, %cause, "the message waits in the consumer");
                let reason = format!("a retry waits in the consumer: {cause}");
                self.source().degrade_for(reason, DETOUR_SHOWS_FOR);
                self.metrics.missed_rungs(target).increment(1);
            }
            (SendError::Publish(cause), Destination::Rung(_)) if is_missing(cause.kind()) => {
                tracing::warn!(
                    rung = target,
                    "the rung is missing, so the message waits in the consumer"
                );
                self.metrics.missed_rungs(target).increment(1);
            }
            (SendError::Publish(_), _) => {
                let id = message.envelope().id();
                tracing::warn!(queue, id, ?destination, %cause, "a forward failed; the message is kept");
                self.metrics.failed_forwards(target).increment(1);
            }
        }
    }

    pub(super) fn note_rejected(&self, message: &Message) {
        let queue = self.source().queue();
        let is_a_copy = message.properties().headers.contains_key(names::FIRST_ROUTING_KEY);
        let has_lost_its_key = is_a_copy && message.envelope().routing_key() != queue;
        // A temporary queue drops its failures by design.
        if self.options.reject_failures
            && has_lost_its_key
            && !self.has_warned_of_key.swap(true, Relaxed)
        {
            tracing::warn!(
                queue,
                "a retried message is rejected under the queue's name as its routing key, and is \
                 dropped unless the dead-letter exchange routes that; `tower-rabbitmq doctor \
                 --reject-failures` checks it"
            );
        }
    }

    pub(super) fn note_run_in_place(&self, cause: &SendError) {
        self.source()
            .degrade_for(format!("a message runs again in place: {cause}"), DETOUR_SHOWS_FOR);
    }

    pub(super) fn note_failed_publish(&self, message: &Message, cause: &PublishError) {
        let queue = self.source().queue();
        let id = message.envelope().id();
        // A codec's error may quote a secret body, and an outcome knows what to withhold.
        let cause = Outcome::from_result(Err::<(), _>(cause.clone()), message).error_text();
        tracing::warn!(queue, id, %cause, "a publish of an outcome failed");
        self.metrics.failed_forwards(OTHER_TARGET.to_owned()).increment(1);
    }
}

/// Without its count, such a copy could go round for ever.
fn counts_a_failure(copy: &Republish) -> bool {
    let counts_a_timeout =
        || copy.header_edits.iter().any(|(name, value)| name == names::TIMEOUTS && value.is_some());
    copy.purpose == Purpose::Retry || (copy.purpose == Purpose::Defer && counts_a_timeout())
}
