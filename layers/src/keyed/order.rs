use std::{hash::Hash, sync::Arc, time::Duration};

use super::{KeyOf, queues::Queues};
use crate::{
    Destination, Message, Outcome, Stack, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::{always_ready, dispatch},
};

const DEFER_PAUSE: Duration = Duration::from_millis(100);
const REQUEUE_PAUSE: Duration = Duration::from_secs(1);

/// Runs the messages of one key one at a time, in the order they arrived, and those of different
/// keys side by side.
///
/// Put it outermost. What the layers inside would retry, defer or requeue waits here and runs again
/// in place, so nothing overtakes it; such a wait holds a prefetch slot, and should add up to less
/// than the broker's consumer timeout (30 minutes). Only a dead-lettered or parked message is
/// passed. Attempts made in place are not stored, so a restart begins them again.
///
/// Across replicas, declare the queue with a single active consumer. On a quorum queue two things
/// still reorder: lowering the prefetch while messages that were handed back are waiting, and a
/// message that has been handed back five times, which is then moved to the back so that the
/// delivery limit cannot drop it.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// let order = OrderByKeyLayer::new(|message| message.envelope().correlation_id().to_owned());
/// ```
#[derive(Clone)]
pub struct OrderByKeyLayer<K> {
    key_of: KeyOf<K>,
    queues: Arc<Queues<K>>,
}

impl<K: Hash + Eq + Clone + Send + 'static> OrderByKeyLayer<K> {
    /// Orders by the key that `key_of` gives.
    pub fn new(key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> Self {
        Self { key_of: Arc::new(key_of), queues: Queues::new(1) }
    }
}

/// The service of [`OrderByKeyLayer`].
#[derive(Clone)]
pub struct OrderByKey<S, K> {
    inner: S,
    layer: OrderByKeyLayer<K>,
}

impl<S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static> OrderByKey<S, K> {
    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<S, K> {
        message.source().keep_order();
        let (turn, inner) =
            (self.layer.queues.join((self.layer.key_of)(&message)), self.inner.clone());
        async move {
            // A message gives up its turn unfinished only when it is withdrawn, and then so are its successors.
            let _turn = tokio::select! {
                biased;
                () = message.withdrawn() => return Outcome::requeue(),
                turn = turn => turn,
            };
            run_in_place(inner, message).await
        }
    }
}

async fn run_in_place(inner: impl Stack + Clone, mut message: Message) -> Outcome {
    let first_attempt = message.envelope().attempt();
    loop {
        let (outcome, attempt) =
            (dispatch(inner.clone(), &message).await, message.envelope().attempt());
        let Some(wait) = wait_before_it_returns(&outcome) else {
            return if attempt == first_attempt { outcome } else { outcome.with_attempt(attempt) };
        };
        message.rerun_as(attempt.saturating_add((outcome.verdict() == Verdict::Retry).into()));
        if tokio::time::timeout(wait, message.withdrawn()).await.is_ok() {
            return Outcome::requeue();
        }
    }
}

/// `None` if the outcome takes the message off its queue for good.
fn wait_before_it_returns(outcome: &Outcome) -> Option<Duration> {
    match (outcome.verdict(), outcome.destination()) {
        (_, Some(&Destination::Rung(delay))) => Some(delay),
        (Verdict::Defer, None) | (_, Some(Destination::Source)) => {
            Some(outcome.delay().filter(|delay| !delay.is_zero()).unwrap_or(DEFER_PAUSE))
        }
        (Verdict::Requeue, None) => Some(REQUEUE_PAUSE),
        _ => None,
    }
}

always_ready!([S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] OrderByKey<S, K>);
layer_and_accessors!(OrderByKeyLayer<K>, OrderByKey);
opaque_debug!(OrderByKeyLayer<K>);
opaque_debug!(OrderByKey<S, K>);
