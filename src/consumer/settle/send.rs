//! Gets one copy to its destination, and says so when that fails.

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::timeout_at;
use tower_rabbitmq_layers::{
    Destination, Message, Observation, Outcome, PublishError,
    driver::{Driver, Plan, Purpose, Republish},
    format::{limits::check_name, names},
};

use super::{
    copy,
    rungs::{declaring_connection, rung},
};
use crate::{
    consumer::{
        Context,
        state::remedy::{CopyFailure, is_missing},
    },
    link::declaring::declare_available,
    topology::rung::inlet_of,
    wire::{Content, Error, ErrorKind, bare, refusal::not_sent},
};

/// A layer can compute destinations without limit, and labels must not.
const OTHER_TARGET: &str = "other";

/// What the copies of one consumer share.
#[derive(Default)]
pub(in crate::consumer) struct Copying {
    /// Many copies find a queue missing at once, and one at a time declares it.
    declaring: tokio::sync::Mutex<()>,
    has_warned_of_key: AtomicBool,
}

pub(super) enum SendError {
    Publish(PublishError),
    NoRoom,
    NoSafeRung(Error),
}

impl SendError {
    pub(super) fn is_of_something_missing(&self) -> bool {
        matches!(self, Self::Publish(cause) if is_missing(cause.kind()))
    }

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
            Self::NoSafeRung(cause) => f.write_str(cause.public_text()),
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

/// Once the copy has been written, this waits for its confirm however late that is.
pub(super) async fn send(
    context: &Context,
    message: &Message,
    plan: &Plan,
    republish: &Republish,
) -> Result<(), SendError> {
    match send_first(context, message, plan, republish).await {
        Err(miss) if miss.is_of_something_missing() => {
            Box::pin(mend_and_send(context, message, plan, republish, miss)).await
        }
        sent => sent,
    }
}

/// The rung of an early message is named by its headers, which any publisher can set.
fn may_declare(context: &Context, plan: &Plan) -> bool {
    context.options.declare && !plan.is_early()
}

pub(super) async fn send_first(
    context: &Context,
    message: &Message,
    plan: &Plan,
    republish: &Republish,
) -> Result<(), SendError> {
    let first =
        address(context, message, &republish.destination, may_declare(context, plan), false)
            .await?;
    send_to(context, first, message, plan, republish).await
}

/// What a copy finds missing is declared then, which covers first use and deletion alike.
pub(super) async fn mend_and_send(
    context: &Context,
    message: &Message,
    plan: &Plan,
    republish: &Republish,
    miss: SendError,
) -> Result<(), SendError> {
    let (destination, sent) = (&republish.destination, Err(miss));
    let steps = match destination {
        Destination::Rung(_) => Vec::new(),
        _ if !context.options.declare => return sent,
        Destination::DeadLetter | Destination::Parked => context.side_queues().declare_set_aside(),
        Destination::Source if context.has_inlet() => context.side.declare_inlet().into(),
        _ => return sent,
    };
    let declaring = async {
        let _one_at_a_time = context.copying.declaring.lock().await;
        declare_available(&*declaring_connection(context).await?, &steps).await
    };
    if let Err(cause) = in_time(context, declaring).await {
        tracing::warn!(%cause, "cannot make a missing queue");
        return sent;
    }
    let address = address(context, message, destination, may_declare(context, plan), true).await?;
    send_to(context, address, message, plan, republish).await
}

/// It is no `async fn`, whose future would keep room for `asking` beside the box.
fn in_time<T>(
    context: &Context,
    asking: impl Future<Output = Result<T, Error>>,
) -> impl Future<Output = Result<T, Error>> {
    let answer = Box::pin(timeout_at(context.broker.outbound().deadline(), asking));
    async { answer.await.unwrap_or_else(|_| Err(Error::connection("the broker did not answer"))) }
}

async fn send_to(
    context: &Context,
    (exchange, routing_key): (String, String),
    message: &Message,
    plan: &Plan,
    republish: &Republish,
) -> Result<(), SendError> {
    let make = |frame_size| {
        let version = || context.control.facts().version;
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
    context.broker.outbound().send_patiently(make).await
}

/// The exchange and the routing key.
async fn address(
    context: &Context,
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
            let source = &context.side.source;
            (context.has_inlet().then(|| inlet_of(source)), source.clone())
        }
        &Destination::Rung(delay) => {
            let rung = in_time(context, rung(context, delay, may_declare, was_missing)).await?;
            (rung.has_inlet.then(|| rung.name.clone()), rung.name)
        }
        own => (None, own_queue(context, own).unwrap_or_else(|| context.side.dead_letter())),
    };
    Ok(match inlet.filter(|_| check_name(key).is_ok()) {
        Some(inlet) => (inlet, key.to_owned()),
        None => (String::new(), queue),
    })
}

fn own_queue(context: &Context, destination: &Destination) -> Option<String> {
    match destination {
        Destination::Source => Some(context.side.source.clone()),
        &Destination::Rung(delay) => Some(
            context.rungs.found(delay).map_or_else(|| context.side.rung(delay), |rung| rung.name),
        ),
        Destination::DeadLetter => Some(context.side.dead_letter()),
        Destination::Parked => Some(context.side.parked()),
        _ => None,
    }
}

