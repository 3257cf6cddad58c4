use tower::{BoxError, Service};

use crate::{Message, Outcome};

/// What a consumer runs: any tower service from [`Message`] to something that
/// converts into an [`Outcome`]. It is implemented for all of them, and needs neither `Clone` nor `Sync`.
///
/// It also makes a short return type: `fn stack() -> impl Stack + Clone`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a stack that a consumer can run",
    note = "wrap an async function in `handler(..)`, and give one that takes `State` its `.with_state(..)`",
    note = "a stack is a `Service<Message>` that responds with `()` or `Outcome`, and whose future is `Send`"
)]
pub trait Stack:
    Service<
        Message,
        Response: Into<Outcome> + Send,
        Error: Into<BoxError> + Send,
        Future: Send + 'static,
    > + Send
    + 'static
{
}

impl<S> Stack for S where
    S: Service<
            Message,
            Response: Into<Outcome> + Send,
            Error: Into<BoxError> + Send,
            Future: Send + 'static,
        > + Send
        + 'static
{
}
