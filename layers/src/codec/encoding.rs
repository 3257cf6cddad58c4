use tower::BoxError;

use crate::{
    Message,
    error::StillEncoded,
    format::{frames::missing_layer, names},
    unreadable,
};

/// Celery and Spring put a character set in `content_encoding`. These leave nothing to undo.
const PLAIN: [&str; 7] = ["", "identity", "binary", "utf-8", "utf8", "ascii", "us-ascii"];

/// The error for a body that is not in its format at all. If it is encrypted, or has an encoding such
/// as gzip, that is the likelier cause, and comes first.
pub(crate) fn undecodable(message: &Message, cause: impl Into<BoxError>) -> BoxError {
    let encoding = message.properties().content_encoding.as_deref().unwrap_or_default().trim();
    let compression =
        message.header(names::CELERY_COMPRESSION).and_then(|it| it.as_str()).unwrap_or_default();
    let how = match missing_layer(message.body()) {
        Some(hint) => hint.to_owned(),
        None if !compression.is_empty() => {
            format!(
                "its compression header says {compression:?}, and no CompressionLayer has undone that"
            )
        }
        None if PLAIN.iter().any(|plain| plain.eq_ignore_ascii_case(encoding)) => {
            return unreadable(cause).into();
        }
        None => format!("its content_encoding is {encoding:?}, and no layer has undone that"),
    };
    unreadable(StillEncoded { how, cause: cause.into() }).into()
}
