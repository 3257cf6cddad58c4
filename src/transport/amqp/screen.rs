//! Takes deliveries off the socket before lapin sees them.
//!
//! lapin closes the whole connection over one message that it cannot parse: a property or routing
//! key that is not UTF-8, deep nesting, or headers that the broker has grown past a frame. Each
//! reconnect would then use up the delivery limit of that message's neighbours. So the screen reads
//! the frames of a delivery itself, leaves it in its channel's inbox, and passes on all the others.
//! A delivery is therefore in the inbox before lapin hears of any cancel or close that followed it.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::mpsc::UnboundedSender,
};
use tokio_util::{io::poll_read_buf, sync::DropGuard};

use super::{arriving::Arriving, socket::Io};
use crate::transport::Delivery;

const METHOD: u8 = 1;
const CONTENT_HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const FRAME_END: u8 = 0xCE;
const HEARTBEAT_FRAME: [u8; 8] = [HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END];
const BASIC_DELIVER: [u8; 4] = [0, 60, 0, 60];
/// Type, channel and size.
const FRAME_HEAD: usize = 7;
const READ_SIZE: usize = 128 << 10;

/// By channel.
pub(super) type Inboxes = Arc<Mutex<HashMap<u16, UnboundedSender<Delivery>>>>;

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
    /// Deliveries that lack frames. Those of different channels may be interleaved.
    arriving: Vec<(u16, Arriving)>,
    complete: Vec<(u16, Delivery)>,
}

impl Screen {
    /// `closed` drops when lapin is done with the socket.
    pub(super) fn new(socket: Box<dyn Io>, inboxes: Inboxes, closed: DropGuard) -> Self {
        let frames = Frames { inboxes, ..Frames::default() };
        Self { socket, unscreened: BytesMut::new(), frames, _closed: closed }
    }
}

impl Frames {
    /// Takes every whole frame out of `input`.
    fn screen(&mut self, input: &mut BytesMut) -> io::Result<()> {
        let not_amqp = || io::Error::other("the server does not speak AMQP 0-9-1 on this port");
        let mut took_any = false;
        while let Some(mut head) = input.get(..FRAME_HEAD) {
            let (kind, channel, size) = (head.get_u8(), head.get_u16(), head.get_u32() as usize);
            if ![METHOD, CONTENT_HEADER, BODY, HEARTBEAT].contains(&kind) {
                return Err(not_amqp());
            }
            let Some(frame) = input.get(..size.saturating_add(FRAME_HEAD + 1)) else { break };
            let payload = frame[FRAME_HEAD..].strip_suffix(&[FRAME_END]).ok_or_else(not_amqp)?;
            if self.take(kind, channel, payload).ok_or_else(not_amqp)? {
                took_any = true;
            } else {
                self.screened.put_slice(frame);
            }
            input.advance(FRAME_HEAD + size + 1);
        }

        // All at once, so that a consumer wakes once for a read.
        let inboxes = self.inboxes.lock();
        for (channel, delivery) in self.complete.drain(..) {
            // With no inbox the channel is closing, which hands the delivery back.
            if let Some(inbox) = inboxes.get(&channel) {
                let _ = inbox.send(delivery);
            }
        }
        // A busy broker sends no heartbeats, and lapin would take the silence for a dead link.
        if took_any {
            self.screened.put_slice(&HEARTBEAT_FRAME);
        }
        Ok(())
    }

    /// Whether the frame was part of a delivery; `None` if it was, and is malformed.
    fn take(&mut self, kind: u8, channel: u16, payload: &[u8]) -> Option<bool> {
        let index = self.arriving.iter().position(|(other, _)| *other == channel);
        let index = match (kind, index, payload.strip_prefix(&BASIC_DELIVER)) {
            (METHOD, None, Some(arguments)) => {
                self.arriving.push((channel, Arriving::new(arguments)?));
                return Some(true);
            }
            (CONTENT_HEADER, Some(index), _) => {
                self.arriving[index].1.read_header(Bytes::copy_from_slice(payload))?;
                index
            }
            (BODY, Some(index), _) => {
                self.arriving[index].1.read_body(payload)?;
                index
            }
            // Only a close can cut a delivery short.
            (METHOD, Some(index), None) => {
                self.arriving.swap_remove(index);
                return Some(false);
            }
            (_, Some(_), _) => return None,
            (_, None, _) => return Some(false),
        };
        if self.arriving[index].1.is_complete() {
            self.complete.push((channel, self.arriving.swap_remove(index).1.into_delivery()));
        }
        Some(true)
    }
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
