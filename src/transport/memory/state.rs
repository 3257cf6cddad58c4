//! The whole broker as plain data, and the passing of time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use tokio::time::Instant;
use tower_rabbitmq_layers::format::{delay, epoch_millis, names, now as wall_clock};

use super::{
    channel::{ChannelState, Unacked},
    connection::ConnectionState,
    exchanges::KINDS,
    faults::{Faults, Version},
    publishing::{Routed, Unconfirmed},
    queue::MemoryQueue,
    record::{BrokerEvent, CloseCause, GiveUpCause, Record},
    routing::Undelivered,
    timed::TimedMap,
};
use crate::{
    topology::{Binding, Exchange},
    transport::{ChannelEvent, RawDelivery},
    wire::Error,
};

/// Ordered maps throughout, so that the same calls give the same run.
#[derive(Default)]
pub(super) struct VirtualHost {
    pub(super) exchanges: BTreeMap<String, Exchange>,
    pub(super) queues: TimedMap<String, MemoryQueue>,
    /// By their exchanges, and then by their keys.
    pub(super) bindings: BTreeMap<String, BTreeMap<String, Vec<Binding>>>,
    /// The names of those that have not been killed.
    pub(super) clients: BTreeMap<u64, String>,
    pub(super) clients_made: u64,
    pub(super) connections: BTreeMap<u64, ConnectionState>,
    pub(super) channels: TimedMap<u64, ChannelState>,
    pub(super) unconfirmed: VecDeque<Unconfirmed>,
    /// Publishes that wait for a stalled queue, oldest first.
    pub(super) stalled: Vec<Routed>,
    /// Dead letters that are kept until their target takes them, oldest first.
    pub(super) undelivered: VecDeque<Undelivered>,
    pub(super) expected_consumers: Vec<String>,
    /// What the readers of streams have yet to finish, which their acks do not show.
    pub(super) unfinished_reads: usize,
    pub(super) faults: Faults,
    pub(super) unknown_tags: usize,
    pub(super) record: Record,
    last_id: u64,
}

impl VirtualHost {
    pub(super) fn new() -> Self {
        let built_in = KINDS.map(|kind| Exchange::new(format!("amq.{kind}"), kind));
        Self { exchanges: built_in.map(|it| (it.name.clone(), it)).into(), ..Self::default() }
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn advance(&mut self, now: Instant) {
        if self.faults.is_stopped {
            return;
        }
        let version = self.faults.version;
        self.queues.wake_those_due(now);
        self.channels.wake_those_due(now);
        self.answer_publishes(now);
        self.receive_settlements(now);
        self.time_consumers_out(now);
        self.offer_dead_letters_again(now);
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        while let Some(name) = self.queues.find_awake(|it| is_due(it.next_expiry(version)))
            && let Some(expired) =
                self.queues.get_mut(&name).and_then(|it| it.take_expired(version))
        {
            self.dead_letter(&name, expired, GiveUpCause::Expired, now);
        }
        while let Some(name) = self.queues.find_awake(|it| is_due(it.expires_at())) {
            self.delete_queue(&name);
        }

        // A queue has more to deliver only if it has changed, or one of its channels has.
        let of_channels = self.channels.awake().map(|(_, channel)| &channel.queue);
        let names: BTreeSet<_> =
            self.queues.awake().map(|(name, _)| name).chain(of_channels).cloned().collect();
        for name in names {
            if let Some(queue) = self.queues.get_mut(&name) {
                queue.deliver_from_log(&mut self.channels, &mut self.record, now);
                deliver(queue, &mut self.channels, &mut self.record, version, now);
            }
        }
        self.queues.put_to_sleep(|it| earliest([it.next_expiry(version), it.expires_at()]));
        let Self { channels, queues, faults, .. } = self;
        channels
            .put_to_sleep(|it| earliest([it.next_settlement(), it.times_out_at(faults, queues)]));
    }

    /// For a change of the rules by which deadlines are found.
    pub(super) fn wake_all(&mut self) {
        self.queues.wake_all();
        self.channels.wake_all();
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let next_offer = self.undelivered.front().map(|it| it.due);
        let of_maps = earliest([self.queues.next_deadline(), self.channels.next_deadline()]);
        earliest([of_maps, self.next_confirm(), next_offer]).filter(|_| !self.faults.is_stopped)
    }

    pub(super) fn is_idle(&self) -> bool {
        let is_empty =
            |name| self.queues.get(name).is_none_or(|queue: &MemoryQueue| queue.ready.is_empty());
        self.unconfirmed.is_empty()
            && self.stalled.is_empty()
            && self.unfinished_reads == 0
            && self.channels.values().all(|channel| channel.unacked.is_empty())
            && self.expected_consumers.iter().all(is_empty)
    }

    pub(super) fn has_waiting_retries(&self) -> bool {
        !self.undelivered.is_empty()
            || self.queues.values().any(|queue| queue.is_rung() && !queue.ready.is_empty())
    }

    pub(super) fn expire_rungs(&mut self) -> usize {
        let now = Instant::now();
        let waiting = self
            .queues
            .values_mut()
            .filter(|queue| queue.is_rung())
            .flat_map(|queue| &mut queue.ready);
        waiting.fold(0, |count, stored| {
            stored.expires_at = Some(now);
            // Or the consumer or the relay would find it early, and send it back to wait.
            let headers = &mut Arc::make_mut(&mut stored.content).properties.headers;
            headers.remove(names::NOT_BEFORE);
            if let Some(due) = headers.get_mut(delay::DUE) {
                *due = epoch_millis(wall_clock()).into();
            }
            count + 1
        })
    }

    pub(super) fn close_connection(&mut self, id: u64, cause: CloseCause, error: &Error) {
        let Some(connection) = self.connections.remove(&id) else { return };
        connection.status.update(|status| status.lost = Some(error.clone()));
        self.record.add(|| BrokerEvent::Disconnected { connection: id });

        let channels = self.channels.iter().filter(|(_, channel)| channel.connection == id);
        for channel in channels.map(|(&channel, _)| channel).collect::<Vec<_>>() {
            self.close_channel(channel, cause, error.clone());
        }
        // "Unknown" means either: the older half reached its queues, the rest did not.
        self.abandon_publishes(id, |sent| sent / 2);

        let owned = self.queues.iter().filter(|(_, queue)| queue.owner == Some(id));
        for queue in owned.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.delete_queue(&queue);
        }
    }
}

fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

fn deliver(
    queue: &mut MemoryQueue,
    channels: &mut TimedMap<u64, ChannelState>,
    record: &mut Record,
    version: Version,
    now: Instant,
) {
    if version != Version::V3_13 && queue.declared.is_quorum() && queue.has_single_active_consumer()
    {
        // It gets nothing more while it has to make way, and makes way once it holds nothing.
        let priority = |id: &u64| channels.get(id).map_or(0, ChannelState::priority);
        let best = queue.consumers.iter().enumerate().min_by_key(|(_, id)| Reverse(priority(id)));
        if let Some((place @ 1.., _)) = best {
            if channels.get(&queue.consumers[0]).is_some_and(|active| !active.unacked.is_empty()) {
                return;
            }
            queue.consumers.swap(0, place);
        }
    }
    let eligible = if queue.has_single_active_consumer() { 1 } else { usize::MAX };
    while !queue.ready.is_empty()
        && let Some(turn) = next_turn(queue.consumers.iter().take(eligible), channels)
        && let Some(channel) = channels.get_mut(&queue.consumers[turn])
        && let Some(stored) = queue.take_next(version)
    {
        let mut content = queue.content_of(&stored, version);
        let redelivered = stored.returns > 0;
        let delivery = record.number_delivery(&mut content);
        record.add(|| BrokerEvent::Delivered {
            delivery,
            copy: stored.sequence,
            connection: channel.connection,
            channel: queue.consumers[turn],
            returns: stored.returns,
        });
        let tag = channel.hold(Unacked { delivery, stored, since: now });
        channel.send(ChannelEvent::Delivery(RawDelivery {
            tag,
            redelivered,
            content: Box::new(content),
            defect: None,
        }));
        if eligible > 1 {
            queue.consumers.rotate_left(turn + 1);
        }
    }
}

/// The place of the first consumer with room, among those of the highest priority that have any.
fn next_turn<'a>(
    consumers: impl Iterator<Item = &'a u64>,
    channels: &TimedMap<u64, ChannelState>,
) -> Option<usize> {
    let with_room = consumers
        .enumerate()
        .filter_map(|(place, id)| Some((place, channels.get(id).filter(|it| it.has_room())?)));
    with_room.min_by_key(|(_, channel)| Reverse(channel.priority())).map(|(place, _)| place)
}
