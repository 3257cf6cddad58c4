//! What may be said of an error when its message's body is secret.

use std::{error::Error, fmt, str::Utf8Error};

use tower::{BoxError, load_shed::error::Overloaded, timeout::error::Elapsed};

use super::{DynError, JsonError, Panicked, PublishError, chain, describe};

pub(crate) const WITHHELD: &str = "the error's text is withheld, since it may quote a secret body";

/// The words of those links of `error` whose type shows that they quote no body.
pub(crate) fn without_secrets(error: &DynError) -> Option<String> {
    chain(error).filter_map(harmless_text).reduce(|text, link| format!("{text}: {link}"))
}

pub(super) fn harmless_text(link: &DynError) -> Option<String> {
    let is_harmless = link.is::<JsonError>()
        || link.is::<StillEncoded>()
        || link.is::<Utf8Error>()
        || link.is::<Elapsed>()
        || link.is::<Overloaded>();
    if is_harmless {
        Some(link.to_string())
    } else if let Some(error) = link.downcast_ref::<PublishError>() {
        Some(error.harmless_text())
    } else if link.is::<QuotesNoBody>() {
        Some(describe(link))
    } else {
        link.is::<Panicked>().then(|| format!("panicked: {WITHHELD}"))
    }
}

/// Vouches that neither `error` nor its sources quote a body, so that it keeps its words where those of
/// others are [withheld](crate::Message::withhold_error_text). Its own words, and not its sources', are
/// also [public](crate::Outcome::public_reason).
pub fn quotes_no_body(error: impl Into<BoxError>) -> BoxError {
    Box::new(QuotesNoBody(error.into()))
}

#[derive(Debug)]
pub(super) struct QuotesNoBody(BoxError);

impl fmt::Display for QuotesNoBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for QuotesNoBody {
    fn source(&self) -> Option<&DynError> {
        Some(&*self.0)
    }
}

/// A body could not be read, most likely because no layer has decoded it.
#[derive(Debug)]
pub(crate) struct StillEncoded {
    pub(crate) how: String,
    pub(crate) cause: BoxError,
}

impl fmt::Display for StillEncoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.how)
    }
}

impl Error for StillEncoded {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}
