//! The broker's, lapin's and the socket's failures, as ours.

use std::io;

use super::{
    protocol::{
        ACCESS_REFUSED, COMMAND_INVALID, NOT_ALLOWED, NOT_FOUND, NOT_IMPLEMENTED,
        PRECONDITION_FAILED, RESOURCE_LOCKED,
    },
    read::Close,
};
use crate::wire::{Error, ErrorKind, refusal, said::Said};

pub(super) fn from_close(close: &Close) -> Error {
    from_reply(close.code, &close.text)
}

pub(super) fn from_lapin(error: &lapin::Error) -> Error {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(refusal) => {
            from_reply(refusal.get_id(), refusal.get_message().as_str())
        }
        _ => Error::connection(error),
    }
}

pub(super) fn from_io(error: &io::Error) -> Error {
    #[cfg(feature = "tls")]
    if let Some(cause) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
        return Error::new(
            ErrorKind::Tls,
            format_args!("TLS failed: {}", super::tls::explain(cause)),
        );
    }
    Error::connection(error)
}

pub(super) fn connection_closed() -> Error {
    Error::connection("the connection was closed")
}

fn from_reply(code: u16, words: &str) -> Error {
    let words = words.replace(char::is_control, " ");
    let kind = match (code, Said::parse(&words)) {
        (RESOURCE_LOCKED, _) => return Error::locked(words),
        (_, Some(Said::Deprecated { feature })) if feature == "transient_nonexcl_queues" => {
            return refusal::transient_queue(&words);
        }
        (_, Some(Said::Deprecated { .. })) => ErrorKind::InvalidInput,
        (_, Some(Said::LimitIsReached | Said::ChannelLimit(_))) => ErrorKind::Connection,
        (ACCESS_REFUSED | NOT_ALLOWED, _) => ErrorKind::AccessRefused,
        (NOT_FOUND, _) => ErrorKind::NotFound,
        (PRECONDITION_FAILED, _) => ErrorKind::Conflict,
        (COMMAND_INVALID | NOT_IMPLEMENTED, _) => ErrorKind::InvalidInput,
        // An internal error, such as a timeout within the cluster, may pass.
        _ => ErrorKind::Connection,
    };
    Error::of_the_broker(kind, words)
}
