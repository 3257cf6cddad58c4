//! Bodies. A codec is a wrapper that implements [`Encode`] for the way out and
//! [`FromMessage`] for the way in.

mod contract;
mod encoding;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tower::BoxError;

pub use self::contract::Contract;
use self::encoding::undecodable;
use crate::{
    Message, accessors::deref_to_inner, error::JsonError, extract::FromMessage, format::frames,
    unreadable,
};

/// A value that can be a message's body.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a message's body",
    note = "wrap it in a codec, as in `Json(&value)`, or pass text or `Bytes`"
)]
pub trait Encode {
    /// The MIME type of the encoded value.
    fn content_type(&self) -> &str;

    /// The type and the version that it gives its message, as a [`Contract`] does.
    fn contract(&self) -> Option<(&'static str, u16)> {
        None
    }

    /// The body.
    ///
    /// # Errors
    /// If the value has no encoding in this format.
    fn encode(self) -> Result<Bytes, BoxError>;
}

/// A JSON body. One that does not fit `T`, or nests 128 deep or more, is parked. The reason says
/// where and what was expected, and holds none of the body's values. If it is not JSON at all and
/// has a `content_encoding` such as gzip, the reason names that.
///
/// The content type is not checked, and a leading byte-order mark is skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

deref_to_inner!(Json);

impl<T: Serialize> Encode for Json<T> {
    fn content_type(&self) -> &str {
        "application/json"
    }

    fn encode(self) -> Result<Bytes, BoxError> {
        Ok(serde_json::to_vec(&self.0)?.into())
    }
}

impl<S, T: DeserializeOwned> FromMessage<S> for Json<T> {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        let body = message.body();
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        serde_json::from_slice(body).map(Self).map_err(|error| {
            if error.is_data() {
                unreadable(JsonError(error)).into()
            } else {
                undecodable(message, JsonError(error))
            }
        })
    }
}

/// A Protocol Buffers body, through prost. One that does not decode is parked.
#[cfg(feature = "protobuf")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protobuf<T>(pub T);

#[cfg(feature = "protobuf")]
deref_to_inner!(Protobuf);

#[cfg(feature = "protobuf")]
impl<T: prost::Message> Encode for Protobuf<T> {
    fn content_type(&self) -> &str {
        "application/x-protobuf"
    }

    fn encode(self) -> Result<Bytes, BoxError> {
        Ok(self.0.encode_to_vec().into())
    }
}

#[cfg(feature = "protobuf")]
impl<S, T: prost::Message + Default> FromMessage<S> for Protobuf<T> {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        T::decode(message.body().clone()).map(Self).map_err(|error| undecodable(message, error))
    }
}

impl<S> FromMessage<S> for Bytes {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        let is_unpacked = message.extension::<frames::Unpacked>().is_some();
        if frames::is_still_framed(message.body(), message.properties(), is_unpacked) {
            return Err(undecodable(message, "it is not the bytes that were published"));
        }
        Ok(message.body().clone())
    }
}

impl<S> FromMessage<S> for String {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        std::str::from_utf8(message.body())
            .map(str::to_owned)
            .map_err(|error| undecodable(message, error))
    }
}

macro_rules! encode_as_is {
    ($content_type:literal for $($body:ty),*) => {$(
        impl Encode for $body {
            fn content_type(&self) -> &str {
                $content_type
            }

            fn encode(self) -> Result<Bytes, BoxError> {
                Ok(self.into())
            }
        }
    )*};
}

encode_as_is!("application/octet-stream" for Bytes, Vec<u8>);
encode_as_is!("text/plain; charset=utf-8" for String);

impl Encode for &str {
    fn content_type(&self) -> &str {
        "text/plain; charset=utf-8"
    }

    fn encode(self) -> Result<Bytes, BoxError> {
        self.to_owned().encode()
    }
}
