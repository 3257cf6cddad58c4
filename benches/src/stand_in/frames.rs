//! As much of AMQP's encoding as the stand-in needs. It shares no code with any client.

use bytes::{Buf, BufMut};
use tower_rabbitmq::BoxError;

pub const METHOD: u8 = 1;
pub const CONTENT_HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
pub const FRAME_MAX: u32 = 131_072;
const FRAME_END: u8 = 0xCE;

pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

/// Takes the first frame off `input`, if all of it is there.
pub fn next_frame<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, BoxError> {
    let Some((mut head, rest)) = input.split_at_checked(7) else { return Ok(None) };
    let kind = head.get_u8();
    let channel = head.get_u16();
    let length = head.get_u32();
    if length > FRAME_MAX - 8 {
        return Err(format!("a frame has {length} bytes").into());
    }
    match rest.split_at_checked(length as usize) {
        Some((payload, [FRAME_END, rest @ ..])) => {
            *input = rest;
            Ok(Some(Frame { kind, channel, payload }))
        }
        Some((_, [_, ..])) => Err("a frame lacks its end mark".into()),
        _ => Ok(None),
    }
}

pub fn put_frame(out: &mut Vec<u8>, kind: u8, channel: u16, parts: &[&[u8]]) {
    out.put_u8(kind);
    out.put_u16(channel);
    out.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| out.put_slice(part));
    out.put_u8(FRAME_END);
}

pub fn short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], BoxError> {
    input.split_off(..length).ok_or_else(|| "a frame is cut short".into())
}

pub fn take_short<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], BoxError> {
    let length = input.try_get_u8()?;
    take(input, length.into())
}

pub fn take_long<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], BoxError> {
    let length = input.try_get_u32()?;
    take(input, length as usize)
}
