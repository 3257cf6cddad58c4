//! Turns the bytes that the broker sends into methods and whole messages. It does no I/O.
//!
//! What a publisher put in a message never makes reading fail. If it did, each reconnect would use
//! up the delivery limit of that message's neighbours.

mod arriving;
mod method;
mod properties;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

use bytes::{Buf, Bytes, BytesMut};

use self::arriving::Arriving;
pub(super) use self::{
    arriving::{Arrived, Reason},
    method::{Close, Confirm, Method},
};
use super::protocol::{
    BASIC_DELIVER, BASIC_RETURN, BODY, CONTENT_HEADER, FRAME_END, FRAME_HEAD, HEARTBEAT, METHOD,
    MethodId, frame_length,
};

/// RabbitMQ's own ceiling on `max_message_size`.
const LARGEST_BODY: usize = 512 << 20;
/// RabbitMQ never splits properties, so they pass the agreed frame size if it has added headers, or
/// if their publisher had larger frames than we have.
const FRAME_ALLOWANCE: usize = 16 << 20;

#[derive(Debug, PartialEq)]
pub(super) enum Incoming {
    /// A whole frame of channel 0, and its method if it has one.
    Connection(Bytes, Option<Method>),
    Method(u16, Method),
    Message(u16, Arrived),
}

/// Why nothing more can be read.
#[derive(Debug, PartialEq)]
pub(super) enum Unreadable {
    NotAmqp,
    FrameTooLarge { length: usize, limit: usize },
}

pub(super) struct Reader {
    longest_frame: usize,
    /// Messages that lack frames, by channel. Those of different channels may be interleaved.
    arriving: BTreeMap<u16, Arriving>,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self { longest_frame: FRAME_ALLOWANCE, arriving: BTreeMap::new() }
    }

    /// Takes note of the size that the handshake agreed on.
    pub(super) fn set_frame_size(&mut self, frame_size: usize) {
        self.longest_frame = frame_size.min(LARGEST_BODY) + FRAME_ALLOWANCE;
    }

    /// Takes frames out of `input` until they amount to something, or no whole frame is left.
    pub(super) fn next(&mut self, input: &mut BytesMut) -> Result<Option<Incoming>, Unreadable> {
        while let Some(length) = frame_length(input) {
            if ![METHOD, CONTENT_HEADER, BODY, HEARTBEAT].contains(&input[0]) {
                return Err(Unreadable::NotAmqp);
            }
            if length > self.longest_frame {
                return Err(Unreadable::FrameTooLarge { length, limit: self.longest_frame });
            }
            let Some(frame) = input.get(..length) else { break };
            let incoming = self.read_frame(frame)?;
            input.advance(length);
            if incoming.is_some() {
                return Ok(incoming);
            }
        }
        Ok(None)
    }

    fn read_frame(&mut self, frame: &[u8]) -> Result<Option<Incoming>, Unreadable> {
        let channel = u16::from_be_bytes([frame[1], frame[2]]);
        let payload = frame[FRAME_HEAD..].strip_suffix(&[FRAME_END]).ok_or(Unreadable::NotAmqp)?;
        let of_connection = |method| Incoming::Connection(Bytes::copy_from_slice(frame), method);
        match (frame[0], channel) {
            (HEARTBEAT, 0) => Ok(Some(of_connection(None))),
            (METHOD, 0) => {
                let mut arguments = payload;
                let method = Method::read(method_id(&mut arguments)?, arguments)?;
                Ok(Some(of_connection(Some(method))))
            }
            (METHOD, _) => self.read_method(channel, payload),
            (CONTENT_HEADER, _) => self.read_content(channel, |it| it.read_header(payload)),
            (BODY, _) => self.read_content(channel, |it| it.read_body(payload)),
            _ => Err(Unreadable::NotAmqp),
        }
    }

    fn read_method(
        &mut self,
        channel: u16,
        mut arguments: &[u8],
    ) -> Result<Option<Incoming>, Unreadable> {
        let unfinished = self.arriving.remove(&channel);
        let arriving = match method_id(&mut arguments)? {
            BASIC_DELIVER => Arriving::delivery(arguments)?,
            BASIC_RETURN => Arriving::returned(arguments)?,
            id => {
                let method = Method::read(id, arguments)?;
                // Only a close can cut a message short. Otherwise a return could go unnoticed.
                if unfinished.is_some() && !method.ends_channel() {
                    return Err(Unreadable::NotAmqp);
                }
                return Ok(Some(Incoming::Method(channel, method)));
            }
        };
        if unfinished.is_some() {
            return Err(Unreadable::NotAmqp);
        }
        self.arriving.insert(channel, arriving);
        Ok(None)
    }

    fn read_content(
        &mut self,
        channel: u16,
        read: impl FnOnce(&mut Arriving) -> Result<(), Unreadable>,
    ) -> Result<Option<Incoming>, Unreadable> {
        let arriving = self.arriving.get_mut(&channel).ok_or(Unreadable::NotAmqp)?;
        read(arriving)?;
        if !arriving.is_complete() {
            return Ok(None);
        }
        Ok(self.arriving.remove(&channel).map(|it| Incoming::Message(channel, it.finish())))
    }
}

fn method_id(input: &mut &[u8]) -> Result<MethodId, Unreadable> {
    Ok(MethodId(input.try_get_u16()?, input.try_get_u16()?))
}

fn short_string<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Unreadable> {
    let length = input.try_get_u8()?;
    input.split_off(..length.into()).ok_or(Unreadable::NotAmqp)
}

impl From<bytes::TryGetError> for Unreadable {
    fn from(_: bytes::TryGetError) -> Self {
        Self::NotAmqp
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAmqp => f.write_str("the server does not speak AMQP 0-9-1 on this port"),
            Self::FrameTooLarge { length, limit } => {
                write!(f, "the server sent a frame of {length} bytes, and the limit is {limit}")
            }
        }
    }
}
