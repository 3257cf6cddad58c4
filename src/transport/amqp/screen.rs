//! Keeps the properties of deliveries from lapin.
//!
//! lapin closes the whole connection over one message that it cannot parse: a property or routing
//! key that is not UTF-8, deep nesting, or headers that the broker has grown past a frame. Each
//! reconnect would then use up the delivery limit of that message's neighbours. So the screen reads
//! every delivery's properties itself, leaves them in the channel's inbox, and shows lapin none.

use std::{
    collections::{HashMap, VecDeque},
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::{io::poll_read_buf, sync::DropGuard};

use super::{
    decode::{self, Decoded},
    socket::Io,
};

const METHOD: u8 = 1;
const CONTENT_HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const FRAME_END: u8 = 0xCE;
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// Type, channel and size.
const FRAME_HEAD: usize = 7;
/// Class, weight and body size, which come before the properties.
const CONTENT_HEAD: usize = 12;
const READ_SIZE: usize = 64 << 10;

/// One channel's properties, in the order of its deliveries.
pub(super) type Inbox = Arc<Mutex<VecDeque<Decoded>>>;
pub(super) type Inboxes = Arc<Mutex<HashMap<u16, Inbox>>>;

pub(super) struct Screen {
    socket: Box<dyn Io>,
    unscreened: BytesMut,
    frames: Frames,
    _closed: DropGuard,
}

#[derive(Default)]
struct Frames {
    screened: BytesMut,
    inboxes: Inboxes,
    /// The channels whose next content header is a delivery's, with its routing key if unreadable.
    delivering: Vec<(u16, Option<Bytes>)>,
}

impl Screen {
    /// `closed` drops when lapin is done with the socket.
    pub(super) fn new(socket: Box<dyn Io>, inboxes: Inboxes, closed: DropGuard) -> Self {
        Self {
            socket,
            unscreened: BytesMut::new(),
            frames: Frames { inboxes, ..Frames::default() },
            _closed: closed,
        }
    }
}

impl Frames {
    /// Takes every whole frame out of `input`.
    fn screen(&mut self, input: &mut BytesMut) -> io::Result<()> {
        while let Some(mut head) = input.get(..FRAME_HEAD) {
            let (kind, channel, size) = (head.get_u8(), head.get_u16(), head.get_u32() as usize);
            if ![METHOD, CONTENT_HEADER, BODY, HEARTBEAT].contains(&kind) {
                return Err(io::Error::other("the server does not speak AMQP 0-9-1 on this port"));
            }
            let Some(frame) = input.get_mut(..size.saturating_add(FRAME_HEAD + 1)) else { break };
            let (length, payload) = (frame.len(), &mut frame[FRAME_HEAD..FRAME_HEAD + size]);

            if kind == METHOD && payload.starts_with(&BASIC_DELIVER) {
                self.delivering.push((channel, mask_unreadable_routing_key(payload)));
            }
            match self.delivering.iter().position(|(delivering, _)| *delivering == channel) {
                Some(index) if kind == CONTENT_HEADER && size >= CONTENT_HEAD => {
                    let (_, raw_key) = self.delivering.swap_remove(index);
                    self.withhold_properties(channel, payload, raw_key);
                }
                _ => self.screened.put_slice(frame),
            }
            input.advance(length);
        }
        Ok(())
    }

    fn withhold_properties(&mut self, channel: u16, payload: &[u8], raw_key: Option<Bytes>) {
        let (head, properties) = payload.split_at(CONTENT_HEAD);
        let decoded = decode::properties(Bytes::copy_from_slice(properties), raw_key);
        if let Some(inbox) = self.inboxes.lock().get(&channel) {
            inbox.lock().push_back(decoded);
        }
        let no_properties = [0, 0];
        self.screened.put_u8(CONTENT_HEADER);
        self.screened.put_u16(channel);
        self.screened.put_u32((CONTENT_HEAD + no_properties.len()) as u32);
        self.screened.put_slice(head);
        self.screened.put_slice(&no_properties);
        self.screened.put_u8(FRAME_END);
    }
}

/// If the routing key of a `basic.deliver` is not UTF-8, overwrites what is not ASCII and returns the original.
fn mask_unreadable_routing_key(method: &mut [u8]) -> Option<Bytes> {
    let after_text = |at: usize| Some(at + 1 + usize::from(*method.get(at)?));
    let tag_and_redelivered = 9;
    let exchange = after_text(BASIC_DELIVER.len())? + tag_and_redelivered;
    let key = after_text(exchange)?;
    let key = method.get_mut(key + 1..)?;
    std::str::from_utf8(key).err()?;
    let original = Bytes::copy_from_slice(key);
    key.iter_mut().filter(|byte| !byte.is_ascii()).for_each(|byte| *byte = b'?');
    Some(original)
}

impl AsyncRead for Screen {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, unscreened, frames, .. } = self.get_mut();
        while frames.screened.is_empty() {
            unscreened.reserve(READ_SIZE);
            if ready!(poll_read_buf(Pin::new(socket), cx, unscreened))? == 0 {
                break;
            }
            frames.screen(unscreened)?;
        }
        let length = frames.screened.len().min(buf.remaining());
        buf.put_slice(&frames.screened[..length]);
        frames.screened.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Screen {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    /// The plug has shut the socket, or soon will; a failure to do it twice is not worth a log line.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx).map(|_| Ok(()))
    }
}
