//! What may be said of an error when its message's body is secret.

use std::{error::Error, str::Utf8Error};

use tower::{load_shed::error::Overloaded, timeout::error::Elapsed};

use super::classify::{chain, describe};
use crate::{
    PublishError,
    body::BodyError,
    codec::{JsonError, StillEncoded},
    handler::Panicked,
    park::TooLarge,
};

pub(crate) const WITHHELD: &str = "the error's text is withheld, since it may quote a secret body";

type DynError = dyn Error + 'static;

/// The words of those links of `error` whose type shows that they quote no body.
pub(crate) fn without_secrets(error: &DynError) -> Option<String> {
    chain(error).filter_map(harmless_text).reduce(|text, link| format!("{text}: {link}"))
}

fn harmless_text(link: &DynError) -> Option<String> {
    let is_harmless = link.is::<JsonError>()
        || link.is::<StillEncoded>()
        || link.is::<Utf8Error>()
        || link.is::<TooLarge>()
        || link.is::<Elapsed>()
        || link.is::<Overloaded>();
    if is_harmless {
        Some(link.to_string())
    } else if let Some(error) = link.downcast_ref::<PublishError>() {
        Some(error.harmless_text())
    } else if link.is::<BodyError>() {
        // Its sources are a decompressor's fixed words, or come from a store, which sees no plaintext.
        Some(describe(link))
    } else {
        link.is::<Panicked>().then(|| format!("panicked: {WITHHELD}"))
    }
}
