//! What a handler can take as an argument.
//!
//! | Argument | Gives | If it cannot |
//! |---|---|---|
//! | [`Json<T>`](crate::Json), `Protobuf<T>` | the decoded body | parked |
//! | a [`Contract`](crate::Contract) | the decoded body, upgraded if it is old | parked |
//! | `String` | the body as UTF-8 | parked |
//! | [`Bytes`](crate::Bytes) | the body | parked, if that is still encrypted or a claim check |
//! | [`Envelope`] | id, type, attempt, first route | |
//! | [`Message`] | all of it | |
//! | [`State<S>`] | the value given to `with_state` | does not compile |
//! | [`Extension<T>`] | a value that a layer attached | retried |
//! | [`Shutdown`] | the consumer's shutdown | |
//! | a tuple of these | each | as the first that fails |
//! | `Option<T>` | `T`, or `None` | |
//! | `Result<T, BoxError>` | `T`, or why not; return that error to have it end as it would have | |
//!
//! `Json`, `Protobuf`, `State` and `Extension` dereference to what they hold.

use tower::BoxError;

use crate::{Envelope, Message, Shutdown, accessors::deref_to_inner};

/// A handler's argument, made from the message and the handler's state `S`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be extracted from a message",
    label = "an argument of this handler is not an extractor",
    note = "take the body as `Json<T>` (where `T: Deserialize`), `String` or `Bytes`, and shared values as one `State<S>`",
    note = "`Envelope`, `Message`, `Shutdown` and `Extension<T>` are extractors too"
)]
pub trait FromMessage<S = ()>: Sized {
    /// Extracts the value.
    ///
    /// # Errors
    /// An error fails the message as the handler's own would. Mark it
    /// [`unreadable`](crate::unreadable) to park.
    fn from_message(message: &Message, state: &S) -> Result<Self, BoxError>;
}

/// A clone of the value given to `with_state`.
#[derive(Clone, Copy, Debug, Default)]
pub struct State<S>(pub S);

deref_to_inner!(State);

impl<S: Clone> FromMessage<S> for State<S> {
    fn from_message(_: &Message, state: &S) -> Result<Self, BoxError> {
        Ok(Self(state.clone()))
    }
}

/// A clone of the value that a layer attached with [`Message::insert_extension`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Extension<T>(pub T);

deref_to_inner!(Extension);

impl<S, T: Clone + Send + Sync + 'static> FromMessage<S> for Extension<T> {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        let missing =
            || format!("no layer attached an extension of type `{}`", std::any::type_name::<T>());
        Ok(Self(message.extension::<T>().ok_or_else(missing)?.clone()))
    }
}

impl<S> FromMessage<S> for Message {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        Ok(message.clone())
    }
}

impl<S> FromMessage<S> for Envelope {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        Ok(message.envelope().clone())
    }
}

impl<S> FromMessage<S> for Shutdown {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        Ok(message.source().shutdown().clone())
    }
}

impl<S, T: FromMessage<S>> FromMessage<S> for Option<T> {
    fn from_message(message: &Message, state: &S) -> Result<Self, BoxError> {
        Ok(T::from_message(message, state).ok())
    }
}

impl<S, T: FromMessage<S>> FromMessage<S> for Result<T, BoxError> {
    fn from_message(message: &Message, state: &S) -> Result<Self, BoxError> {
        Ok(T::from_message(message, state))
    }
}
