//! Finds the ends of a stream. AMQP 0-9-1 cannot ask for them, so each question is a short
//! subscription on a channel of its own.

use std::{future::poll_fn, time::Duration};

use tokio::time::timeout;
use tower_rabbitmq_layers::{
    HeaderValue, Headers,
    format::{names, now},
};

use super::{
    cursor::{Cursor, checkpoint_after, offset_argument},
    store::Checkpoint,
};
use crate::{
    consumer::Context,
    transport::{Channel, ChannelEvent, Connection, Terms},
    wire::{Error, Result},
};

/// An empty stream answers with silence. This is the wait if the broker counts no message in it.
const QUIET_IF_UNCOUNTED: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_secs(10);

pub(super) async fn subscribe(
    connection: &dyn Connection,
    stream: &str,
    from: HeaderValue,
    prefetch: u16,
) -> Result<Box<dyn Channel>> {
    let mut channel = connection.channel(stream).await?;
    let arguments = Headers::from_iter([(names::STREAM_OFFSET, from)]);
    channel.set_terms(Terms { arguments, ..Terms::default() });
    channel.consume(prefetch);
    Ok(channel)
}

/// `None` once a cancel has been answered.
async fn next_delivery(channel: &mut dyn Channel) -> Result<Option<Checkpoint>> {
    loop {
        match poll_fn(|cx| channel.poll_event(cx)).await {
            ChannelEvent::Subscribed => {}
            ChannelEvent::Delivery(it) => return checkpoint_after(&it.content).map(Some),
            ChannelEvent::Cancelled => return Ok(None),
            ChannelEvent::Lost(cause) => return Err(cause),
        }
    }
}

async fn first_offset(connection: &dyn Connection, stream: &str, from: &str) -> Result<u64> {
    let mut channel = subscribe(connection, stream, from.into(), 1).await?;
    let after = next_delivery(&mut *channel).await?;
    after.map(|it| it.next_offset - 1).ok_or_else(|| Error::connection("the subscription ended"))
}

/// The offset of the oldest message that retention has left.
pub(super) async fn oldest_offset(context: &Context) -> Option<u64> {
    ask_for_offset(context, "first").await
}

/// The first offset of the newest chunk, which is what the broker wrote in one go.
pub(super) async fn newest_chunk(context: &Context) -> Option<u64> {
    ask_for_offset(context, "last").await
}

async fn ask_for_offset(context: &Context, from: &str) -> Option<u64> {
    let connection = context.broker.consuming().current().ok()?;
    timeout(QUIET, first_offset(&*connection, context.source().queue(), from)).await.ok()?.ok()
}

/// The end of the stream as it is now. Subscribing with `next` would not do: until a message came, the
/// reader would have no place to resume from.
pub(super) async fn end_of(
    connection: &dyn Connection,
    stream: &str,
    prefetch: u16,
) -> Result<Cursor> {
    let start = now();
    let is_counted = connection.queue_status(stream).await?.messages > 0;
    let quiet = if is_counted { QUIET } else { QUIET_IF_UNCOUNTED };
    tokio::select! {
        biased;
        // A busy stream may outrun the search for its last message.
        offset = first_offset(connection, stream, "next") => Ok(Cursor::At(Checkpoint::new(offset?, None))),
        last = last_message(connection, stream, prefetch.max(2), quiet) => Ok(match last? {
            Some(after) => Cursor::At(after),
            None if is_counted => Cursor::Time(start),
            None => Cursor::At(Checkpoint::new(0, None)),
        }),
    }
}

/// `None` if the stream stays `quiet`.
async fn last_message(
    connection: &dyn Connection,
    stream: &str,
    prefetch: u16,
    quiet: Duration,
) -> Result<Option<Checkpoint>> {
    let mut last: Option<Checkpoint> = None;
    loop {
        let from = last.map_or("last".into(), |last| offset_argument(last.next_offset - 1));
        let mut channel = subscribe(connection, stream, from, prefetch).await?;
        let Ok(first) = timeout(quiet, next_delivery(&mut *channel)).await else { return Ok(last) };
        last = first?;
        // The broker sends all that the prefetch allows in one go, so the answer to this follows that.
        channel.cancel();
        let mut count = 1;
        while let Some(after) = next_delivery(&mut *channel).await? {
            last = Some(after);
            count += 1;
        }
        if count < prefetch {
            return Ok(last);
        }
    }
}
