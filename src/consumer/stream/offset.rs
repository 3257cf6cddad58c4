//! Offsets, as handlers and errors give them.

use std::{error::Error, fmt};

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

/// The message that [stopped](super::OnFailure::Stop) a reader. It is the `source()` of the reader's error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// Its offset.
    pub offset: u64,
    /// The reason that its dead letter would have had.
    pub reason: String,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Health and the log show this, and a reason may quote a body.
        let reason = format!("{:.500}", self.reason).replace(char::is_control, " ");
        write!(f, "the message at offset {} failed: {reason}", self.offset)
    }
}

impl Error for Stopped {}
