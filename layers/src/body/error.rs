use std::{error::Error, fmt};

use tower::BoxError;

/// Why a body was not encoded or decoded. [`Outcome::find_error`](crate::Outcome::find_error) finds
/// it. Its text holds no key and nothing of the body.
#[derive(Debug)]
pub struct BodyError {
    kind: BodyErrorKind,
    detail: String,
    source: Option<BoxError>,
}

/// The kinds of [`BodyError`]. In a stack, all but the last park the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BodyErrorKind {
    /// It is cut short or damaged, or is not in the format that its properties name.
    Malformed,
    /// It is past a limit on its size.
    TooLarge,
    /// It is not encrypted, and has to be.
    NotEncrypted,
    /// The keyring lacks the key that it names.
    UnknownKey,
    /// It was changed, or written with another key of the same id. The two cannot be told apart.
    NotAuthentic,
    /// The store does not have it.
    Missing,
    /// Another step had to come first: a layer is missing, or the layers are in the wrong order.
    WrongOrder,
    /// The store failed or did not answer. It is safe to try again.
    StoreUnavailable,
}

impl BodyError {
    pub(super) fn new(kind: BodyErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: detail.to_string(), source: None }
    }

    pub(super) fn too_large(what: &str, limit: usize, layer: &str) -> Self {
        let detail = format!("{what} is over the limit of {limit} bytes (`{layer}::max_size`)");
        Self::new(BodyErrorKind::TooLarge, detail)
    }

    pub(super) fn caused_by(mut self, source: impl Into<BoxError>) -> Self {
        self.source = Some(source.into());
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> BodyErrorKind {
        self.kind
    }
}

impl fmt::Display for BodyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl Error for BodyError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
