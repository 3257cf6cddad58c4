//! What the processes of one run share: the broker, the timeline, and the count of steps.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tower_rabbitmq_layers::Message;

use super::{
    audit::Promises,
    event::{Ending, Event, Worker},
    panics,
    text::{count, time},
    timeline::Timeline,
};
use crate::transport::memory::{
    MemoryBroker,
    record::{BrokerEvent, delivery_number},
};

/// The broker of one [run](super::custom::Run), and its timeline so far. Clones share them.
#[derive(Clone)]
pub struct World(Arc<WorldInner>);

struct WorldInner {
    memory: MemoryBroker,
    began: Instant,
    steps: Arc<Steps>,
    state: Mutex<Chronicle>,
}

#[derive(Default)]
struct Chronicle {
    events: Vec<(Duration, Event)>,
    promises: BTreeMap<String, Promises>,
    work_started: usize,
    deliveries_and_calls: usize,
    awaits: usize,
    /// How many there had been when the broker last did something.
    awaits_with_traffic: usize,
    is_over: bool,
}

/// Counts events, awaits and jumps of the clock. Unlike real time, this comes out the same in every
/// run, so it is what ends one that would go on for ever.
pub(super) struct Steps {
    taken: AtomicUsize,
    most: AtomicUsize,
    pub(super) used_up: CancellationToken,
}

impl Steps {
    pub(super) fn new(most: usize) -> Self {
        Self { taken: 0.into(), most: most.into(), used_up: CancellationToken::new() }
    }

    pub(super) fn take(&self, steps: usize) {
        if self.taken.fetch_add(steps, Relaxed) >= self.most.load(Relaxed) {
            self.used_up.cancel();
        }
    }

    pub(super) fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

impl World {
    pub(super) fn new(steps: Arc<Steps>) -> Self {
        let memory = MemoryBroker::new();
        memory.start_recording();
        Self(Arc::new(WorldInner { memory, began: Instant::now(), steps, state: Mutex::default() }))
    }

    /// The broker, to inflict faults on. Its record is the timeline's, so do not take it.
    pub fn memory(&self) -> &MemoryBroker {
        &self.0.memory
    }

    /// Holds the consumers of `queue` to the whole audit.
    pub fn promise(&self, queue: impl Into<String>, promises: Promises) {
        self.0.state.lock().promises.insert(queue.into(), promises);
    }

    pub(super) fn has_promises(&self) -> bool {
        !self.0.state.lock().promises.is_empty()
    }

    /// Adds an event, after all that the broker has done so far.
    pub fn add(&self, event: Event) {
        self.catch_up();
        self.0.steps.take(1);
        let mut state = self.0.state.lock();
        state.deliveries_and_calls += usize::from(matches!(event, Event::Called { .. }));
        if !state.is_over {
            state.events.push((self.0.began.elapsed(), event));
        }
    }

    /// Moves the broker's record, and any panics, into the timeline.
    pub(super) fn catch_up(&self) {
        let record = self.0.memory.take_record();
        self.0.steps.take(record.len());
        let mut state = self.0.state.lock();
        for entry in record {
            state.awaits_with_traffic = state.awaits;
            state.deliveries_and_calls +=
                usize::from(matches!(entry.event, BrokerEvent::Delivered { .. }));
            state.events.push((entry.at - self.0.began, Event::Broker(entry.event)));
        }
        let now = self.0.began.elapsed();
        state.events.extend(panics::take().into_iter().map(|it| (now, Event::Panicked(it))));
    }

    /// For a handler or a layer under [promises](Self::promise) to call when it gets a message.
    ///
    /// # Panics
    /// If the message was not delivered by this world's broker.
    pub fn start_work(&self, message: &Message, worker: Worker) -> Work {
        let delivery = delivery_number(message).expect("the message comes from the world's broker");
        let work = {
            let mut state = self.0.state.lock();
            state.work_started += 1;
            state.work_started
        };
        let attempt = message.envelope().attempt();
        self.add(Event::WorkStarted { work, delivery, attempt, worker });
        Work { world: self.clone(), work, ending: Ending::Interrupted }
    }

    /// Waits until no message is left for a consumer, in its queue or on its way there, and says
    /// whether that happened. It gives up, which the audit reports, if nothing moves for as long as
    /// `patience`. Dropping the future has no effect.
    pub async fn settle(&self, patience: Duration) -> bool {
        self.wait_while_work_goes_on(patience, "the work is not done", self.0.memory.out_of_work())
            .await
    }

    pub(super) async fn wait_while_work_goes_on(
        &self,
        patience: Duration,
        otherwise: &str,
        done: impl Future<Output = ()>,
    ) -> bool {
        let mut done = std::pin::pin!(done);
        loop {
            let before = self.progress();
            if timeout(patience, &mut done).await.is_ok() {
                return true;
            }
            if self.progress() == before {
                self.give_up(format_args!(
                    "{otherwise}, and nothing has moved for {}",
                    time(patience)
                ));
                return false;
            }
        }
    }

    /// Under promises only work counts, so that a message that goes round unhandled is a stall.
    fn progress(&self) -> usize {
        self.catch_up();
        let state = self.0.state.lock();
        if state.promises.is_empty() { state.deliveries_and_calls } else { state.work_started }
    }

    pub(super) fn give_up(&self, why: impl fmt::Display) {
        let mut words = why.to_string();
        for (queue, left) in self.0.memory.work_left() {
            words += &format!("; {queue:?} has {} left", count(left, "message"));
        }
        self.add(Event::GaveUp(words));
    }

    pub(super) fn limit_steps(&self, most: usize) {
        self.0.steps.most.store(most, Relaxed);
    }

    /// Gives its number.
    pub(super) fn note_await(&self) -> usize {
        self.0.steps.take(1);
        let mut state = self.0.state.lock();
        state.awaits += 1;
        state.awaits
    }

    pub(super) fn awaits_with_traffic(&self) -> usize {
        self.0.state.lock().awaits_with_traffic
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&[(Duration, Event)]) -> R) -> R {
        self.catch_up();
        read(&self.0.state.lock().events)
    }

    pub(super) fn finish(&self) -> (Timeline, BTreeMap<String, Promises>) {
        self.catch_up();
        let over = Chronicle { is_over: true, ..Chronicle::default() };
        let Chronicle { events, promises, .. } = std::mem::replace(&mut *self.0.state.lock(), over);
        let memory = &self.0.memory;
        (Timeline { events, census: memory.census(), url: memory.url().to_owned() }, promises)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("memory", &self.0.memory).finish_non_exhaustive()
    }
}

/// [Work in progress](World::start_work). It counts as interrupted if it is dropped before its end.
#[derive(Debug)]
#[must_use]
pub struct Work {
    world: World,
    work: usize,
    ending: Ending,
}

impl Work {
    /// Says how it ended.
    pub fn end(mut self, ending: Ending) {
        self.ending = ending;
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.world.add(Event::WorkEnded { work: self.work, ending: self.ending.clone() });
    }
}
