//! The record of what the broker did, which it keeps on request.

use std::mem;

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, PublishError, Shutdown, Source};

use super::MemoryBroker;
use crate::{
    transport::{ConnectionRole, PublishRequest},
    wire::Content,
};

/// Under the reserved prefix, so that it is not among the application's headers.
const DELIVERY_NUMBER: &str = "tower-rabbitmq-delivery";

/// An event, and when it happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The time, by tokio's clock.
    pub at: Instant,
    /// What happened.
    pub event: BrokerEvent,
}

/// Something that a [`MemoryBroker`] did.
///
/// Events name things by numbers, which a broker never uses twice. A *publish* is one sending of a
/// message, a *copy* is a message in one queue, and a *delivery* is one handing of a copy to a consumer.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the numbers that are described above")]
pub enum BrokerEvent {
    /// The client with this [name](crate::BrokerBuilder::name) opened a connection.
    #[non_exhaustive]
    Connected { connection: u64, role: ConnectionRole, client: String },
    /// A connection was closed or cut.
    #[non_exhaustive]
    Disconnected { connection: u64 },
    /// A connection published under an alarm, and was blocked.
    #[non_exhaustive]
    Blocked { connection: u64 },
    /// The alarm was cleared, so no connection is blocked.
    #[non_exhaustive]
    Unblocked {},
    /// A client sent a message along this route.
    #[non_exhaustive]
    Published {
        publish: u64,
        connection: u64,
        exchange: String,
        routing_key: String,
        is_mandatory: bool,
        message: Message,
    },
    /// A publish was confirmed. `is_awaited` is false if its sender had stopped waiting.
    #[non_exhaustive]
    Confirmed { publish: u64, is_awaited: bool },
    /// A publish was nacked, returned or found too large.
    #[non_exhaustive]
    Refused { publish: u64, error: PublishError },
    /// A publish will get no answer, because its connection closed. It may have been stored.
    #[non_exhaustive]
    Abandoned { publish: u64 },
    /// A queue took a message.
    #[non_exhaustive]
    Stored { copy: u64, queue: String, origin: Origin },
    /// A consumer was handed a copy, which its queue had had back `returns` times.
    #[non_exhaustive]
    Delivered { delivery: u64, copy: u64, connection: u64, channel: u64, returns: u32 },
    /// A consumer acked a delivery, so its copy is gone.
    #[non_exhaustive]
    Acked { delivery: u64 },
    /// A consumer's ack or requeue is [on its way](MemoryBroker::delay_acks), and may never arrive.
    #[non_exhaustive]
    SettlementDelayed { delivery: u64 },
    /// A consumer rejected a delivery, so its queue gives it up.
    #[non_exhaustive]
    Rejected { delivery: u64 },
    /// A delivery outlasted the consumer timeout, and its queue took it back with the channel open.
    #[non_exhaustive]
    TimedOut { delivery: u64 },
    /// A consumer handed a delivery back.
    #[non_exhaustive]
    Requeued { delivery: u64 },
    /// The broker cancelled a channel's subscription. The channel keeps its deliveries.
    #[non_exhaustive]
    SubscriptionCancelled { channel: u64 },
    /// A channel closed, which hands back all the deliveries that it held.
    #[non_exhaustive]
    ChannelClosed { channel: u64, cause: CloseCause },
    /// A queue gave a copy up. Next it is either stored as a dead letter, or dropped.
    #[non_exhaustive]
    GivenUp { copy: u64, cause: GiveUpCause },
    /// No queue took a copy that was given up, so it is gone.
    #[non_exhaustive]
    Dropped { copy: u64 },
}

/// Where a stored message came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The publish with this number.
    Publish(u64),
    /// The copy with this number, which its queue dead-lettered.
    DeadLetter(u64),
}

/// Why a channel closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseCause {
    /// The client closed it, or closed its connection.
    Client,
    /// Its connection was [cut](MemoryBroker::cut_connections).
    ConnectionCut,
    /// Its process was [killed](MemoryBroker::kill).
    Killed,
    /// It held a delivery past the [consumer timeout](MemoryBroker::set_consumer_timeout).
    ConsumerTimeout,
    /// It subscribed to a queue that does not exist, or that it may not read.
    RefusedSubscription,
    /// It settled a delivery that it did not hold.
    UnknownDelivery,
}

/// Why a queue gave a message up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GiveUpCause {
    /// Its time to live ran out.
    Expired,
    /// It had been handed back too often.
    DeliveryLimit,
    /// It was the oldest in a full queue.
    LengthLimit,
    /// A consumer rejected it.
    Rejected,
    /// The queue was deleted.
    QueueDeleted,
    /// The queue was purged.
    Purged,
}

/// The number of the [delivery](BrokerEvent::Delivered) that `message` is, if the broker was recording.
///
/// A forwarded copy keeps the number. So for a [published](BrokerEvent::Published) message, this is
/// the delivery that it was copied from.
pub fn delivery_number(message: &Message) -> Option<u64> {
    message.properties().headers.get(DELIVERY_NUMBER)?.as_i64()?.try_into().ok()
}

/// The record.
impl MemoryBroker {
    /// Starts to keep a [record of events](crate::memory), which grows until it is
    /// [taken](Self::take_record).
    ///
    /// From now on each delivery has one header more, `tower-rabbitmq-delivery`, which holds its
    /// [number](delivery_number).
    pub fn start_recording(&self) {
        self.0.state.update(|state| {
            state.record.source = Some(Source::new("", 1, &Shutdown::new()));
        });
    }

    /// Removes and returns the events since the last call, oldest first. There are none before
    /// [`start_recording`](Self::start_recording).
    pub fn take_record(&self) -> Vec<Entry> {
        // Looking wakes nobody, so a run is the same however often its record is taken.
        self.0.state.read(|state| mem::take(&mut *state.record.entries.lock()))
    }
}

#[derive(Default)]
pub(super) struct Record {
    /// The source of the recorded messages. There is one only while recording.
    source: Option<Source>,
    entries: parking_lot::Mutex<Vec<Entry>>,
    deliveries: u64,
    #[cfg(feature = "simulation")]
    pub(super) census: super::simulated::Census,
}

impl Record {
    pub(super) fn add(&mut self, event: impl FnOnce() -> BrokerEvent) {
        if self.source.is_some() {
            self.entries.get_mut().push(Entry { at: Instant::now(), event: event() });
        }
    }

    pub(super) fn add_publish(&mut self, publish: u64, connection: u64, request: &PublishRequest) {
        let Some(source) = self.source.clone() else { return };
        let content = &*request.content;
        self.add(|| BrokerEvent::Published {
            publish,
            connection,
            is_mandatory: request.is_mandatory,
            exchange: content.exchange.clone(),
            routing_key: content.routing_key.clone(),
            message: content.clone().into_message().source(source).build(),
        });
    }

    #[cfg(feature = "simulation")]
    pub(super) fn note_queue(&mut self, queue: &crate::topology::Queue) {
        if self.source.is_some() {
            self.census.declared.insert(queue.name.clone(), queue.clone());
        }
    }

    #[cfg(feature = "simulation")]
    pub(super) fn note_consumer(&mut self, queue: &str) {
        if self.source.is_some() {
            self.census.consumed.insert(queue.to_owned());
        }
    }

    /// Gives a delivery its number, and writes that into its headers if this is recording.
    pub(super) fn number_delivery(&mut self, content: &mut Content) -> u64 {
        self.deliveries += 1;
        if self.source.is_some() {
            content.properties.headers.insert(DELIVERY_NUMBER, self.deliveries.cast_signed());
        }
        self.deliveries
    }
}
