//! From an error to its verdict.

use tower::{
    BoxError,
    buffer::error::{Closed, ServiceError},
    load_shed::error::Overloaded,
    timeout::error::Elapsed,
};

use super::Outcome;
use crate::{
    Message, Verdict,
    error::{DynError, Mark, Marker, chain},
    format::names,
    message::AttemptState,
};

/// A service that marks no start looks like a queue, so a hang in one must not be deferred for ever.
const MOST_DEFERRED_TIMEOUTS: u32 = 10;

pub(super) fn classify(error: BoxError, message: &Message) -> Outcome {
    let mark =
        chain(&*error).find_map(|link| link.downcast_ref::<Marker>()).map(|marker| marker.mark);
    // The same errors can come out of a client that the handler called, and then it did run.
    let progress = message.progress();
    let before_the_start =
        |test: fn(&DynError) -> bool| progress != AttemptState::Started && chain(&*error).any(test);
    let buffer_failed = before_the_start(|link| link.is::<ServiceError>() || link.is::<Closed>());
    let was_shed = before_the_start(|link| link.is::<Overloaded>());
    let timed_out = before_the_start(|link| link.is::<Elapsed>());

    let failure = Outcome::retry(error).screened(message);
    match mark {
        _ if buffer_failed => failure.with_verdict(Verdict::Requeue),
        Some(Mark::Fatal) => failure.into_fatal(),
        Some(Mark::Unreadable) => {
            failure.with_verdict(Verdict::Park).with_preface("could not be decoded")
        }
        _ if message.source().shutdown().is_cancelled() => failure.with_verdict(Verdict::Requeue),
        Some(Mark::RetryAfter(delay)) => failure.with_delay(delay),
        None if was_shed || (timed_out && progress == AttemptState::Waiting) => {
            failure.with_verdict(Verdict::Defer)
        }
        None if timed_out && message.deferred_timeouts() < MOST_DEFERRED_TIMEOUTS => failure
            .with_verdict(Verdict::Defer)
            .with_header(names::TIMEOUTS, i64::from(message.deferred_timeouts()) + 1),
        None => failure,
    }
}
