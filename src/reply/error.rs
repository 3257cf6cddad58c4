use std::{error::Error, fmt, sync::Arc};

use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

/// Why a request got no answer that could be used.
#[derive(Clone, Debug)]
pub struct RequestError {
    kind: RequestErrorKind,
    detail: Arc<str>,
    source: Option<PublishError>,
}

/// The kinds of [`RequestError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RequestErrorKind {
    /// No queue is bound for the request, or its exchange does not exist. It will not run.
    Unroutable,
    /// It is invalid or too large, or the broker is away, blocked or closed. It will not run.
    NotSent,
    /// A queue refused it, most likely because it is full. Others that it was routed to may have it.
    Nacked,
    /// No reply came in time. The request may have run, or may still.
    TimedOut,
    /// The reply queue went, usually with its connection. The request may have run, or may still.
    ConnectionLost,
    /// The responder failed for good, and [said why](RequestError::reason).
    Failed,
    /// A reply came, and cannot be read.
    Undecodable,
}

impl RequestError {
    /// An error of this kind, for a stand-in for a requester.
    pub fn new(kind: RequestErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: detail.to_string().into(), source: None }
    }

    /// The kind of failure.
    pub fn kind(&self) -> RequestErrorKind {
        self.kind
    }

    /// The responder's own words, if it [failed](RequestErrorKind::Failed). The error's text has
    /// them too, with control characters escaped.
    pub fn reason(&self) -> Option<&str> {
        (self.kind == RequestErrorKind::Failed).then_some(&self.detail)
    }
}

/// The publish error becomes the `source()`.
impl From<PublishError> for RequestError {
    fn from(cause: PublishError) -> Self {
        let kind = match cause.kind() {
            PublishErrorKind::Unroutable => RequestErrorKind::Unroutable,
            PublishErrorKind::Nacked => RequestErrorKind::Nacked,
            PublishErrorKind::NotSent | PublishErrorKind::Invalid | PublishErrorKind::TooLarge => {
                RequestErrorKind::NotSent
            }
            // With no confirm the reply may still come, so such a call ends only at its timeout.
            _ => RequestErrorKind::TimedOut,
        };
        Self { kind, detail: cause.to_string().into(), source: Some(cause) }
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            RequestErrorKind::Unroutable | RequestErrorKind::NotSent | RequestErrorKind::Nacked => {
                "cannot send the request: "
            }
            RequestErrorKind::TimedOut => "no reply came in time: ",
            RequestErrorKind::ConnectionLost => "the reply queue was lost: ",
            RequestErrorKind::Failed => "the responder failed: ",
            RequestErrorKind::Undecodable => "the reply cannot be read: ",
        })?;
        // Another program wrote some of these, and they end up in logs and terminals.
        self.detail.chars().try_for_each(|character| {
            if character.is_control() {
                write!(f, "{}", character.escape_default())
            } else {
                write!(f, "{character}")
            }
        })
    }
}

impl Error for RequestError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_ref().map(|source| source as _)
    }
}
