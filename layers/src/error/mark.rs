use std::{error::Error, fmt, time::Duration};

use tower::BoxError;

use super::boxed;

/// Marks an error as one that no retry will cure: the message goes straight to the dead-letter queue.
///
/// ```
/// # use tower_rabbitmq_layers::{fatal, BoxError};
/// async fn count(text: String) -> Result<(), BoxError> {
///     let _count: u32 = text.parse().map_err(fatal)?;
///     Ok(())
/// }
/// ```
pub fn fatal(error: impl Into<BoxError>) -> MarkedError {
    MarkedError(Marker { mark: Mark::Fatal, error: boxed(error) })
}

/// Marks an error as "this message cannot be read": the message is parked.
pub fn unreadable(error: impl Into<BoxError>) -> MarkedError {
    MarkedError(Marker { mark: Mark::Unreadable, error: boxed(error) })
}

/// Marks an error with the wait before the next attempt, in place of the policy's.
pub fn retry_after(error: impl Into<BoxError>, delay: Duration) -> MarkedError {
    MarkedError(Marker { mark: Mark::RetryAfter(delay), error: boxed(error) })
}

/// An error from [`fatal`], [`unreadable`] or [`retry_after`].
///
/// It reads as the error inside. The mark is found under any wrapper that keeps `source()`.
pub struct MarkedError(Marker);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Mark {
    Fatal,
    Unreadable,
    RetryAfter(Duration),
}

/// One link down the chain, because `anyhow` and transparent wrappers hide the top error's type.
#[derive(Debug)]
pub(crate) struct Marker {
    pub(crate) mark: Mark,
    error: BoxError,
}

impl fmt::Debug for MarkedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MarkedError").field(&self.0.mark).field(&self.0.error).finish()
    }
}

impl fmt::Display for MarkedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for MarkedError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl Error for Marker {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.error)
    }
}
