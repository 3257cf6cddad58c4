//! Errors: the marks that choose a verdict, panics, and how an error is put into words.

mod given;
mod json;
mod mark;
mod panic;
mod publish;
mod withheld;

use std::{
    any::Any,
    error::Error,
    panic::{AssertUnwindSafe, catch_unwind},
};

use tower::BoxError;

pub(crate) use self::{
    given::{boxed, public_text},
    json::JsonError,
    mark::{Mark, Marker},
    withheld::{StillEncoded, WITHHELD, without_secrets},
};
pub use self::{
    mark::{MarkedError, fatal, retry_after, unreadable},
    panic::{Panicked, catch_panic},
    publish::{PublishError, PublishErrorKind},
    withheld::quotes_no_body,
};

/// What stands in a reason where there is no error, or it has no text.
pub const NO_REASON: &str = "no reason given";

pub(crate) type DynError = dyn Error + 'static;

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

/// Boxes an error so that [`find_error`](crate::Outcome::find_error) still finds its type.
///
/// For an `anyhow::Error`, `into()` would hide the type of the error inside. This unwraps it
/// instead, at the cost of its backtrace. Handlers, batches and `from_fn` do so by themselves.
pub fn box_error<E: Into<BoxError> + 'static>(error: E) -> BoxError {
    let mut error = Some(error);
    let as_anyhow = (&mut error as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>();
    match as_anyhow.and_then(Option::take) {
        Some(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
        None => error.expect("only an anyhow error is taken").into(),
    }
}
