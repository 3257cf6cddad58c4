//! What may be said of an error to whoever is outside the process, such as a request's caller.

use std::{error::Error, fmt};

use tower::BoxError;

use super::{
    DynError, Panicked, chain,
    withheld::{QuotesNoBody, harmless_text},
};

/// Words that a handler wrote out itself. Any other error, a formatted string too, may hold a secret.
struct Given(BoxError);

pub(crate) fn boxed<E: Into<BoxError>>(error: E) -> BoxError {
    let is_given = typeid::of::<E>() == typeid::of::<&str>();
    if is_given { Box::new(Given(error.into())) } else { error.into() }
}

/// The words of those links of `error` that a handler gave, or that are the library's own and quote no
/// value. Where the body is secret, the first may be a slice of it, and are left out.
pub(crate) fn public_text(error: &DynError, is_body_secret: bool) -> Option<String> {
    let words = |link: &DynError| match link {
        _ if link.is::<Given>() => (!is_body_secret).then(|| link.to_string()),
        // Not its sources, which may be a store's own errors.
        _ if link.is::<QuotesNoBody>() => Some(link.to_string()),
        _ if link.is::<Panicked>() => None,
        _ => harmless_text(link),
    };
    chain(error).filter_map(words).reduce(|text, link| format!("{text}: {link}"))
}

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for Given {}
