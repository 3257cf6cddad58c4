use std::{fmt, sync::Arc, time::Duration};

use tower_rabbitmq_layers::{Shutdown, Stack};

use super::{
    memory::MemoryCheckpoints,
    options::{ReaderOptions, Start},
    store::CheckpointStore,
    subscriber::StreamSubscriber,
};
use crate::{
    broker::Broker,
    consumer::{Consumer, ConsumerHandle, DEFAULT_PREFETCH, settle::OnFailure},
    topology::SideNames,
    transport::memory::{MemoryBroker, UnfinishedRead},
    wire::{Report, Result},
};

const SHORTEST_LEASE: Duration = Duration::from_secs(1);
const LONGEST_LEASE: Duration = Duration::from_secs(24 * 3600);

/// Feeds one stream's messages to a [`Stack`] until the shutdown, and then drains.
///
/// By default it runs one message at a time, in order, and retries in place. From the moment it is
/// made, readiness waits for it to subscribe, or to find that another replica is reading.
#[must_use = "a reader does nothing until it is run"]
pub struct Reader {
    consumer: Consumer,
    settings: ReaderOptions,
    starting: Option<UnfinishedRead>,
}

impl Reader {
    /// A reader of `stream`, which must exist.
    pub fn new(broker: &Broker, stream: impl Into<String>, start: Start) -> Self {
        Self {
            // To the layers, a consumer's prefetch is how many messages they may be given at once.
            consumer: Consumer::new(broker, stream).prefetch(1),
            settings: ReaderOptions {
                start,
                prefetch: DEFAULT_PREFETCH,
                allows_gaps: false,
                on_failure: OnFailure::default(),
                stop_drains_others: false,
                name: None,
                store: Arc::new(MemoryCheckpoints::new()),
                lease: Duration::from_secs(15),
            },
            starting: broker.memory().map(MemoryBroker::unfinished_read),
        }
    }

    /// Keeps its place in `store`, under this name and its stream's, and resumes from there. Of the
    /// replicas that share a name, one reads and the others stand by.
    ///
    /// The place is saved once a second and at the end of the drain. A [`TransactionLayer`](super::TransactionLayer) saves it
    /// with each message's effects. The name has 1 to 255 bytes and no NUL.
    pub fn checkpoint(mut self, name: impl Into<String>, store: impl CheckpointStore) -> Self {
        self.settings.name = Some(name.into());
        self.settings.store = Arc::new(store);
        self
    }

    /// How long the other replicas wait after the one that was reading has died. A reader that
    /// cannot reach its store for this long starts no more messages until it can. The default is
    /// 15 s, the least 1 s and the most a day.
    pub fn lease(mut self, duration: Duration) -> Self {
        self.settings.lease = duration.clamp(SHORTEST_LEASE, LONGEST_LEASE);
        self
    }

    /// How many messages it may have begun, counted from the oldest that is not finished. The default
    /// is 1, which keeps the stream's order. Batches and concurrency need more.
    pub fn window(mut self, messages: u16) -> Self {
        self.consumer = self.consumer.prefetch(messages);
        self
    }

    /// How many messages it fetches ahead of its [window](Self::window). The default is 100, and the
    /// least 1.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.settings.prefetch = messages.max(1);
        self
    }

    /// Whether it reads on past offsets that the broker does not deliver. By default it stops before
    /// them, since they may be a batch that a client of the stream protocol has compressed.
    pub fn allow_gaps(mut self, is_allowed: bool) -> Self {
        self.settings.allows_gaps = is_allowed;
        self
    }

    /// What it does with a message that has failed for good. By default it stops.
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.settings.on_failure = on_failure;
        self
    }

    /// Whether it declares the queues in which it [sets messages aside](OnFailure::SetAside), as it
    /// does by default.
    pub fn declare(mut self, declare: bool) -> Self {
        self.consumer = self.consumer.declare(declare);
        self
    }

    /// Sets messages aside in queues of these names. By default all readers of a stream share theirs.
    pub fn side_names(mut self, names: SideNames) -> Self {
        self.consumer = self.consumer.side_names(names);
        self
    }

    /// As [`Consumer::accept_replies`].
    pub fn accept_replies(mut self, accept: bool) -> Self {
        self.consumer = self.consumer.accept_replies(accept);
        self
    }

    /// As [`Consumer::drain_bound`].
    pub fn drain_bound(mut self, bound: Duration) -> Self {
        self.consumer = self.consumer.drain_bound(bound);
        self
    }

    /// As [`Consumer::stop_with`].
    pub fn stop_with(mut self, shutdown: &Shutdown) -> Self {
        self.consumer = self.consumer.stop_with(shutdown);
        self
    }

    /// Whether its failure triggers the shared shutdown. By default every failure does but that of a
    /// message or a [gap](Self::allow_gaps), since a restart would meet the same again. Health is down instead.
    pub fn shutdown_on_failure(mut self, trigger: bool) -> Self {
        self.consumer = self.consumer.shutdown_on_failure(trigger);
        self.settings.stop_drains_others = trigger;
        self
    }

    /// A handle that pauses, stops and observes it. Its prefetch is the reader's [window](Self::window).
    /// A paused reader keeps its lease.
    pub fn handle(&self) -> ConsumerHandle {
        self.consumer.handle()
    }

    /// Reads until the shutdown, drains, saves its checkpoint, and reports.
    ///
    /// Dropping the future aborts the handlers and saves nothing more, as a crash does.
    ///
    /// # Errors
    /// [`ErrorKind::Service`](crate::ErrorKind::Service), with [`Stopped`](super::Stopped) as its source, if a message
    /// stops it. [`ErrorKind::Conflict`](crate::ErrorKind::Conflict) if the queue is no stream, has a
    /// [gap](Self::allow_gaps), or has been made again since the checkpoint. Otherwise as [`Consumer::run`].
    pub async fn run(self, stack: impl Stack) -> Result<Report> {
        self.into_consumer().run(stack).await
    }

    pub(crate) fn into_consumer(self) -> Consumer {
        let Self { mut consumer, settings, starting } = self;
        let stream = &consumer.membership.control.queue;
        let options = &mut consumer.options;
        options.scope = settings.name.as_ref().map(|name| format!("{stream}/{name}"));
        options.on_stream_failure = Some(settings.on_failure);
        // That check is about making copies.
        options.check_at_start = settings.on_failure == OnFailure::SetAside;
        consumer.subscriber = Arc::new(StreamSubscriber::new(stream, settings, starting));
        consumer
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("stream", &self.consumer.membership.control.queue)
            .field("name", &self.settings.name)
            .field("start", &self.settings.start)
            .finish_non_exhaustive()
    }
}
