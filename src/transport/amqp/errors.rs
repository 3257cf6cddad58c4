//! The broker's, lapin's and the socket's failures, as ours.

use std::io;

use super::{
    protocol::{
        ACCESS_REFUSED, COMMAND_INVALID, INTERNAL_ERROR, NOT_ALLOWED, NOT_FOUND, NOT_IMPLEMENTED,
        PRECONDITION_FAILED, RESOURCE_LOCKED,
    },
    read::Close,
};
use crate::wire::{Error, ErrorKind, refusal};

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
    if error.get_ref().is_some_and(|inner| inner.is::<tokio_rustls::rustls::Error>()) {
        return Error::new(ErrorKind::Tls, format_args!("TLS failed: {error}"));
    }
    Error::connection(error)
}

pub(super) fn connection_closed() -> Error {
    Error::connection("the connection was closed")
}

fn from_reply(code: u16, words: &str) -> Error {
    let words = words.replace(char::is_control, " ");
    let kind = match code {
        RESOURCE_LOCKED => return Error::locked(words),
        INTERNAL_ERROR if words.contains("transient_nonexcl_queues") => {
            return refusal::transient_queue(&words);
        }
        // Other internal errors, such as a timeout within the cluster, may pass.
        INTERNAL_ERROR if words.contains("deprecated") => ErrorKind::InvalidInput,
        ACCESS_REFUSED => ErrorKind::AccessRefused,
        NOT_FOUND => ErrorKind::NotFound,
        PRECONDITION_FAILED => ErrorKind::Conflict,
        // The same code refuses a virtual host, for good, and one connection too many, for now.
        NOT_ALLOWED if !words.contains("limit") => ErrorKind::AccessRefused,
        COMMAND_INVALID | NOT_IMPLEMENTED => ErrorKind::InvalidInput,
        _ => ErrorKind::Connection,
    };
    Error::new(kind, words)
}
