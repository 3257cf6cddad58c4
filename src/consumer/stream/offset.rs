use tower_rabbitmq_layers::{BoxError, FromMessage, Message, unreadable};

use crate::consumer::settle::offset_of;

/// An extractor for a message's offset in its stream. Offsets rise, but not always by one.
///
/// A copy that was set aside keeps its offset. A message that has none is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u64);

impl<S> FromMessage<S> for Offset {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        offset_of(message).map(Self).ok_or_else(|| unreadable("it is not from a stream").into())
    }
}
