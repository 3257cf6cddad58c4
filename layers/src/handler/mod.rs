//! Async functions as services.

mod future;

use std::{
    borrow::Borrow,
    marker::PhantomData,
    task::{Context, Poll},
};

use serde::Serialize;
use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use crate::error::{Panicked, box_error};
use crate::{
    Contract, Json, Message, Outcome, Outgoing, accessors::opaque_debug, extract::FromMessage,
};

/// Makes a service of an async function whose arguments are [extractors](crate::extract).
///
/// The function returns `()`, an [`Outcome`], or a `Result` of either. To reply, or to feed the next
/// step of a pipeline, it [returns a value](HandlerOutput). It is not called once the drain has
/// begun, and a panic in it fails that one message.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// # use std::sync::{Arc, Mutex};
/// async fn record(State(seen): State<Arc<Mutex<Vec<u32>>>>, Json(id): Json<u32>) -> Result<(), BoxError> {
///     seen.lock().unwrap().push(id);
///     Ok(())
/// }
///
/// let service = handler(record).with_state(Arc::new(Mutex::new(Vec::new())));
/// ```
pub fn handler<F, Args, S>(function: F) -> HandlerService<F, Args, S, ()>
where
    F: Handler<Args>,
    Args: FromMessage<S>,
{
    HandlerService { function, state: (), _types: PhantomData }
}

/// An async function of up to eight arguments that [`handler`](handler()) accepts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message handler",
    note = "a handler is an `async fn` of up to eight extractors, such as `Json<T>`, `State<S>` or `Envelope`",
    note = "it returns `()`, `Outcome`, or a `Result` of either whose error converts into `BoxError`",
    note = "its future must be `Send`: hold no `Rc` or `MutexGuard` across an `.await`"
)]
pub trait Handler<Args>: Clone + Send + 'static {
    /// The future that the function returns.
    type Future: Future<Output: HandlerOutput> + Send + 'static;

    /// Calls the function.
    fn call(self, args: Args) -> Self::Future;
}

macro_rules! handler_of {
    ($($arg:ident)*) => {
        impl<F, Fut, $($arg),*> Handler<($($arg,)*)> for F
        where
            F: FnOnce($($arg),*) -> Fut + Clone + Send + 'static,
            Fut: Future<Output: HandlerOutput> + Send + 'static,
        {
            type Future = Fut;

            #[allow(non_snake_case)]
            fn call(self, ($($arg,)*): ($($arg,)*)) -> Fut {
                self($($arg),*)
            }
        }

        impl<S, $($arg: FromMessage<S>),*> FromMessage<S> for ($($arg,)*) {
            fn from_message(_message: &Message, _state: &S) -> Result<Self, BoxError> {
                Ok(($($arg::from_message(_message, _state)?,)*))
            }
        }
    };
}

handler_of!();
handler_of!(A1);
handler_of!(A1 A2);
handler_of!(A1 A2 A3);
handler_of!(A1 A2 A3 A4);
handler_of!(A1 A2 A3 A4 A5);
handler_of!(A1 A2 A3 A4 A5 A6);
handler_of!(A1 A2 A3 A4 A5 A6 A7);
handler_of!(A1 A2 A3 A4 A5 A6 A7 A8);

/// A [`handler`](handler()) whose last argument is a [`Contract`].
#[diagnostic::on_unimplemented(
    message = "this stack does not say which type of message it takes",
    note = "pass `handler(..)` of a function whose last argument is a `Contract`",
    note = "if it has layers around it, use `by_type` with that contract's `TYPE`"
)]
pub trait Typed {
    /// That argument.
    type Contract: Contract;
}

macro_rules! typed_after {
    ($($arg:ident)*) => {
        impl<F, N, S, $($arg,)* Last: Contract> Typed for HandlerService<F, ($($arg,)* Last,), N, S> {
            type Contract = Last;
        }
    };
}

typed_after!();
typed_after!(A1);
typed_after!(A1 A2);
typed_after!(A1 A2 A3);
typed_after!(A1 A2 A3 A4);
typed_after!(A1 A2 A3 A4 A5);
typed_after!(A1 A2 A3 A4 A5 A6);
typed_after!(A1 A2 A3 A4 A5 A6 A7);

