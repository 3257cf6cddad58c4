//! What a consumer's queue is. It asks the broker at each subscription, since anyone may have declared
//! the queue, and takes what it cannot learn to be the unsafe case.

use super::state::returns::Returns;
use crate::{
    link::{
        inspect::{Inspected, inspect},
        queues::as_sent_to,
    },
    topology::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Declaration, Queue},
    transport::Connection,
    wire::{BrokerVersion, ErrorKind, Result},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum QueueKind {
    Classic,
    Quorum,
    Stream,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub(super) struct QueueFacts {
    pub(super) kind: QueueKind,
    /// Reading its arguments takes the `configure` permission. Its policies never show.
    queue: Option<Queue>,
    pub(super) version: BrokerVersion,
}

impl QueueFacts {
    pub(super) fn of(queue: Queue, version: BrokerVersion) -> Self {
        let kind = match &queue {
            it if it.is_quorum() => QueueKind::Quorum,
            it if it.is_stream() => QueueKind::Stream,
            it if it.is_classic() => QueueKind::Classic,
            _ => QueueKind::Unknown,
        };
        Self { kind, queue: Some(queue), version }
    }

    /// `declared` is what this process has declared the queue as, if it has.
    pub(super) async fn learn(
        connection: &dyn Connection,
        name: &str,
        declared: Option<Queue>,
    ) -> Result<Self> {
        let version = connection.version();
        let unknown = |kind| Self { kind, queue: None, version };
        if !connection.can_refuse(name) {
            return Ok(declared.map_or(unknown(QueueKind::Unknown), |it| {
                Self::of(it.without_additions(), version)
            }));
        }
        // The broker logs every other question as an error, and this one only if the answer is no.
        if let Some(declared) = &declared {
            let sent = as_sent_to(version, declared);
            if connection.declare(&Declaration::Queue(sent.clone())).await.is_ok() {
                return Ok(Self::of(sent, version));
            }
        }
        match inspect(connection, &declared.unwrap_or_else(|| Queue::quorum(name))).await {
            Ok(Inspected::Known(queue)) => return Ok(Self::of(queue, version)),
            Err(error) if error.kind() != ErrorKind::AccessRefused => return Err(error),
            Ok(Inspected::Unreadable { .. }) | Err(_) => {}
        }
        Ok(unknown(if connection.is_classic(name).await? {
            QueueKind::Classic
        } else if connection.is_stream(name).await? {
            QueueKind::Stream
        } else {
            QueueKind::Quorum
        }))
    }

    pub(super) fn returns(&self) -> Returns {
        match (self.kind, &self.queue) {
            (QueueKind::Stream, _) => Returns::Harmless,
            _ if self.ends_with_its_consumer() => Returns::Harmless,
            (QueueKind::Classic, _) => Returns::Uncounted,
            (QueueKind::Quorum, Some(queue)) => {
                Returns::Counted { limit: queue.delivery_limit(self.version) }
            }
            (QueueKind::Quorum | QueueKind::Unknown, _) => Returns::Unknown,
        }
    }

    pub(super) fn is_replicated(&self) -> bool {
        self.kind == QueueKind::Quorum
    }

    /// Whether a clean stop would drop what the consumer holds.
    pub(super) fn drops_at_the_first_return(&self) -> bool {
        self.returns() == Returns::Counted { limit: Some(0) }
            && !self.is_known_to(|it| it.has(DEAD_LETTER_EXCHANGE))
    }

    pub(super) fn may_need_a_consumer(&self) -> bool {
        self.queue.as_ref().is_none_or(Queue::needs_a_consumer)
    }

    pub(super) fn expires_soon(&self) -> bool {
        self.is_known_to(Queue::expires_soon)
    }

    pub(super) fn has_single_active_consumer(&self) -> bool {
        self.is_known_to(Queue::has_single_active_consumer)
    }

    pub(super) fn is_known_to_share(&self) -> bool {
        self.is_known_to(|it| !it.has_single_active_consumer() && !it.exclusive)
    }

    pub(super) fn may_share(&self) -> bool {
        self.kind != QueueKind::Stream && (self.queue.is_none() || self.is_known_to_share())
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.is_known_to(|it| it.exclusive)
    }

    /// Whether it may pass a message on under the key that the message came with. A policy can give a
    /// dead-letter exchange to a queue that shows none.
    pub(super) fn may_dead_letter_by_key(&self) -> bool {
        self.kind != QueueKind::Stream
            && !self.ends_with_its_consumer()
            && !self.is_known_to(|it| it.has(DEAD_LETTER_KEY))
    }

    pub(super) fn ends_with_its_consumer(&self) -> bool {
        self.is_known_to(|it| it.exclusive || it.auto_delete)
    }

    fn is_known_to(&self, test: impl Fn(&Queue) -> bool) -> bool {
        self.queue.as_ref().is_some_and(test)
    }
}
