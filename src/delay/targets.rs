//! Keeps a target that confirms nothing, such as a queue with no leader, from taking every prefetch slot.
//!
//! A route, and an exchange, may have only so many publishes that the broker has not answered. The
//! next message waits for room while answers come, and goes back to the delay queues if none does.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::TaskTracker;

/// RabbitMQ stops a channel that is 32 publishes ahead of a quorum queue, and the routes of one
/// exchange share a channel.
const MOST_FOR_A_ROUTE: usize = 24;
/// How long an answer can be overdue before no more messages wait for its target.
const STALL: Duration = Duration::from_millis(500);
/// From here on, a message waits for its own confirm only if few others do.
const LONG_CONFIRM: Duration = Duration::from_secs(2);
/// A new channel needs three round trips for its first confirm.
const ROUND_TRIPS_ALLOWED: u32 = 3;
/// A confirm that took longer tells of a stall, and not of the link.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(5);

/// An exchange, with a routing key or as a whole.
type Key = (String, Option<String>);

#[derive(Default)]
pub(super) struct Targets {
    limits: Mutex<HashMap<Key, Weak<Limit>>>,
    long_waits: TaskTracker,
    /// How long the latest confirm took, of any target or delay queue.
    round_trip: Mutex<Option<Duration>>,
}

struct Limit {
    room: Arc<Semaphore>,
    /// When room was last taken or given back.
    moved_at: Mutex<Instant>,
}

/// Room for one publish. Keep it until the broker has answered, even if nobody waits for that any
/// more, so that a stall makes only so many duplicates however long it lasts.
pub(super) struct Room {
    _of_route: Share,
    _of_exchange: Option<Share>,
}

struct Share {
    limit: Arc<Limit>,
    _permit: OwnedSemaphorePermit,
}

impl Targets {
    /// `None` if the target has stalled. `slots` is the relay's prefetch.
    pub(super) async fn room(&self, exchange: &str, key: &str, slots: usize) -> Option<Room> {
        let route = (exchange.to_owned(), Some(key.to_owned()));
        let of_route = self.limit(route, MOST_FOR_A_ROUTE.min(slots / 8)).share(self).await?;
        let of_exchange = match exchange {
            "" => None,
            _ => Some(self.limit((exchange.to_owned(), None), slots / 2).share(self).await?),
        };
        Some(Room { _of_route: of_route, _of_exchange: of_exchange })
    }

    /// Awaits `confirm`, unless it is slow and half of the slots wait for such ones already. Giving
    /// up makes a duplicate if the publish does arrive, which is why the first half do not.
    pub(super) async fn unless_crowded<T>(
        &self,
        confirm: impl Future<Output = T>,
        slots: usize,
    ) -> Option<T> {
        let mut confirm = std::pin::pin!(confirm);
        if let Ok(answer) = timeout(LONG_CONFIRM + self.allowed_for_the_link(), &mut confirm).await
        {
            return Some(answer);
        }
        let _waiting = self.long_waits.token();
        if self.long_waits.len() > slots / 2 {
            return None;
        }
        Some(confirm.await)
    }

    /// Awaits `confirm`, and learns from it how slow the link is.
    pub(super) async fn timing<E>(
        &self,
        confirm: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        let sent = Instant::now();
        confirm.await?;
        *self.round_trip.lock() = Some(sent.elapsed().min(LONGEST_ROUND_TRIP));
        Ok(())
    }

    fn allowed_for_the_link(&self) -> Duration {
        self.round_trip.lock().map_or(LONG_CONFIRM, |it| it * ROUND_TRIPS_ALLOWED)
    }

    fn limit(&self, key: Key, size: usize) -> Arc<Limit> {
        let mut limits = self.limits.lock();
        if let Some(limit) = limits.get(&key).and_then(Weak::upgrade) {
            return limit;
        }
        // Routing keys often hold ids, so the unused ones go before the map would grow.
        if limits.len() == limits.capacity() {
            limits.retain(|_, limit| limit.strong_count() > 0);
            let in_use = limits.len();
            limits.reserve(in_use);
        }
        let room = Arc::new(Semaphore::new(size.max(1)));
        let limit = Arc::new(Limit { room, moved_at: Mutex::new(Instant::now()) });
        limits.insert(key, Arc::downgrade(&limit));
        limit
    }
}

impl Limit {
    async fn share(self: Arc<Self>, targets: &Targets) -> Option<Share> {
        let mut acquiring = std::pin::pin!(self.room.clone().acquire_owned());
        loop {
            let moved_at = *self.moved_at.lock();
            // A free permit wins over a deadline that has passed.
            match timeout_at(moved_at + STALL + targets.allowed_for_the_link(), &mut acquiring)
                .await
            {
                Ok(permit) => {
                    *self.moved_at.lock() = Instant::now();
                    return Some(Share { limit: self, _permit: permit.ok()? });
                }
                Err(_) if *self.moved_at.lock() == moved_at => return None,
                Err(_) => {}
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        *self.limit.moved_at.lock() = Instant::now();
    }
}
