//! Gets one copy to its destination, and says so when that fails.

use std::{fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::timeout_at;
use tower_rabbitmq_layers::{
    Destination, Message, Outcome, PublishError,
    driver::Driver,
    format::{limits::check_name, names},
    settle::{Plan, Purpose, Republish},
};

use super::copy;
use crate::{
    consumer::{
        Context,
        state::remedy::{CopyFailure, is_missing},
    },
    link::declared::declare_available,
    topology::rung::inlet_of,
    wire::{Content, Error, ErrorKind, bare, refusal::not_sent},
};

/// A layer can compute destinations without limit, and labels must not.
const OTHER_TARGET: &str = "other";
/// How long health tells of a copy that could not take its usual way.
const DETOUR_SHOWS_FOR: Duration = Duration::from_secs(60);

pub(super) enum SendError {
    Publish(PublishError),
    NoRoom,
    NoSafeRung(Error),
}

impl SendError {
    pub(super) fn failure(&self) -> CopyFailure {
        match self {
            Self::Publish(cause) => CopyFailure::Publish(cause.kind()),
            Self::NoRoom => CopyFailure::NoRoom,
            Self::NoSafeRung(_) => CopyFailure::NoSafeRung,
        }
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Publish(cause) => cause.fmt(f),
            Self::NoRoom => f.write_str("the message's headers leave no room for ours"),
            Self::NoSafeRung(cause) => cause.fmt(f),
        }
    }
}

impl From<PublishError> for SendError {
    fn from(error: PublishError) -> Self {
        Self::Publish(error)
    }
}

/// For a search for a rung. An outage says nothing of the rung, so the copy is only sent again later.
impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Connection => Self::Publish(not_sent(error)),
            _ => Self::NoSafeRung(error),
        }
    }
}

impl Context {
    /// What a copy finds missing is declared then, which covers first use and deletion alike.
    pub(super) async fn send(
        &self,
        message: &Message,
        plan: &Plan,
        republish: &Republish,
    ) -> Result<(), SendError> {
        let destination = &republish.destination;
        // The rung of an early message is named by its headers, which any publisher can set.
        let may_declare = self.options.declare && !plan.is_early();
        let address = self.address(message, destination, may_declare, false).await?;
        let sent = self.send_to(address, message, plan, republish).await;
        if !matches!(&sent, Err(SendError::Publish(cause)) if is_missing(cause.kind())) {
            return sent;
        }
        let steps = match destination {
            Destination::Rung(_) => Vec::new(),
            _ if !self.options.declare => return sent,
            Destination::DeadLetter | Destination::Parked => self.side_queues().declare_set_aside(),
            Destination::Source if self.has_inlet.load(Relaxed) => self.side.declare_inlet().into(),
            _ => return sent,
        };
        let declaring = async {
            let _one_at_a_time = self.declaring.lock().await;
            declare_available(&*self.declaring_connection().await?, &steps).await
        };
        if let Err(cause) = self.in_time(declaring).await {
            tracing::warn!(%cause, "cannot make a missing queue");
            return sent;
        }
        let address = self.address(message, destination, may_declare, true).await?;
        self.send_to(address, message, plan, republish).await
    }

    /// It is boxed, like the other rare steps, so that the future of every forward need not be as large.
    async fn in_time<T>(&self, asking: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let answer = Box::pin(timeout_at(self.broker.outbound().deadline(), asking)).await;
        answer.unwrap_or_else(|_| Err(Error::connection("the broker did not answer")))
    }

    async fn send_to(
        &self,
        (exchange, routing_key): (String, String),
        message: &Message,
        plan: &Plan,
        republish: &Republish,
    ) -> Result<(), SendError> {
        let make = |frame_size| {
            let version = || self.control.facts().version;
            let properties =
                match copy::annotated(message, republish, plan.outcome(), frame_size, version) {
                    Some(properties) => properties,
                    None if plan.waits_elsewhere() || counts_a_failure(republish) => {
                        return Err(SendError::NoRoom);
                    }
                    None => bare(message, frame_size),
                };
            Ok(Content { exchange, routing_key, properties, body: message.body().clone() })
        };
        self.broker.outbound().send(true, make).await
    }

    /// The exchange and the routing key.
    async fn address(
        &self,
        message: &Message,
        destination: &Destination,
        may_declare: bool,
        was_missing: bool,
    ) -> Result<(String, String), SendError> {
        let key = message.envelope().routing_key();
        let (inlet, queue) = match destination {
            Destination::Exchange { name, routing_key } => {
                return Ok((name.clone(), routing_key.as_deref().unwrap_or(key).to_owned()));
            }
            Destination::Queue(queue) => (None, queue.clone()),
            Destination::Source => {
                let source = &self.side.source;
                (self.has_inlet.load(Relaxed).then(|| inlet_of(source)), source.clone())
            }
            &Destination::Rung(delay) => {
                let rung = self.in_time(self.rung(delay, may_declare, was_missing)).await?;
                (rung.has_inlet.then(|| rung.name.clone()), rung.name)
            }
            own => (None, self.own_queue(own).unwrap_or_else(|| self.side.dead_letter())),
        };
        Ok(match inlet.filter(|_| check_name(key).is_ok()) {
            Some(inlet) => (inlet, key.to_owned()),
            None => (String::new(), queue),
        })
    }

    fn own_queue(&self, destination: &Destination) -> Option<String> {
        match destination {
            Destination::Source => Some(self.side.source.clone()),
            &Destination::Rung(delay) => Some(
                self.rungs.found(delay).map_or_else(|| self.side.rung(delay), |rung| rung.name),
            ),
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

    pub(super) fn note_unsent(
        &self,
        message: &Message,
        plan: &Plan,
        copy: &Republish,
        cause: &SendError,
    ) {
        let queue = self.source().queue();
        let destination = &copy.destination;
        let target = self.own_queue(destination).filter(|_| !plan.is_early());
        let target = target.unwrap_or_else(|| OTHER_TARGET.to_owned());
        match (cause, destination) {
            (SendError::NoRoom, _) => {}
            (SendError::NoSafeRung(_), _) => {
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
        let has_lost_its_key =
            is_a_copy && message.envelope().routing_key() != Driver::route_of(message).1;
        if has_lost_its_key
            && !self.side.is_temporary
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
