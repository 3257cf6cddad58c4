//! One publish, on its way from its caller to a transport.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use crate::wire::{Content, refusal::not_sent};

/// The consumer's forwards are kept apart, so that no publish of the user's can fail or delay them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Traffic {
    User,
    Forward,
}

/// The publishes that stay in order, and so wait for each other: those of one kind of traffic to
/// one exchange, or to one queue by name.
///
/// It is a hash. Two targets that collide only share a channel and a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target(u64);

impl Target {
    pub(crate) fn of(content: &Content, traffic: Traffic) -> Self {
        let queue = content.exchange.is_empty().then_some(&content.routing_key);
        let mut hasher = DefaultHasher::new();
        (traffic, &content.exchange, queue).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What counts a publish as outstanding until it is dropped, even if the caller has gone.
pub(crate) trait Outstanding: Send {
    fn target(&self) -> Target;

    /// The broker has had its say, so the target is not stalled.
    fn answered(self: Box<Self>);
}

#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "amqp"), expect(dead_code))]
enum WriteState {
    Unwritten,
    /// Or so it must be assumed, until the transport says otherwise.
    Written,
    Withdrawn,
}

#[cfg_attr(not(feature = "amqp"), expect(dead_code))]
pub(crate) struct PublishRequest {
    pub(crate) content: Arc<Content>,
    /// Whether it is an error if no queue takes it.
    pub(crate) is_mandatory: bool,
    pub(crate) target: Target,
    pub(crate) deadline: Instant,
    progress: Arc<Mutex<WriteState>>,
    /// Dropping this unanswered means "outcome unknown".
    pub(crate) reply: oneshot::Sender<Result<(), PublishError>>,
    outstanding: Box<dyn Outstanding>,
}

/// The caller's end of a [`PublishRequest`]. Dropping it does not withdraw the request.
pub(crate) struct Confirm {
    answer: oneshot::Receiver<Result<(), PublishError>>,
    deadline: Instant,
    progress: Arc<Mutex<WriteState>>,
}

impl PublishRequest {
    pub(crate) fn new(
        content: Arc<Content>,
        is_mandatory: bool,
        deadline: Instant,
        outstanding: Box<dyn Outstanding>,
    ) -> (Self, Confirm) {
        let (reply, answer) = oneshot::channel();
        let progress = Arc::new(Mutex::new(WriteState::Written));
        let confirm = Confirm { answer, deadline, progress: progress.clone() };
        let target = outstanding.target();
        (Self { content, is_mandatory, target, deadline, progress, reply, outstanding }, confirm)
    }

    pub(crate) fn answer(self, result: Result<(), PublishError>) {
        if *self.progress.lock() == WriteState::Written {
            self.outstanding.answered();
        } else {
            drop(self.outstanding);
        }
        let _ = self.reply.send(result);
    }
}

/// For a transport that holds requests back.
#[cfg(feature = "amqp")]
impl PublishRequest {
    /// The broker has not seen it, so at the deadline its caller can be told that it was not sent.
    pub(crate) fn mark_unwritten(&self) {
        *self.progress.lock() = WriteState::Unwritten;
    }

    /// Whether it may still be written. If so, its caller can no longer withdraw it.
    pub(crate) fn claim_for_writing(&self, now: Instant) -> bool {
        let mut progress = self.progress.lock();
        let is_wanted = *progress == WriteState::Unwritten && now < self.deadline;
        if is_wanted {
            *progress = WriteState::Written;
        }
        is_wanted
    }
}

impl Confirm {
    /// For a publish that has been confirmed already.
    pub(crate) fn given() -> Self {
        let (reply, answer) = oneshot::channel();
        let _ = reply.send(Ok(()));
        Self { answer, deadline: Instant::now(), progress: Arc::new(WriteState::Written.into()) }
    }

    pub(crate) async fn wait(mut self) -> Result<(), PublishError> {
        self.by_the_deadline().await.unwrap_or_else(|| Err(overdue()))
    }

    /// The deadline then only limits how long the publish may wait to be written.
    pub(crate) async fn wait_however_late(mut self) -> Result<(), PublishError> {
        match self.by_the_deadline().await {
            Some(answer) => answer,
            None => self.answer.await.unwrap_or_else(|_| Err(cut_off())),
        }
    }

    /// `None` if it has been written, and may yet be confirmed. Dropping the future has no effect.
    pub(crate) async fn by_the_deadline(&mut self) -> Option<Result<(), PublishError>> {
        let if_written = match timeout_at(self.deadline, &mut self.answer).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(_)) => Some(Err(cut_off())),
            Err(_) => None,
        };
        let mut progress = self.progress.lock();
        if *progress == WriteState::Written {
            return if_written;
        }
        *progress = WriteState::Withdrawn;
        Some(Err(not_sent_in_time()))
    }
}

pub(crate) fn overdue() -> PublishError {
    PublishError::new(PublishErrorKind::Unknown, "no confirm came in time")
}

fn cut_off() -> PublishError {
    PublishError::new(PublishErrorKind::Unknown, "the connection closed before the confirm")
}

pub(super) fn not_sent_in_time() -> PublishError {
    not_sent("the broker did not take it in time")
}

pub(crate) fn too_large(size: usize, limit: usize) -> PublishError {
    let detail = format_args!("the body has {size} bytes, and the limit is {limit}");
    PublishError::new(PublishErrorKind::TooLarge, detail)
}
