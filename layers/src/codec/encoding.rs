use tower::BoxError;

use crate::{Message, error::StillEncoded, format::frames::missing_layer, unreadable};

/// Celery and Spring put a character set in `content_encoding`. These leave nothing to undo.
const PLAIN: [&str; 7] = ["", "identity", "binary", "utf-8", "utf8", "ascii", "us-ascii"];

/// The error for a body that is not in its format at all. If it is encrypted, or has an encoding such
/// as gzip, that is the likelier cause, and comes first.
pub(crate) fn undecodable(message: &Message, cause: impl Into<BoxError>) -> BoxError {
    let encoding = message.properties().content_encoding.as_deref().unwrap_or_default().trim();
    let how = match missing_layer(message.body()) {
        Some(hint) => hint.to_owned(),
        None if PLAIN.iter().any(|plain| plain.eq_ignore_ascii_case(encoding)) => {
            return unreadable(cause).into();
        }
        None => format!("its content_encoding is {encoding:?}, and no layer has undone that"),
    };
    unreadable(StillEncoded { how, cause: cause.into() }).into()
}
