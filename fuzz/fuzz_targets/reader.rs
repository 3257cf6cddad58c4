//! Feeds the frame reader anything. It must not panic, must read the same however the bytes are
//! split, and must give only messages that can be published again. Headers that are not yet decoded must
//! answer as they do afterwards.
//!
//! The reader is private to the library, so its files are compiled in here.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the reader's part of these files is used")]

#[path = "../../src/wire/content.rs"]
mod content;
#[path = "../../src/transport/amqp/protocol.rs"]
mod protocol;
#[path = "../../src/transport/amqp/read/mod.rs"]
mod read;
#[path = "../../src/wire/republish.rs"]
mod republish;

mod wire {
    pub(crate) use crate::content::Content;
}

use bytes::{BufMut, BytesMut};
use libfuzzer_sys::fuzz_target;
use tower_rabbitmq_layers::{Headers, format::limits::properties_size};

use self::{
    protocol::{BASIC_DELIVER, CONTENT_HEADER, FRAME_END, METHOD, MethodId},
    read::{Incoming, Reader, Unreadable},
    republish::republishable,
};

fuzz_target!(|data: &[u8]| {
    let [shape, read_size, rest @ ..] = data else { return };
    // Lengths and end marks are seldom guessed, so some inputs get them for free.
    let wire = match shape % 3 {
        0 => rest.to_vec(),
        1 => as_frames(rest),
        _ => as_properties(rest),
    };

    let whole = read_in_parts(&wire, usize::MAX);
    for incoming in &whole.0 {
        if let Incoming::Message(_, message) = incoming {
            check_undecoded(&message.content.properties.headers);
            properties_size(&republishable(&message.content.properties)).unwrap();
        }
    }
    // A comparison decodes them, so it comes last.
    assert_eq!(read_in_parts(&wire, usize::from(*read_size) + 1), whole);
});

fn check_undecoded(headers: &Headers) {
    let mut decoded = headers.clone();
    // A change decodes this clone alone.
    decoded.retain(|_, _| true);
    for name in decoded.keys().chain(["", "a"]) {
        assert_eq!(headers.contains_key(name), decoded.contains_key(name));
        assert_eq!(headers.text(name), decoded.text(name));
        assert_eq!(headers.integer(name), decoded.integer(name));
    }
}

fn read_in_parts(wire: &[u8], read_size: usize) -> (Vec<Incoming>, Option<Unreadable>) {
    let mut reader = Reader::new();
    let mut input = BytesMut::new();
    let mut read = Vec::new();
    for part in wire.chunks(read_size) {
        input.put_slice(part);
        loop {
            match reader.next(&mut input) {
                Ok(Some(incoming)) => read.push(incoming),
                Ok(None) => break,
                Err(why) => return (read, Some(why)),
            }
        }
    }
    (read, None)
}

/// Takes `data` as a type, a channel, a length and a payload, again and again.
fn as_frames(mut data: &[u8]) -> Vec<u8> {
    let mut wire = Vec::new();
    while let [kind, channel, length, rest @ ..] = data {
        let (payload, rest) = rest.split_at(rest.len().min(usize::from(*length)));
        put_frame(&mut wire, *kind, u16::from(channel % 4), payload);
        data = rest;
    }
    wire
}

/// A delivery with no body, whose properties are `data`.
fn as_properties(data: &[u8]) -> Vec<u8> {
    let MethodId(class, method) = BASIC_DELIVER;
    let blank_arguments = [0; 12];
    let blank_header = [0; 12];
    let deliver = [&class.to_be_bytes()[..], &method.to_be_bytes(), &blank_arguments].concat();
    let mut wire = Vec::new();
    put_frame(&mut wire, METHOD, 1, &deliver);
    put_frame(&mut wire, CONTENT_HEADER, 1, &[&blank_header, data].concat());
    wire
}

fn put_frame(wire: &mut Vec<u8>, kind: u8, channel: u16, payload: &[u8]) {
    wire.put_u8(kind);
    wire.put_u16(channel);
    wire.put_u32(payload.len() as u32);
    wire.put_slice(payload);
    wire.put_u8(FRAME_END);
}
