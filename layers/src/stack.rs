use tower::{BoxError, Service};

use crate::{Message, Outcome, catch_panic};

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

/// Frees what a ready `service` has reserved for `message`, which will not be given to it after all.
///
/// That may be a permit of a shared limit, and in tower only a call or a drop gives it back. So this
/// calls the service with a [withdrawn](Message::is_withdrawn) stand-in, and drops the future unpolled.
pub fn release_readiness(service: &mut impl Service<Message>, message: &Message) {
    drop(catch_panic(|| drop(service.call(message.stand_in()))));
}
