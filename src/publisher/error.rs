use std::{fmt, sync::Arc};

use crate::{Error, ErrorKind, transport::Content};

/// Why a message was not confirmed.
#[derive(Clone, Debug)]
pub struct PublishError {
    kind: PublishErrorKind,
    detail: Arc<str>,
}

/// The kinds of [`PublishError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PublishErrorKind {
    /// No queue is bound for it, or the exchange does not exist. It is in no queue.
    Unroutable,
    /// A queue refused it, most likely because it is full. Others that it was routed to may have it.
    Nacked,
    /// Its body or its headers are past the limit. It was not sent.
    TooLarge,
    /// It could not be encoded, or has a name or header that is not allowed. It was not sent.
    Invalid,
    /// The broker is away, blocked or closed. It was not sent, so sending it again makes no duplicate.
    NotSent,
    /// It was sent and no confirm came. It may be in its queues, or get there later.
    Unknown,
}

impl PublishError {
    pub(crate) fn new(kind: PublishErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: detail.to_string().into() }
    }

    pub(crate) fn returned(content: &Content) -> Self {
        let detail = match content.exchange.as_str() {
            "" => format!("there is no queue {:?}", content.routing_key),
            exchange => {
                format!("no queue is bound to {exchange:?} for the key {:?}", content.routing_key)
            }
        };
        Self::new(PublishErrorKind::Unroutable, detail)
    }

    pub(crate) fn nacked() -> Self {
        Self::new(PublishErrorKind::Nacked, "a queue may be full")
    }

    /// For a failure before anything was written.
    pub(crate) fn from_error(error: &Error) -> Self {
        let is_missing = error.kind() == ErrorKind::NotFound;
        Self::new(
            if is_missing { PublishErrorKind::Unroutable } else { PublishErrorKind::NotSent },
            error,
        )
    }

    /// The kind of failure.
    pub fn kind(&self) -> PublishErrorKind {
        self.kind
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            PublishErrorKind::Unroutable => "the message is unroutable",
            PublishErrorKind::Nacked => "the broker refused the message",
            PublishErrorKind::TooLarge => "the message is too large",
            PublishErrorKind::Invalid => "the message is not valid",
            PublishErrorKind::NotSent => "the message was not sent",
            PublishErrorKind::Unknown => "the message may or may not have arrived",
        };
        write!(f, "{what}: {}", self.detail)
    }
}

impl std::error::Error for PublishError {}
