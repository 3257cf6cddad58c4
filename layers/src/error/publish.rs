use std::{error::Error, fmt, sync::Arc};

use super::describe;

const UNENCODABLE: &str = "the body cannot be encoded";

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
    /// An error of this kind, for a transport or a stand-in for a publisher.
    pub fn new(kind: PublishErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: detail.to_string().into() }
    }

    /// The kind of failure.
    pub fn kind(&self) -> PublishErrorKind {
        self.kind
    }

    pub(crate) fn unencodable(cause: &(dyn Error + 'static)) -> Self {
        Self::new(PublishErrorKind::Invalid, format_args!("{UNENCODABLE}: {}", describe(cause)))
    }

    /// Its text without a codec's own words, which may quote the value.
    pub(super) fn harmless_text(&self) -> String {
        let detail = if self.detail.starts_with(UNENCODABLE) { UNENCODABLE } else { &self.detail };
        Self::new(self.kind, detail).to_string()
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

impl Error for PublishError {}
