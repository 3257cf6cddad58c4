//! The methods that carry no message.

use bytes::Buf;

use super::{
    super::protocol::{
        BASIC_ACK, BASIC_NACK, CHANNEL_CLOSE, CHANNEL_CLOSE_OK, CONNECTION_BLOCKED,
        CONNECTION_CLOSE, CONNECTION_START, MethodId, QUEUE_DECLARE_OK, QUEUE_DELETE_OK,
        QUEUE_PURGE_OK,
    },
    Unreadable, method_id,
    properties::readable_entries,
    short_string,
};

#[derive(Debug, PartialEq)]
pub(crate) enum Method {
    ConnectionStart {
        product: Option<String>,
        /// Empty if the broker does not say.
        version: String,
    },
    Blocked {
        reason: String,
    },
    ConnectionClose(Close),
    ChannelClose(Close),
    Confirm(Confirm),
    QueueDeclared {
        messages: u32,
        consumers: u32,
    },
    /// A queue was purged or deleted.
    Removed {
        messages: u32,
    },
    /// One whose arguments do not matter here.
    Other(MethodId),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Close {
    pub(crate) code: u16,
    pub(crate) text: String,
    /// The method that the broker refused, or zeros.
    pub(crate) refused: MethodId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Confirm {
    /// Counts the channel's publishes, from 1.
    pub(crate) tag: u64,
    /// Also every unconfirmed publish before it.
    pub(crate) multiple: bool,
    pub(crate) is_ack: bool,
}

impl Method {
    pub(super) fn read(id: MethodId, mut arguments: &[u8]) -> Result<Self, Unreadable> {
        Ok(match id {
            BASIC_ACK | BASIC_NACK => Self::Confirm(Confirm {
                tag: arguments.try_get_u64()?,
                multiple: arguments.try_get_u8()? & 1 == 1,
                is_ack: id == BASIC_ACK,
            }),
            CONNECTION_START => {
                let _protocol_version = arguments.try_get_u16()?;
                let server = readable_entries(arguments);
                let text = |name| server.get(name).and_then(|it| it.as_str()).map(str::to_owned);
                Self::ConnectionStart {
                    product: text("product"),
                    version: text("version").unwrap_or_default(),
                }
            }
            CONNECTION_BLOCKED => Self::Blocked { reason: text(&mut arguments)? },
            CONNECTION_CLOSE => Self::ConnectionClose(Close::read(arguments)?),
            CHANNEL_CLOSE => Self::ChannelClose(Close::read(arguments)?),
            QUEUE_DECLARE_OK => {
                let _queue = short_string(&mut arguments)?;
                let messages = arguments.try_get_u32()?;
                Self::QueueDeclared { messages, consumers: arguments.try_get_u32()? }
            }
            QUEUE_PURGE_OK | QUEUE_DELETE_OK => {
                Self::Removed { messages: arguments.try_get_u32()? }
            }
            other => Self::Other(other),
        })
    }

    pub(super) fn ends_channel(&self) -> bool {
        matches!(self, Self::ChannelClose(_) | Self::Other(CHANNEL_CLOSE_OK))
    }
}

impl Close {
    fn read(mut arguments: &[u8]) -> Result<Self, Unreadable> {
        Ok(Self {
            code: arguments.try_get_u16()?,
            text: text(&mut arguments)?,
            refused: method_id(&mut arguments)?,
        })
    }
}

/// The broker cuts its texts at 255 bytes, which can be within a character.
fn text(input: &mut &[u8]) -> Result<String, Unreadable> {
    Ok(String::from_utf8_lossy(short_string(input)?).into_owned())
}
