//! The task that owns a connection's socket, and stands between it, the multiplexer and lapin.
//!
//! lapin has the other end of a pipe, and sees only the frames of channel 0. Its own frames join
//! the multiplexer's whole, so the two can never be mixed up within a frame.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use bytes::{BufMut, BytesMut};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::Notify,
    time::{Instant, MissedTickBehavior, interval_at, timeout},
};
use tokio_util::sync::DropGuard;

use super::{
    errors::{connection_closed, from_close, from_io},
    multiplexer::Multiplexer,
    protocol::{CONNECTION_UNBLOCKED, HEARTBEAT_FRAME, frame_length},
    read::{Incoming, Method, Reader},
    socket::Io,
};
use crate::{
    transport::Status,
    watched::Watched,
    wire::{BrokerVersion, Error, Result},
};

const TICK: Duration = Duration::from_secs(1);
const READ_SIZE: usize = 128 << 10;
/// A part of a frame up to this size is cheaper to move than to complete with a read of its own.
const SMALL_PART: usize = 4 << 10;
/// A buffer that one message has grown past this is not kept.
const LARGEST_KEPT_BUFFER: usize = 4 << 20;
/// `AMQP` and the version, which a client sends before its first frame.
const PROTOCOL_HEADER_LENGTH: usize = 8;
/// How long lapin's last frame, its answer to the broker's close, may take to go out.
const LAST_WRITE: Duration = Duration::from_secs(1);

/// What the driver shares with the users of its connection.
#[derive(Default)]
pub(super) struct SharedMultiplexer {
    multiplexer: Mutex<Multiplexer>,
    changed: Notify,
    pub(super) status: Watched<Status>,
}

impl SharedMultiplexer {
    pub(super) fn new(multiplexer: Multiplexer) -> Self {
        Self { multiplexer: Mutex::new(multiplexer), ..Self::default() }
    }

    /// For what gives the driver nothing new to write.
    pub(super) fn inspect<T>(&self, inspect: impl FnOnce(&mut Multiplexer) -> T) -> T {
        inspect(&mut self.multiplexer.lock())
    }

    pub(super) fn update<T>(&self, update: impl FnOnce(&mut Multiplexer) -> T) -> T {
        let result = self.inspect(update);
        self.changed.notify_one();
        result
    }

    /// The first cause counts. The status changes first, so that whoever hears of the failure and
    /// tries again does not pick this connection.
    pub(super) fn end(&self, cause: Error) {
        self.mark_lost(&cause);
        self.update(|multiplexer| multiplexer.end(cause));
    }

    fn mark_lost(&self, cause: &Error) {
        self.status.update(|status| {
            status.blocked = None;
            status.lost.get_or_insert_with(|| Error::connection(cause));
        });
    }

    fn set_blocked(&self, multiplexer: &mut Multiplexer, reason: Option<String>) {
        multiplexer.set_blocked(reason.is_some());
        self.status.update(|status| status.blocked = reason.filter(|_| status.lost.is_none()));
    }
}

/// Runs until both the socket and lapin are done. `lapin_done` is dropped when lapin is.
pub(super) async fn drive(
    socket: Box<dyn Io>,
    lapin: DuplexStream,
    shared: Arc<SharedMultiplexer>,
    lapin_done: DropGuard,
) {
    let (from_lapin, mut to_lapin) = tokio::io::split(lapin);
    let mut lapin_side = pin!(pass_on_lapins_frames(from_lapin, &shared));
    let mut socket_side = pin!(async {
        let (from_broker, to_broker) = tokio::io::split(socket);
        let Err(cause) = tokio::select! {
            end = read(from_broker, &mut to_lapin, &shared) => end,
            end = write(to_broker, &shared) => end,
        };
        shared.end(cause);
        let _ = to_lapin.shutdown().await;
    });
    tokio::select! {
        () = &mut socket_side => lapin_side.await,
        () = &mut lapin_side => {
            drop(lapin_done);
            let _ = timeout(LAST_WRITE, socket_side).await;
        }
    }
}

