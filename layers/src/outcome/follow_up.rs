//! What an outcome asks for after the stack has answered.

use std::{error::Error, fmt, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tower::BoxError;

use super::{Outcome, Verdict};
use crate::{Message, Outgoing, catch_panic, handler::Panicked};

type Amendment = Arc<dyn Fn(Outcome) -> Outcome + Send + Sync>;
/// Clones of an outcome, such as those of a batch's members, share the work and its result.
type Work = Shared<BoxFuture<'static, Result<(), SharedError>>>;

#[derive(Clone, Debug)]
struct SharedError(Arc<dyn Error + Send + Sync>);

/// Each list is in the order of the layers, innermost first.
#[derive(Clone, Default)]
pub(super) struct FollowUps {
    publishes: Vec<Outgoing>,
    before_ack: Vec<Work>,
    on_fallback: Vec<Amendment>,
    postponed: Vec<Amendment>,
}

/// Publishing.
impl Outcome {
    /// Publishes `message` before the delivery is acked, which happens only once the broker has
    /// confirmed it. Several go in order, and before any dead-lettered or parked copy.
    ///
    /// ```
    /// # use tower_rabbitmq_layers::{Json, Outcome, Outgoing};
    /// async fn place_order(Json(id): Json<u64>) -> Outcome {
    ///     Outcome::ack().and_publish(Outgoing::to_exchange("shop", "order.placed", Json(id)))
    /// }
    /// ```
    ///
    /// - Unless you set its [id](Outgoing::id), that is derived from the delivery's. If the delivery
    ///   came with an id, a second run after a crash makes a duplicate that deduplication recognises.
    /// - If it is unroutable, an ack turns into a failure and follows the retry policy. If it is
    ///   invalid or too large, an ack turns into a dead letter. Through any other trouble the
    ///   consumer keeps the delivery and tries again.
    /// - An outcome that retries, defers or requeues the message publishes nothing, since the
    ///   message will run again.
    pub fn and_publish(mut self, message: Outgoing) -> Self {
        self.publishes_mut().push(message);
        self
    }

    /// What [`and_publish`](Self::and_publish) has added.
    pub fn publishes(&self) -> &[Outgoing] {
        self.follow_ups().map_or(&[], |follow_ups| &follow_ups.publishes)
    }

    /// The [publishes](Self::publishes), for a layer that changes or drops them.
    pub fn publishes_mut(&mut self) -> &mut Vec<Outgoing> {
        &mut self.detail_mut().follow_ups.publishes
    }

    /// Has the consumer await `work` after an ack's publishes and copy are confirmed, and before it
    /// acks. If that fails, the message is retried. If it never comes to that, `work` is dropped.
    pub fn before_ack(
        mut self,
        work: impl Future<Output = Result<(), BoxError>> + Send + 'static,
    ) -> Self {
        let work = AssertUnwindSafe(work).catch_unwind().map(|caught| {
            let result = caught.unwrap_or_else(|payload| Err(Panicked::new(payload).into()));
            result.map_err(|error| SharedError(error.into()))
        });
        self.detail_mut().follow_ups.before_ack.push(work.boxed().shared());
        self
    }

    /// Whether a layer further in, or the handler, has added [work before the ack](Self::before_ack).
    pub fn has_work_before_ack(&self) -> bool {
        self.follow_ups().is_some_and(|follow_ups| !follow_ups.before_ack.is_empty())
    }

    /// Whether this is an ack that may yet turn into a failure, through a publish or through work
    /// before the ack.
    pub fn may_fall_back(&self) -> bool {
        self.verdict == Verdict::Ack && (!self.publishes().is_empty() || self.has_work_before_ack())
    }

    /// Has `amend` applied to the failure that this ack [may turn into](Self::may_fall_back). The
    /// stack has returned by then, so this is how a layer that decides on failures gets its say.
    pub fn on_fallback(mut self, amend: impl Fn(Self) -> Self + Send + Sync + 'static) -> Self {
        self.detail_mut().follow_ups.on_fallback.push(Arc::new(amend));
        self
    }

    pub(crate) fn fall_back(&self, mut failure: Self, message: &Message) -> Self {
        let amendments = self.follow_ups().into_iter().flat_map(|it| &it.on_fallback);
        for amend in amendments {
            failure = catch_panic(|| amend(failure.screened(message))).unwrap_or_else(Self::retry);
        }
        catch_panic(|| failure.screened(message).apply_postponed(message))
            .unwrap_or_else(Self::retry)
    }

    pub(crate) async fn work_before_ack(&self) -> Result<(), BoxError> {
        for work in self.follow_ups().map_or(&[][..], |it| &it.before_ack) {
            work.clone().await?;
        }
        Ok(())
    }

    fn follow_ups(&self) -> Option<&FollowUps> {
        self.detail.as_ref().map(|detail| &detail.follow_ups)
    }
}

/// For layers inside and outside one that may [overturn a failure](Message::mark_provisional).
impl Outcome {
    /// Has `amend` applied once the layers further out have decided whether this failure stands.
    pub fn postpone(mut self, amend: impl Fn(Self) -> Self + Send + Sync + 'static) -> Self {
        self.detail_mut().follow_ups.postponed.push(Arc::new(amend));
        self
    }

    /// Applies what was [postponed](Self::postpone), unless a layer still further out has yet to
    /// decide. `message` is the one that this layer was given, before it marked it.
    pub fn apply_postponed(mut self, message: &Message) -> Self {
        let postponed = match &mut self.detail {
            Some(detail) if !message.is_provisional() => {
                std::mem::take(&mut detail.follow_ups.postponed)
            }
            _ => return self,
        };
        postponed.iter().fold(self, |outcome, amend| amend(outcome))
    }
}

impl fmt::Debug for FollowUps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FollowUps")
            .field("publishes", &self.publishes.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Display for SharedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for SharedError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}
