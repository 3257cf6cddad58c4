use std::{error::Error as StdError, fmt, sync::Arc};

use tower::BoxError;
use tower_rabbitmq_layers::format::describe;

use super::{
    Report,
    said::{Difference, Said},
};

/// Why connecting, declaring or consuming failed. Its text names the cause, in the broker's own
/// words where there are any, and never holds a password.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    text: Arc<str>,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    report: Option<Report>,
    obstacle: Option<Obstacle>,
    said: Option<Arc<Said>>,
    /// In place of `text` for those outside the process, if that quotes the application's own error.
    public_text: Option<Arc<str>>,
}

/// A failure that is usually a mistake, but can also be a moment in a change that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// The connection has all the channels that it may have.
    NoChannel,
    /// Offsets of a stream that a reader is not given.
    Gap,
    /// An exclusive queue belongs to another connection. After a lost connection that may be our
    /// own, whose lock goes once the broker notices the loss.
    Lock,
    /// The broker refused the login, perhaps because only one side has the new password yet.
    Login,
    /// A certificate or a key cannot be used, perhaps because it is being replaced.
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    TlsFile,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, name, setting or input line is not valid.
    InvalidInput,
    /// The broker could not be reached, or the connection or channel was lost.
    Connection,
    /// The TLS handshake failed.
    Tls,
    /// The broker refused the login, the virtual host or the operation.
    AccessRefused,
    /// A queue or exchange does not exist.
    NotFound,
    /// A queue or exchange exists with other arguments, or is another connection's own. Or a stream
    /// is not the one that its checkpoint was taken on.
    Conflict,
    /// The shutdown began, or the broker was closed, first.
    Shutdown,
    /// A service's `poll_ready` or a task failed, or a message stopped a stream's reader. The error
    /// is the `source()`.
    Service,
    /// The bound passed with work unfinished. The messages are back on their queues.
    DrainCutShort,
    /// Reading a queue could use up its delivery limit, and that was not allowed.
    DeliveryLimit,
    /// A replay would make its queue drop messages.
    NoRoom,
    /// The broker did not confirm a replayed or imported message, or a file could not be used.
    Transfer,
    /// The credentials provider or the password file gave no secret, or a secret expired.
    Credentials,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, text: impl fmt::Display) -> Self {
        Self {
            kind,
            text: text.to_string().into(),
            source: None,
            report: None,
            obstacle: None,
            said: None,
            public_text: None,
        }
    }

    /// For a refusal in the broker's own words.
    pub(crate) fn of_the_broker(kind: ErrorKind, words: impl fmt::Display) -> Self {
        let error = Self::new(kind, words);
        Self { said: Said::parse(&error.text).map(Arc::new), ..error }
    }

    /// For an error of the application's code, which may hold a secret. Whoever gets it must log it.
    pub(crate) fn of_the_application(
        kind: ErrorKind,
        what: impl fmt::Display,
        source: impl Into<BoxError>,
    ) -> Self {
        Self::caused_by(kind, &what, source)
            .publicly(format_args!("{what}; the cause is in the log"))
    }

    pub(crate) fn publicly(self, text: impl fmt::Display) -> Self {
        Self { public_text: Some(text.to_string().into()), ..self }
    }

    /// What health may show of it.
    pub(crate) fn public_text(&self) -> &str {
        self.public_text.as_ref().unwrap_or(&self.text)
    }

    pub(crate) fn invalid(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    pub(crate) fn connection(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Connection, text)
    }

    /// For an exclusive queue that belongs to another connection.
    pub(crate) fn locked(text: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Conflict, text).with_obstacle(Obstacle::Lock)
    }

    pub(crate) fn with_obstacle(self, obstacle: Obstacle) -> Self {
        Self { obstacle: Some(obstacle), ..self }
    }

    pub(crate) fn caused_by(
        kind: ErrorKind,
        what: impl fmt::Display,
        source: impl Into<BoxError>,
    ) -> Self {
        let source = source.into();
        let error = Self::new(kind, format_args!("{what}: {}", describe(&*source)));
        Self { source: Some(source.into()), ..error }
    }

    pub(crate) fn context(self, what: impl fmt::Display) -> Self {
        self.reworded(|text| format!("{what}: {text}"))
    }

    pub(crate) fn with_hint(self, hint: impl fmt::Display) -> Self {
        self.reworded(|text| format!("{text}; {hint}"))
    }

    fn reworded(self, reword: impl Fn(&str) -> String) -> Self {
        let public_text = self.public_text.as_deref().map(|text| reword(text).into());
        Self { text: reword(&self.text).into(), public_text, ..self }
    }

    pub(crate) fn with_report(self, report: Report) -> Self {
        Self { report: Some(report), ..self }
    }

    pub(crate) fn said(&self) -> Option<&Said> {
        self.said.as_deref()
    }

    /// Whether a subscription was refused because it names an offset, and its queue is no stream.
    pub(crate) fn is_of_no_stream(&self) -> bool {
        matches!(self.said(), Some(Said::InvalidArgument { name, .. }) if name == "x-stream-offset")
    }

    /// Whether the broker closed the connection because its own code failed. It then gives no reason.
    pub(crate) fn is_a_crash(&self) -> bool {
        self.to_string() == "INTERNAL_ERROR"
    }

    pub(crate) fn is_of_a_dead_node(&self) -> bool {
        self.said() == Some(&Said::NodeIsDown)
    }

    /// How a declaration differs from what exists, if it was refused for that.
    pub(crate) fn difference(&self) -> Option<&Difference> {
        match self.said()? {
            Said::Differs(difference) => Some(difference),
            _ => None,
        }
    }

    /// Whether trying again is pointless until a person changes something.
    pub(crate) fn is_permanent(&self) -> bool {
        !matches!(
            self.kind,
            ErrorKind::Connection | ErrorKind::Tls | ErrorKind::NotFound | ErrorKind::Credentials
        )
    }

    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// How the drain went, if this error ended a consumer.
    pub fn report(&self) -> Option<&Report> {
        self.report.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Readable, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.text, self.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
