//! A store of sagas inside the process.

mod outbox;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use tower_rabbitmq_layers::{BoxError, Message, Outgoing, Shutdown, format::now};

use self::outbox::{Outbox, Purpose, sealed};
use super::{
    store::{Change, Instance, Locked, MOST_HELD, Record, SagaStore},
    turns::{Turn, Turns},
};
use crate::broker::Broker;

/// A [`SagaStore`] for tests, simulations and examples. **All that it has is lost with the process.** Clones
/// share it, as replicas share a database.
#[derive(Clone, Default)]
pub struct MemorySagas {
    turns: Turns,
    tables: Arc<Mutex<Tables>>,
}

#[derive(Default)]
struct Tables {
    instances: BTreeMap<u128, Row>,
    /// The instances that are not running, by when they are forgotten.
    expiries: BTreeSet<(SystemTime, u128)>,
    /// By virtual host.
    outboxes: BTreeMap<String, Arc<Outbox>>,
}

#[derive(Default)]
struct Row {
    record: Record,
    journal: BTreeSet<u128>,
    expires_at: Option<SystemTime>,
}

/// The lock of [`MemorySagas`].
pub struct MemoryLock {
    instance: u128,
    outbox: Arc<Outbox>,
    /// The instance's own, in case its time ends while it is locked.
    journal: BTreeSet<u128>,
    _turn: Turn,
}

impl MemorySagas {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn outbox(&self, virtual_host: &str) -> Arc<Outbox> {
        self.tables.lock().outboxes.entry(virtual_host.to_owned()).or_default().clone()
    }
}

impl Tables {
    fn forget_the_expired(&mut self) {
        while let Some(&(_, instance)) = self.expiries.first().filter(|(at, _)| *at <= now()) {
            self.expiries.pop_first();
            self.instances.remove(&instance);
        }
    }
}

impl SagaStore for MemorySagas {
    type Lock = MemoryLock;

    async fn lock(
        &self,
        instance: &Instance,
        entry: u128,
        _: &mut Message,
    ) -> Result<Option<Locked<MemoryLock>>, BoxError> {
        let (_turn, outbox) =
            (self.turns.take(instance.id).await, self.outbox(&instance.virtual_host));
        let mut tables = self.tables.lock();
        tables.forget_the_expired();
        let row = tables.instances.get(&instance.id);
        let journal = row
            .filter(|row| row.expires_at.is_some())
            .map(|row| row.journal.clone())
            .unwrap_or_default();
        Ok(Some(Locked {
            lock: MemoryLock { instance: instance.id, outbox, journal, _turn },
            record: row.map(|row| row.record.clone()).unwrap_or_default(),
            is_duplicate: row.is_some_and(|row| row.journal.contains(&entry)),
        }))
    }

    async fn commit(&self, lock: MemoryLock, change: Change) -> Result<(), BoxError> {
        let Change { record, entry, publishes, timers, wakes_held, forget_after } = change;
        let publishes = publishes.into_iter().map(sealed).collect::<Result<Vec<_>, _>>()?;
        let seal_timer = |(name, set): (String, Option<(SystemTime, Outgoing)>)| {
            let set =
                set.map(|(due, message)| sealed(message).map(|message| (due, message))).transpose();
            set.map(|set| (Purpose::Timer(name), set))
        };
        let timers = timers.into_iter().map(seal_timer).collect::<Result<Vec<_>, _>>()?;

        let Tables { instances, expiries, .. } = &mut *self.tables.lock();
        let row = instances.entry(lock.instance).or_default();
        row.record = record;
        row.journal.extend(lock.journal.iter().chain([&entry.hash]));
        if let Some(earlier) =
            std::mem::replace(&mut row.expires_at, forget_after.map(|after| now() + after))
        {
            expiries.remove(&(earlier, lock.instance));
        }
        expiries.extend(row.expires_at.map(|at| (at, lock.instance)));

        lock.outbox.change(|waiting| {
            publishes.into_iter().for_each(|message| waiting.send(message));
            timers.into_iter().for_each(|(timer, set)| waiting.schedule(lock.instance, timer, set));
            if wakes_held {
                waiting
                    .held(lock.instance)
                    .into_iter()
                    .for_each(|held| waiting.send_now(lock.instance, held));
            }
        });
        Ok(())
    }

    async fn hold(
        &self,
        lock: MemoryLock,
        entry: u128,
        message: Outgoing,
        until: SystemTime,
    ) -> Result<bool, BoxError> {
        let (held, message) = (Purpose::Held(entry), sealed(message)?);
        Ok(lock.outbox.change(|waiting| {
            let has_room =
                waiting.held(lock.instance).iter().filter(|&it| *it != held).count() < MOST_HELD;
            if has_room {
                waiting.schedule(lock.instance, held, Some((until, message)));
            }
            has_room
        }))
    }

    async fn relay(self, broker: Broker, stop: Shutdown) -> Result<(), BoxError> {
        self.outbox(broker.virtual_host()).relay(&broker, &stop).await;
        Ok(())
    }
}

impl fmt::Debug for MemorySagas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemorySagas")
            .field("instances", &self.tables.lock().instances.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for MemoryLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryLock").finish_non_exhaustive()
    }
}