/// What a handler may return.
///
/// | Value | Outcome |
/// |---|---|
/// | `()` | an ack |
/// | an [`Outcome`] | that |
/// | an [`Outgoing`] | an ack that [publishes](Outcome::and_publish) it |
/// | `Json(value)`, `Protobuf(value)` | an ack that publishes it [where a layer says](Outgoing::unaddressed) |
/// | `Ok(inner)` | that of `inner` |
/// | `Err(error)` | a [failure](Outcome::from_result) |
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, `Outcome`, or a `Result` of either whose error converts into `BoxError`",
    note = "wrap a reply, or a step's output, in a codec, as in `Json(value)`"
)]
pub trait HandlerOutput: 'static {
    /// The value as a service's result, with any error boxed by [`box_error`].
    ///
    /// # Errors
    /// The handler's own.
    fn into_result(self) -> Result<Outcome, BoxError>;
}

impl HandlerOutput for () {
    fn into_result(self) -> Result<Outcome, BoxError> {
        Ok(Outcome::ack())
    }
}

impl HandlerOutput for Outcome {
    fn into_result(self) -> Result<Outcome, BoxError> {
        Ok(self)
    }
}

impl HandlerOutput for Outgoing {
    fn into_result(self) -> Result<Outcome, BoxError> {
        Ok(Outcome::ack().and_publish(self))
    }
}

impl<T: Serialize + 'static> HandlerOutput for Json<T> {
    fn into_result(self) -> Result<Outcome, BoxError> {
        Outgoing::unaddressed(self).into_result()
    }
}

#[cfg(feature = "protobuf")]
impl<T: prost::Message + 'static> HandlerOutput for crate::Protobuf<T> {
    fn into_result(self) -> Result<Outcome, BoxError> {
        Outgoing::unaddressed(self).into_result()
    }
}

impl<T: HandlerOutput, E: Into<BoxError> + 'static> HandlerOutput for Result<T, E> {
    fn into_result(self) -> Result<Outcome, BoxError> {
        self.map_err(box_error)?.into_result()
    }
}

/// The service of [`handler`](handler()). It is a service once it has the state that it needs.
pub struct HandlerService<F, Args, NeedsState, HasState> {
    function: F,
    state: HasState,
    _types: PhantomData<fn(Args, NeedsState)>,
}

impl<F, Args, S> HandlerService<F, Args, S, ()> {
    /// Provides the value for the [`State`](crate::State) extractor.
    pub fn with_state(self, state: S) -> HandlerService<F, Args, S, S> {
        HandlerService { function: self.function, state, _types: PhantomData }
    }
}

impl<F: Clone, Args, N, S: Clone> Clone for HandlerService<F, Args, N, S> {
    fn clone(&self) -> Self {
        Self { function: self.function.clone(), state: self.state.clone(), _types: PhantomData }
    }
}

opaque_debug!(HandlerService<F, Args, N, S>);

/// Holds for the state that a handler has been given, if it is the `S` that it needs.
#[diagnostic::on_unimplemented(
    message = "this handler takes `State<{S}>`, and has been given `{Self}`",
    label = "the handler in this stack lacks its state",
    note = "call `.with_state(..)` on what `handler(..)` returns, before any layer wraps it"
)]
pub trait ProvidesState<S>: Borrow<S> + sealed::Same<S> {}

impl<S> ProvidesState<S> for S {}

mod sealed {
    pub trait Same<S> {}

    impl<S> Same<S> for S {}
}

impl<F, Args, S, Given> Service<Message> for HandlerService<F, Args, S, Given>
where
    F: Handler<Args>,
    Args: FromMessage<S>,
    S: Clone,
    Given: ProvidesState<S>,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = ResponseFuture<F, Args, S>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Message) -> Self::Future {
        ResponseFuture::new(
            self.function.clone(),
            message,
            Borrow::<S>::borrow(&self.state).clone(),
        )
    }
}
