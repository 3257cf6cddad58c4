use std::{any::Any, error::Error, fmt};

use tower::BoxError;

use crate::format::NO_REASON;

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

/// Boxes an error so that [`find_error`](crate::Outcome::find_error) still finds its type.
///
/// For an `anyhow::Error`, `into()` would hide the type of the error inside. This unwraps it
/// instead, at the cost of its backtrace. Handlers, batches and `from_fn` do so by themselves.
pub fn box_error<E: Into<BoxError> + 'static>(error: E) -> BoxError {
    let mut error = Some(error);
    let as_anyhow = (&mut error as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>();
    match as_anyhow.and_then(Option::take) {
        Some(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
        None => error.expect("only an anyhow error is taken").into(),
    }
}