/// Whether a copy that is sent to `destination` would come back to the message's own queue.
///
/// AMQP cannot list bindings. A copy that comes back by one that this process did not declare
/// arrives by that very route, and so is not copied there a second time.
pub(super) fn leads_back(context: &Context, message: &Message, destination: &Destination) -> bool {
    let own = message.source().queue();
    match destination {
        Destination::Queue(queue) => queue == own,
        Destination::Exchange { name, routing_key } => {
            let key = routing_key.as_deref().unwrap_or(message.envelope().routing_key());
            (name.is_empty() && key == own)
                || Driver::route_of(message) == (name, key)
                || context.broker.declared().may_route(name, key, own)
        }
        side => side.leads_back(),
    }
}

/// Where a copy goes, as words for a sentence.
pub(super) fn describe(context: &Context, destination: &Destination) -> String {
    match destination {
        Destination::Exchange { name, .. } => format!("the exchange {name:?}"),
        Destination::Queue(queue) => format!("the queue {queue:?}"),
        own => format!("the queue {:?}", own_queue(context, own).unwrap_or_default()),
    }
}

/// Makes the series that failed copies count in, for the targets that are known by now.
pub(in crate::consumer) fn zero_failure_counters(context: &Context) {
    let side = &context.side;
    let of_policy = context.options.rungs.iter().flat_map(|it| side.rungs_of(it)).flatten();
    let mut rungs = context.broker.declared().rungs(side);
    rungs.extend(of_policy.map(|delay| side.rung(delay)));
    for rung in &rungs {
        context.metrics.missed_rungs(rung.clone()).increment(0);
    }
    let always = [side.source.clone(), side.dead_letter(), side.parked(), OTHER_TARGET.into()];
    for target in always.into_iter().chain(rungs) {
        context.metrics.failed_forwards(target).increment(0);
    }
}

pub(super) fn note_unsent(
    context: &Context,
    message: &Message,
    plan: &Plan,
    copy: &Republish,
    cause: &SendError,
) {
    let queue = context.source().queue();
    let destination = &copy.destination;
    let target = own_queue(context, destination).filter(|_| !plan.is_early());
    let target = target.unwrap_or_else(|| OTHER_TARGET.to_owned());
    match (cause, destination) {
        (SendError::NoRoom, _) => {}
        (SendError::NoSafeRung(_), _) => {
            tracing::warn!(rung = target, %cause, "the message waits in the consumer");
            let reason = format!("a retry waits in the consumer: {cause}");
            context.source().report(Observation::Trouble(&reason));
            context.metrics.missed_rungs(target).increment(1);
        }
        (SendError::Publish(cause), Destination::Rung(_)) if is_missing(cause.kind()) => {
            tracing::warn!(
                rung = target,
                "the rung is missing, so the message waits in the consumer"
            );
            context.metrics.missed_rungs(target).increment(1);
        }
        (SendError::Publish(_), _) => {
            let id = message.envelope().id();
            tracing::warn!(queue, id, ?destination, %cause, "a forward failed; the message is kept");
            context.metrics.failed_forwards(target).increment(1);
        }
    }
}

pub(super) fn note_rejected(context: &Context, message: &Message) {
    let queue = context.source().queue();
    let is_a_copy = message.properties().headers.contains_key(names::FIRST_ROUTING_KEY);
    let has_lost_its_key =
        is_a_copy && message.envelope().routing_key() != Driver::route_of(message).1;
    if has_lost_its_key
        && !context.side.is_temporary
        && !context.copying.has_warned_of_key.swap(true, Relaxed)
    {
        tracing::warn!(
            queue,
            "a retried message is rejected under the queue's name as its routing key, and is \
             dropped unless the dead-letter exchange routes that; `tower-rabbitmq doctor \
             --reject-failures` checks it"
        );
    }
}

pub(super) fn note_run_in_place(context: &Context, cause: &SendError) {
    context
        .source()
        .report(Observation::Trouble(&format!("a message runs again in place: {cause}")));
}

pub(super) fn note_failed_publish(context: &Context, message: &Message, cause: &PublishError) {
    let queue = context.source().queue();
    let id = message.envelope().id();
    // A codec's error may quote a secret body, and an outcome knows what to withhold.
    let cause = Outcome::from_result(Err::<(), _>(cause.clone()), message).error_text();
    tracing::warn!(queue, id, %cause, "a publish of an outcome failed");
    context.metrics.failed_forwards(OTHER_TARGET.to_owned()).increment(1);
}

/// Without its count, such a copy could go round for ever.
fn counts_a_failure(copy: &Republish) -> bool {
    let counts_a_timeout =
        || copy.header_edits.iter().any(|(name, value)| name == names::TIMEOUTS && value.is_some());
    copy.purpose == Purpose::Retry || (copy.purpose == Purpose::Defer && counts_a_timeout())
}
