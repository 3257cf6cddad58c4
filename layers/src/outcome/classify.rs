//! From errors and panics to verdicts, and to the words of a reason.

use std::{
    any::Any,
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
use crate::Message;

type DynError = dyn Error + 'static;

pub(super) fn classify(error: BoxError, message: &Message) -> Outcome {
    let mark =
        chain(&*error).find_map(|link| link.downcast_ref::<Marker>()).map(|marker| marker.mark);
    // The same errors can come out of a client that the handler called, and then it did run.
    let never_ran = !message.has_started();
    let has = |test: fn(&DynError) -> bool| never_ran && chain(&*error).any(test);

    let (verdict, delay) = match mark {
        _ if has(|link| link.is::<ServiceError>() || link.is::<Closed>()) => {
            (Verdict::Requeue, None)
        }
        Some(Mark::Fatal) => return Outcome::retry(error).into_fatal(),
        Some(Mark::Unreadable) => {
            let reason = format!("could not be decoded: {}", describe(&*error));
            return Outcome::park(error).with_reason(reason);
        }
        _ if message.source().shutdown().is_cancelled() => (Verdict::Requeue, None),
        Some(Mark::RetryAfter(delay)) => (Verdict::Retry, Some(delay)),
        None if has(|link| link.is::<Overloaded>()) => (Verdict::Defer, None),
        None if message.source().marks_starts().get() && has(|link| link.is::<Elapsed>()) => {
            (Verdict::Defer, None)
        }
        None => (Verdict::Retry, None),
    };
    let mut outcome = Outcome::retry(error).with_verdict(verdict);
    outcome.detail_mut().delay = delay;
    outcome
}

/// An error and its sources. Bounded, since nothing stops a chain from being a loop.
pub(crate) fn chain(error: &DynError) -> impl Iterator<Item = &DynError> {
    std::iter::successors(Some(error), |&link| link.source()).take(64)
}

/// An error's text, followed by that of each source that adds something.
pub fn describe(error: &DynError) -> String {
    let joined = || {
        chain(error).map(ToString::to_string).reduce(|text, link| {
            if text.contains(&link) { text } else { format!("{text}: {link}") }
        })
    };
    let text = catch_unwind(AssertUnwindSafe(joined)).ok().flatten();
    text.filter(|text| !text.is_empty()).unwrap_or_else(|| super::NO_REASON.to_owned())
}

/// Runs `f`, and turns a panic into an error with the panic's text, as the library does around
/// handlers. For a service that runs its user's code outside the message's own future.
///
/// # Errors
/// If `f` panics.
pub fn catch_panic<T>(f: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(f)).map_err(panic_error)
}

/// A caught panic as an error.
pub fn panic_error(payload: Box<dyn Any + Send>) -> BoxError {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    format!("panicked: {}", text.unwrap_or(super::NO_REASON)).into()
}
