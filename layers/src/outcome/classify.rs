//! From errors and panics to verdicts, and to the words of a reason.

use std::{
    error::Error,
    panic::{AssertUnwindSafe, catch_unwind},
};

use tower::{
    BoxError,
    buffer::error::{Closed, ServiceError},
    load_shed::error::Overloaded,
    timeout::error::Elapsed,
};

use super::{
    Outcome, Verdict,
    mark::{Mark, Marker},
};
use crate::{
    Message,
    codec::JsonError,
    format::{NO_REASON, names},
    handler::Panicked,
    message::Progress,
};

/// A service that marks no start looks like a queue, so a hang in one must not be deferred for ever.
const MOST_DEFERRED_TIMEOUTS: u32 = 10;

type DynError = dyn Error + 'static;

pub(super) fn classify(error: BoxError, message: &Message) -> Outcome {
    let mark =
        chain(&*error).find_map(|link| link.downcast_ref::<Marker>()).map(|marker| marker.mark);
    // The same errors can come out of a client that the handler called, and then it did run.
    let progress = message.progress();
    let before_the_start =
        |test: fn(&DynError) -> bool| progress != Progress::Started && chain(&*error).any(test);
    let buffer_failed = before_the_start(|link| link.is::<ServiceError>() || link.is::<Closed>());
    let was_shed = before_the_start(|link| link.is::<Overloaded>());
    let timed_out = before_the_start(|link| link.is::<Elapsed>());

    let failure = Outcome::retry(error).screened(message);
    match mark {
        _ if buffer_failed => failure.with_verdict(Verdict::Requeue),
        Some(Mark::Fatal) => failure.into_fatal(),
        Some(Mark::Unreadable) => {
            let reason = format!("could not be decoded: {}", failure.error_text());
            failure.with_verdict(Verdict::Park).with_reason(reason)
        }
        _ if message.source().shutdown().is_cancelled() => failure.with_verdict(Verdict::Requeue),
        Some(Mark::RetryAfter(delay)) => failure.with_delay(delay),
        None if was_shed || (timed_out && progress == Progress::Waiting) => {
            failure.with_verdict(Verdict::Defer)
        }
        None if timed_out && message.deferred_timeouts() < MOST_DEFERRED_TIMEOUTS => failure
            .with_verdict(Verdict::Defer)
            .with_header(names::TIMEOUTS, i64::from(message.deferred_timeouts()) + 1),
        None => failure,
    }
}

/// An error and its sources. Bounded, since nothing stops a chain from being a loop.
pub(crate) fn chain(error: &DynError) -> impl Iterator<Item = &DynError> {
    std::iter::successors(Some(error), |&link| link.source()).take(64)
}

/// An error's text, followed by that of each source that adds something.
pub fn describe(error: &DynError) -> String {
    // serde's own text quotes the body, and the `JsonError` above it has said the rest.
    let shown = chain(error).scan(false, |is_hidden, link| {
        (!std::mem::replace(is_hidden, link.is::<JsonError>())).then_some(link)
    });
    let joined = || {
        shown.map(ToString::to_string).reduce(|text, link| {
            if text.contains(&link) { text } else { format!("{text}: {link}") }
        })
    };
    let text = catch_unwind(AssertUnwindSafe(joined)).ok().flatten();
    text.filter(|text| !text.is_empty()).unwrap_or_else(|| NO_REASON.to_owned())
}

/// Runs `f`, and turns a panic into a [`Panicked`] error, as the library does around
/// handlers. For a service that runs its user's code outside the message's own future.
///
/// # Errors
/// If `f` panics.
pub fn catch_panic<T>(f: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(f)).map_err(|payload| Panicked::new(payload).into())
}
