//! What becomes of a plan on a stream. A copy that went back there would reach every reader, and a
//! requeue would reach none. So what would come back runs again in place.

use std::{error::Error as StdError, fmt, time::Duration};

use tower_rabbitmq_layers::{
    Message, Verdict,
    driver::{Plan, Stage, Then},
    format::names,
};

use super::{Halt, pause, send::leads_back};
use crate::{
    consumer::{Context, facts::QueueKind},
    topology::SideQueues,
    wire::{Error, ErrorKind},
};

/// A wait in place holds up the stream, so health tells of one that is this long.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);

/// What a reader does with a message that its stack would dead-letter or park.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// It stops, with its checkpoint before that message, and makes no copy.
    #[default]
    Stop,
    /// It copies the message to `{stream}.dlq`, `{stream}.parked` or where the stack says, and reads
    /// on once the copy is confirmed.
    SetAside,
}

/// The message that [stopped](OnFailure::Stop) a reader. It is the `source()` of the reader's error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// Its offset.
    pub offset: u64,
    /// The reason that its dead letter would have had.
    pub reason: String,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Health and the log show this, and a reason may quote a body.
        let reason = format!("{:.500}", self.reason).replace(char::is_control, " ");
        write!(f, "the message at offset {} failed: {reason}", self.offset)
    }
}

impl StdError for Stopped {}

/// The offset that a stream gave the message. A copy keeps it, so its queue may be no stream.
pub(in crate::consumer) fn offset_of(message: &Message) -> Option<u64> {
    message.properties().headers.get(names::STREAM_OFFSET)?.as_i64()?.try_into().ok()
}

pub(in crate::consumer) fn is_on_a_stream(context: &Context, message: &Message) -> bool {
    match context.control.facts().kind {
        _ if context.options.on_stream_failure.is_some() => true,
        QueueKind::Unknown => {
            offset_of(message).is_some() && !SideQueues::is_for_set_aside(context.source().queue())
        }
        kind => kind == QueueKind::Stream,
    }
}

/// Leaves a plan that does not lead back to the stream, or halts.
pub(super) async fn keep_out_of_the_stream(
    context: &Context,
    message: &Message,
    plan: &mut Plan,
) -> Result<(), Halt> {
    let on_failure = context.options.on_stream_failure;
    let copy = match plan.then() {
        Then::Ack => return Ok(()),
        // An order layer hands back only what it cannot run in place, so the reader must start over from it.
        Then::HandBack if on_failure.is_some() && message.source().is_ordered() => return Ok(()),
        Then::HandBack => return Err(wait_to_run_again(message, Plan::REQUEUE_PAUSE).await),
        Then::Republish(copy) => copy,
    };
    if copy.purpose.sets_aside() && on_failure == Some(OnFailure::Stop) {
        return Err(Halt::Stop(stopped_by(message, plan)));
    }
    if !leads_back(context, message, &copy.destination) {
        return Ok(());
    }
    if plan.outcome().verdict() == Verdict::Ack {
        super::forget_destination(plan, message);
        return Ok(());
    }

    let wait = plan.wait_in_place().unwrap_or(plan.wait().max(Plan::REQUEUE_PAUSE));
    if on_failure.is_some() {
        return Err(wait_to_run_again(message, wait).await);
    }
    // A plain consumer keeps no place, so it would never see the message again after its drain or
    // the consumer timeout.
    if wait <= context.options.longest_wait
        && matches!(wait_to_run_again(message, wait).await, Halt::RunInPlace)
    {
        return Err(Halt::RunInPlace);
    }
    let given_up = plan
        .outcome()
        .clone()
        .into_fatal()
        .with_preface("its stream's consumer could not wait to run it again");
    Err(Halt::Replan(Box::new(Plan::of(given_up, message))))
}

fn stopped_by(message: &Message, plan: &Plan) -> Error {
    let (queue, offset) = (message.source().queue(), offset_of(message).unwrap_or_default());
    let stopped = Stopped { offset, reason: plan.outcome().reason() };
    tracing::warn!(queue, id = message.envelope().id(), "{stopped}");
    let public = Stopped { offset, reason: plan.outcome().public_reason(message) };
    Error::caused_by(ErrorKind::Service, format_args!("cannot read on in {queue:?}"), stopped)
        .publicly(format_args!("cannot read on in {queue:?}: {public}"))
}

async fn wait_to_run_again(message: &Message, wait: Duration) -> Halt {
    let _notice = (wait >= NOTABLE_WAIT).then(|| {
        let offset = offset_of(message).unwrap_or_default();
        let attempt = message.envelope().attempt();
        let reason = format!("offset {offset} waits {wait:.0?} after attempt {attempt}");
        message.source().degrade(reason)
    });
    pause(message, wait, Stage::Draining).await.err().unwrap_or(Halt::RunInPlace)
}
