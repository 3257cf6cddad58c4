//! A stream: a log in segments, in which each subscription has a place of its own.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;
use tower_rabbitmq_layers::{
    HeaderValue, Headers,
    format::{epoch_millis, limits::properties_size, names, now as wall_clock},
};

use super::{
    MemoryBroker,
    channel::{ChannelState, Unacked},
    queue::{MemoryQueue, Stored},
    record::{BrokerEvent, Record},
    state::VirtualHost,
    timed::TimedMap,
};
use crate::{
    topology::{MAX_AGE, MAX_BYTES, Queue, SEGMENT_BYTES, parse_age},
    transport::{ChannelEvent, RawDelivery},
    wire::{Content, Error, ErrorKind, Result},
};

/// RabbitMQ's default.
const DEFAULT_SEGMENT_BYTES: usize = 500_000_000;

pub(super) struct Log {
    /// Oldest first. None is empty.
    segments: VecDeque<Segment>,
    next_offset: u64,
    segment_bytes: usize,
    max_bytes: usize,
    max_age: Duration,
}

struct Segment {
    entries: Vec<Entry>,
    bytes: usize,
}

pub(super) struct Entry {
    offset: u64,
    written: SystemTime,
    sequence: u64,
    content: Arc<Content>,
}

impl Entry {
    pub(super) fn as_stored(&self) -> Stored {
        let content = self.content.clone();
        Stored { sequence: self.sequence, content, returns: 0, failures: 0, expires_at: None }
    }
}

impl Log {
    pub(super) fn new(declared: &Queue) -> Self {
        let size = |name| usize::try_from(declared.number(name)?).ok();
        Self {
            segments: VecDeque::new(),
            next_offset: 0,
            segment_bytes: size(SEGMENT_BYTES).unwrap_or(DEFAULT_SEGMENT_BYTES),
            max_bytes: size(MAX_BYTES).unwrap_or(usize::MAX),
            max_age: declared.text(MAX_AGE).and_then(parse_age).unwrap_or(Duration::MAX),
        }
    }

    pub(super) fn append(&mut self, sequence: u64, mut content: Arc<Content>) {
        // RabbitMQ begins each later segment with a record of its writers, which takes an offset.
        let is_full = self.segments.back().is_some_and(|last| last.bytes >= self.segment_bytes);
        let offset = self.next_offset + u64::from(is_full);
        self.next_offset = offset + 1;
        let bytes = content.body.len() + properties_size(&content.properties).unwrap_or_default();
        let headers = &mut Arc::make_mut(&mut content).properties.headers;
        let is_nested =
            |value: &HeaderValue| matches!(value, HeaderValue::Array(_) | HeaderValue::Table(_));
        headers.retain(|name, value| name.starts_with("x-") || !is_nested(value));
        headers.insert(names::STREAM_OFFSET, offset.cast_signed());

        let entry = Entry { offset, written: wall_clock(), sequence, content };
        match self.segments.back_mut().filter(|_| !is_full) {
            Some(last) => {
                last.entries.push(entry);
                last.bytes += bytes;
            }
            None => {
                self.segments.push_back(Segment { entries: vec![entry], bytes });
                self.apply_retention();
            }
        }
    }

    /// The segment that is being written always stays.
    fn apply_retention(&mut self) {
        let mut bytes: usize = self.segments.iter().map(|segment| segment.bytes).sum();
        let is_too_old = |entry: &Entry| {
            wall_clock().duration_since(entry.written).is_ok_and(|age| age > self.max_age)
        };
        while self.segments.len() > 1
            && let Some(oldest) = self.segments.front()
            && (bytes > self.max_bytes || oldest.entries.last().is_some_and(is_too_old))
        {
            bytes -= oldest.bytes;
            self.segments.pop_front();
        }
    }

    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.segments.iter().flat_map(|segment| &segment.entries)
    }

    fn first_from(&self, offset: u64) -> Option<&Entry> {
        self.segments.iter().find_map(|Segment { entries, .. }| {
            entries.get(entries.partition_point(|entry| entry.offset < offset))
        })
    }

    fn first_since(&self, millis: i64) -> Option<&Entry> {
        self.entries().find(|entry| epoch_millis(entry.written) >= millis)
    }

    /// Here each message is a chunk of its own. `None` if the argument means nothing.
    fn starting_offset(&self, wish: &HeaderValue) -> Option<u64> {
        let entry = match (wish, wish.as_str()) {
            (_, Some("first")) => return Some(0),
            (_, Some("last")) => self.entries().next_back(),
            (_, Some("next")) => None,
            (_, Some(age)) => {
                let since = wall_clock().checked_sub(parse_age(age)?);
                self.first_since(since.map_or(0, epoch_millis))
            }
            (HeaderValue::Timestamp(seconds), _) => {
                self.first_since(i64::try_from(seconds.saturating_mul(1000)).unwrap_or(i64::MAX))
            }
            // As on RabbitMQ, an offset past the end is waited for.
            (number, _) => return Some(number.as_i64()?.max(0).cast_unsigned()),
        };
        Some(entry.map_or(self.next_offset, |entry| entry.offset))
    }
}