async fn read(
    mut socket: impl AsyncRead + Unpin,
    lapin: &mut (impl AsyncWrite + Unpin),
    shared: &SharedMultiplexer,
) -> Result<Infallible> {
    let mut reader = Reader::new();
    let mut input = BytesMut::new();
    let mut incoming = Vec::new();
    let mut for_lapin = BytesMut::new();
    let mut has_read_since_tick = false;
    let mut ticks = interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let most = make_room(&mut input);
        let mut room = (&mut input).limit(most);
        let tuning = tokio::select! {
            biased;
            _ = ticks.tick() => {
                let tuning = shared.update(|multiplexer| {
                    multiplexer.tick(Instant::now());
                    multiplexer.tuning()
                });
                // A busy broker sends no heartbeats, and lapin would take that for a dead link.
                if std::mem::take(&mut has_read_since_tick) && tuning.is_some() {
                    for_lapin.put_slice(&HEARTBEAT_FRAME);
                }
                tuning
            }
            length = socket.read_buf(&mut room) => {
                if length.map_err(|error| from_io(&error))? == 0 {
                    return Err(connection_closed());
                }
                has_read_since_tick = true;
                // Decoding takes longest, so it is done outside the lock.
                let decoded = decode(&mut reader, &mut input, &mut incoming);
                let tuning = shared.update(|multiplexer| {
                    for next in incoming.drain(..) {
                        dispatch(next, multiplexer, shared, &mut for_lapin);
                    }
                    multiplexer.tuning()
                });
                decoded?;
                tuning
            }
        };
        if let Some(tuning) = tuning {
            reader.set_frame_size(tuning.frame_size);
        }
        // If lapin has gone, the driver's other side finds that out.
        let _ = lapin.write_all(&for_lapin).await;
        for_lapin.clear();
    }
}

/// Returns how much to read next. Making room moves what is left in the buffer, which would copy
/// large bodies twice. So a read leaves room behind it, in which a large frame is completed first.
fn make_room(input: &mut BytesMut) -> usize {
    match frame_length(input) {
        Some(length) if (SMALL_PART..length).contains(&input.len()) => {
            let missing = length - input.len();
            input.reserve(missing);
            missing
        }
        _ => {
            input.reserve(2 * READ_SIZE);
            READ_SIZE
        }
    }
}

fn decode(reader: &mut Reader, input: &mut BytesMut, incoming: &mut Vec<Incoming>) -> Result<()> {
    while let Some(next) = reader.next(input).map_err(Error::connection)? {
        if let Incoming::Connection(
            _,
            Some(Method::ConnectionStart { product: Some(product), .. }),
        ) = &next
        {
            refuse_other_product(product)?;
        }
        incoming.push(next);
    }
    Ok(())
}

/// What we do to keep messages rests on RabbitMQ's rules and its version. A vendor's build has a longer name.
fn refuse_other_product(product: &str) -> Result<()> {
    if product.contains("RabbitMQ") {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "the server is {product:?}, and only RabbitMQ is supported; if it is a proxy, connect to the broker behind it"
    )))
}

fn dispatch(
    incoming: Incoming,
    multiplexer: &mut Multiplexer,
    shared: &SharedMultiplexer,
    for_lapin: &mut BytesMut,
) {
    match incoming {
        Incoming::Message(channel, message) => multiplexer.on_message(channel, message),
        Incoming::Method(channel, method) => multiplexer.on_method(channel, method),
        Incoming::Connection(frame, method) => {
            for_lapin.put_slice(&frame);
            match method {
                Some(Method::ConnectionStart { version, .. }) => {
                    shared.status.update(|it| it.version = BrokerVersion::parse(&version));
                }
                Some(Method::Blocked { reason }) => shared.set_blocked(multiplexer, Some(reason)),
                Some(Method::Other(CONNECTION_UNBLOCKED)) => shared.set_blocked(multiplexer, None),
                Some(Method::ConnectionClose(close)) => {
                    let cause = from_close(&close);
                    shared.mark_lost(&cause);
                    multiplexer.on_connection_close(&close);
                    multiplexer.end(cause);
                }
                _ => {}
            }
        }
    }
}

async fn write(
    mut socket: impl AsyncWrite + Unpin,
    shared: &SharedMultiplexer,
) -> Result<Infallible> {
    let mut frames = BytesMut::new();
    loop {
        shared.inspect(|multiplexer| multiplexer.take_frames(&mut frames, Instant::now()));
        if frames.is_empty() {
            shared.changed.notified().await;
            continue;
        }
        socket.write_all(&frames).await.map_err(|error| from_io(&error))?;
        // TLS keeps what the socket did not take at once.
        socket.flush().await.map_err(|error| from_io(&error))?;
        shared.inspect(Multiplexer::on_written);
        frames.clear();
        if frames.capacity() > LARGEST_KEPT_BUFFER {
            frames = BytesMut::new();
        }
    }
}

async fn pass_on_lapins_frames(mut lapin: impl AsyncRead + Unpin, shared: &SharedMultiplexer) {
    let mut input = BytesMut::new();
    let mut header_length = Some(PROTOCOL_HEADER_LENGTH);
    while lapin.read_buf(&mut input).await.is_ok_and(|length| length > 0) {
        while let Some(length) = header_length.or_else(|| frame_length(&input))
            && length <= input.len()
        {
            header_length = None;
            let frame = input.split_to(length);
            shared.update(|multiplexer| multiplexer.pass_on(&frame));
        }
    }
}
