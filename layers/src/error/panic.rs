use std::{
    any::Any,
    error::Error,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use tower::BoxError;

use super::NO_REASON;

/// A handler or a layer panicked. [`Outcome::find_error`](crate::Outcome::find_error) finds it.
#[derive(Clone, Debug)]
pub struct Panicked(String);

impl Panicked {
    /// The error for what `catch_unwind` caught.
    pub fn new(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self(text.unwrap_or(NO_REASON).to_owned())
    }

    /// The panic's message.
    pub fn text(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Panicked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "panicked: {}", self.0)
    }
}

impl Error for Panicked {}

/// Runs `f`, and turns a panic into a [`Panicked`] error, as the library does around
/// handlers. For a service that runs its user's code outside the message's own future.
///
/// # Errors
/// If `f` panics.
pub fn catch_panic<T>(f: impl FnOnce() -> T) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(f)).map_err(|payload| Panicked::new(payload).into())
}