impl MemoryQueue {
    /// Where a subscription with these arguments begins. Only a stream takes an offset.
    pub(super) fn starting_offset(&self, arguments: &Headers) -> Result<u64> {
        let offset = match (&self.log, arguments.get(names::STREAM_OFFSET)) {
            (log, None) => Some(log.as_ref().map_or(0, |log| log.next_offset)),
            (log, Some(wish)) => log.as_ref().and_then(|log| log.starting_offset(wish)),
        };
        offset.ok_or_else(|| {
            let name = self.declared.name.escape_debug();
            let text = format_args!(
                "PRECONDITION_FAILED - invalid arg 'x-stream-offset' for queue '{name}'"
            );
            Error::of_the_broker(ErrorKind::Conflict, text)
        })
    }

    pub(super) fn deliver_from_log(
        &self,
        channels: &mut TimedMap<u64, ChannelState>,
        record: &mut Record,
        now: Instant,
    ) {
        let Some(log) = &self.log else { return };
        for &id in &self.consumers {
            while let Some(channel) = channels.get_mut(&id).filter(|it| it.has_room())
                && let Some(entry) = log.first_from(channel.next_offset)
            {
                channel.next_offset = entry.offset + 1;
                let mut content = Box::new(Content::clone(&entry.content));
                let delivery = record.number_delivery(&mut content);
                let copy = entry.sequence;
                let connection = channel.connection;
                record.add(|| BrokerEvent::Delivered {
                    delivery,
                    copy,
                    connection,
                    channel: id,
                    returns: 0,
                });
                let tag = channel.hold(Unacked { delivery, stored: entry.as_stored(), since: now });
                let delivery = RawDelivery { tag, redelivered: false, content, defect: None };
                channel.send(ChannelEvent::Delivery(delivery));
            }
        }
    }
}

impl VirtualHost {
    /// RabbitMQ cannot convert a decimal header for a stream, and the publisher's connection dies of that.
    pub(super) fn crashes_a_stream(&self, content: &Content) -> bool {
        let mut values = content.properties.headers.iter().map(|(_, value)| value);
        let targets = || self.route(&content.exchange, content).unwrap_or_default();
        values.any(|value| matches!(value, HeaderValue::Decimal { .. }))
            && targets().iter().any(|target| self.queues[target].log.is_some())
    }
}

/// Streams.
impl MemoryBroker {
    /// Uses up the next `count` offsets of `stream` with no message, as RabbitMQ does when a client
    /// of its stream protocol stores an offset there, or writes a compressed batch.
    pub fn skip_offsets(&self, stream: &str, count: u32) {
        self.change(|state| {
            if let Some(log) = state.queues.get_mut(stream).and_then(|queue| queue.log.as_mut()) {
                log.next_offset += u64::from(count);
            }
        });
    }

    pub(crate) fn unfinished_read(&self) -> UnfinishedRead {
        self.change(|state| state.unfinished_reads += 1);
        UnfinishedRead(self.clone())
    }
}

/// Keeps the broker from being [idle](MemoryBroker::idle). A reader acks a message before it runs it.
#[derive(Debug)]
pub(crate) struct UnfinishedRead(MemoryBroker);

impl Drop for UnfinishedRead {
    fn drop(&mut self) {
        self.0.change(|state| state.unfinished_reads -= 1);
    }
}
