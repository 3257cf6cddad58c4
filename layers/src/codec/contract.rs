use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tower::BoxError;

use super::{Encode, Json};
use crate::{Message, error::JsonError, extract::FromMessage, quotes_no_body, unreadable};

/// A type that is sent as JSON under a name and a version.
///
/// Such a value is a body by itself, and gives its message that type and version. It is also an extractor,
/// by which a [router](crate::Router::on) knows its handler. A message of another type is parked.
/// One of a newer version is retried, since a deploy may be about to bring a replica that reads it.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Paid {
///     order: u64,
/// }
///
/// impl Contract for Paid {
///     const TYPE: &str = "order.paid";
/// }
///
/// let event = Outgoing::event("shop", Paid { order: 7 });
/// let router = Router::new().on(handler(async |paid: Paid| println!("{}", paid.order)));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a typed message",
    note = "implement `Contract` for it, and take it as the handler's last argument, with no `Json` around it"
)]
pub trait Contract: Serialize + DeserializeOwned + Send + 'static {
    /// The message's [type](crate::Envelope::message_type).
    const TYPE: &str;
    /// Raise it when a consumer of the version before could no longer read it rightly.
    const VERSION: u16 = 1;

    /// Reads a body of an earlier version. By default it is read as if it had this one.
    ///
    /// # Errors
    /// The message is then parked.
    fn upgrade(_from_version: u16, body: Value) -> Result<Self, BoxError> {
        Ok(serde_json::from_value(body)?)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Contract> Encode for T {
    fn content_type(&self) -> &str {
        "application/json"
    }

    fn contract(&self) -> Option<(&'static str, u16)> {
        Some((T::TYPE, T::VERSION))
    }

    fn encode(self) -> Result<Bytes, BoxError> {
        Json(self).encode()
    }
}

#[diagnostic::do_not_recommend]
impl<S, T: Contract> FromMessage<S> for T {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        let (kind, version) = (message.envelope().message_type(), message.envelope().version());
        // Two types may well have the same fields.
        if kind != T::TYPE {
            return Err(unreadable(format!(
                "its type is {kind:?}, and its handler takes {:?}",
                T::TYPE
            ))
            .into());
        }
        match u16::try_from(version).ok().filter(|&version| version <= T::VERSION) {
            Some(version) if version == T::VERSION => Ok(Json::from_message(message, &())?.0),
            Some(older) => {
                T::upgrade(older, Json::from_message(message, &())?.0).map_err(unupgradable)
            }
            None => {
                let why = format!(
                    "its version is {version}, and this release reads {kind:?} up to {}",
                    T::VERSION
                );
                Err(quotes_no_body(why))
            }
        }
    }
}

/// serde's own text quotes the body.
fn unupgradable(error: BoxError) -> BoxError {
    match error.downcast::<serde_json::Error>() {
        Ok(error) => unreadable(JsonError(*error)).into(),
        Err(other) => unreadable(other).into(),
    }
}
