//! Keeps a requester's reply queue, and makes a new one whenever it is lost.
//!
//! This is no [`Consumer`](crate::Consumer), since it must not stop in the drain, when handlers
//! still await their replies, and must not keep the broker from closing afterwards.

use std::{
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower_rabbitmq_layers::{Degradation, driver::Driver, format::new_id};

use super::inbox::Inbox;
use crate::{
    backoff::Backoff,
    broker::Broker,
    link::declaring::declare,
    telemetry::DroppedReplies,
    topology::{Declaration, Queue, Removal},
    transport::{Acknowledgement, Channel, ChannelEvent, Connection, RawDelivery, SettleFrame},
    watched::Watched,
    wire::{Error, ErrorKind, Result},
};

/// Replies are acked as they arrive, so this only has to cover the trip of the acks.
const PREFETCH: u16 = 1000;

enum Reachability {
    Listening(Arc<Inbox>),
    /// A queue is being made.
    Away {
        _shown: Option<Degradation>,
    },
    /// The broker is closed, or only a person can mend this, so no call waits.
    Refused {
        cause: Error,
        _shown: Option<Degradation>,
    },
}

/// Dropping it ends the task, and the queue goes with that.
pub(super) struct Listener {
    state: Arc<Watched<Reachability>>,
    _stop: DropGuard,
}

impl Listener {
    pub(super) fn spawn(broker: &Broker, prefix: &str) -> Self {
        let state = Arc::new(Watched::new(Reachability::Away { _shown: None }));
        let stop = CancellationToken::new();
        let task = Task {
            broker: broker.clone(),
            prefix: prefix.to_owned(),
            state: state.clone(),
            stop: stop.clone(),
            dropped: DroppedReplies::new(),
        };
        tokio::spawn(task.run());
        Self { state, _stop: stop.drop_guard() }
    }

    /// Waits through an outage. Dropping the future has no effect.
    pub(super) async fn inbox(&self) -> Result<Arc<Inbox>> {
        let settled = |state: &Reachability| match state {
            Reachability::Listening(inbox) => Some(Ok(inbox.clone())),
            Reachability::Away { .. } => None,
            Reachability::Refused { cause, .. } => Some(Err(cause.clone())),
        };
        self.state.wait_for(settled).await
    }
}

struct Task {
    broker: Broker,
    prefix: String,
    state: Arc<Watched<Reachability>>,
    stop: CancellationToken,
    dropped: DroppedReplies,
}

impl Task {
    async fn run(self) {
        let mut backoff = Backoff::new();
        loop {
            let since = Instant::now();
            let Some(cause) = self.use_one_queue().await else { return };
            backoff.reset_if_stable(since.elapsed());
            match self.broker.consuming().current() {
                Err(closed) if closed.kind() == ErrorKind::Shutdown => {
                    return self.set(Reachability::Refused { cause: closed, _shown: None });
                }
                // The link logs its own trouble.
                Err(_) => {}
                Ok(_) => tracing::warn!(%cause, "a requester has no reply queue, and tries again"),
            }
            let reason = format!("a requester has no reply queue: {}", cause.public_text());
            let _shown = Some(self.broker.degrade(reason));
            self.set(if cause.is_permanent() {
                Reachability::Refused { cause, _shown }
            } else {
                Reachability::Away { _shown }
            });
            if self.stop.run_until_cancelled(sleep(backoff.next())).await.is_none() {
                return;
            }
        }
    }

    /// Why the queue was lost or could not be made. `None` once the listener is dropped.
    async fn use_one_queue(&self) -> Option<Error> {
        let connected = self.stop.run_until_cancelled(self.broker.consuming().connected()).await?;
        // The broker may not know yet that the last connection is gone, and keeps its queue locked.
        let inbox = Inbox::new(queue_name(&self.prefix));
        // A stop does not cut this short, which could leave a queue that nothing deletes.
        let subscribed = async { subscribe(&*connected?, inbox.queue()).await };
        let channel = match subscribed.await {
            Ok(channel) => channel,
            Err(cause) => return Some(cause),
        };
        self.set(Reachability::Listening(inbox.clone()));
        let cause = self.stop.run_until_cancelled(self.listen(channel, &inbox)).await?;
        // First, so that a caller who asks again at once waits for the next queue.
        self.set(Reachability::Away { _shown: None });
        inbox.lose(cause.clone());
        Some(cause)
    }

    async fn listen(&self, mut channel: Box<dyn Channel>, inbox: &Inbox) -> Error {
        let driver = Driver::new(inbox.queue(), PREFETCH, 1, self.broker.shutdown(), None);
        driver.set_max_message_size(self.broker.outbound().max_message_size);
        let mut next = Poll::Pending;
        loop {
            let event = match mem::replace(&mut next, Poll::Pending) {
                Poll::Ready(event) => event,
                Poll::Pending => poll_fn(|cx| channel.poll_event(cx)).await,
            };
            let RawDelivery { tag, content, defect, .. } = match event {
                ChannelEvent::Delivery(delivery) => delivery,
                ChannelEvent::Lost(cause) => return cause,
                ChannelEvent::Subscribed | ChannelEvent::Cancelled => continue,
            };
            let reply = content.into_message().source(driver.source().clone()).build();
            if let Err(reason) = inbox.deliver(reply, defect) {
                self.dropped.count(reason);
            }
            // One ack does for all the replies that have come together.
            next = channel.poll_event(&mut Context::from_waker(Waker::noop()));
            if !matches!(next, Poll::Ready(ChannelEvent::Delivery(_))) {
                let acknowledgement = Acknowledgement::Ack;
                channel.settle(SettleFrame { tag, multiple: true, acknowledgement });
            }
        }
    }

    fn set(&self, next: Reachability) {
        self.state.update(|state| *state = next);
    }
}

pub(super) fn queue_name(prefix: &str) -> String {
    format!("{prefix}-{}", new_id().simple())
}

async fn subscribe(connection: &dyn Connection, name: &str) -> Result<Box<dyn Channel>> {
    // RabbitMQ is phasing out transient queues, but not exclusive ones.
    let queue = Queue { durable: false, ..Queue::classic(name).exclusive().auto_delete() };
    declare(connection, &Declaration::Queue(queue)).await?;
    let subscribing = async {
        let mut channel = connection.channel(name).await?;
        channel.consume(PREFETCH);
        match poll_fn(|cx| channel.poll_event(cx)).await {
            ChannelEvent::Lost(cause) => Err(cause),
            _ => Ok(channel),
        }
    };
    let subscribed = subscribing.await;
    if subscribed.is_err() {
        // A queue that never had a consumer is not deleted automatically, and each try makes one.
        let _ = connection.remove(&Removal::Queue(name.to_owned())).await;
    }
    subscribed.map_err(|cause| cause.context(format_args!("cannot consume {name:?}")))
}
