//! Waiting for a turn, for the layers that limit or order messages by a key.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::MaybeDone};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::coop::unconstrained};

use crate::{
    Message, Outcome, Stack, Verdict,
    dispatch::dispatch,
    hooks,
    placement::{self, Kind},
};

/// How long a message first waits for its turn, before it goes to the back of its queue.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_millis(100);

/// Runs `message` in its turn, or defers it, which frees its prefetch slot for other keys.
pub(crate) async fn run_in_turn(
    kind: Kind,
    turn: impl Future<Output: Send + 'static>,
    patience: Duration,
    service: impl Stack,
    mut message: Message,
) -> Outcome {
    if let Err(refusal) = placement::enter(&mut message, kind) {
        return refusal;
    }
    // The backoff is spent waiting in line, not after leaving it, so that no turn goes unused.
    match message.wait(tokio::time::timeout(message.backed_off(patience), turn)).await {
        Some(Ok(turn)) => {
            let outcome = dispatch(service, &message).await;
            if outcome.verdict() != Verdict::Ack {
                return outcome;
            }
            // The key's next message must see what the layers further in have yet to commit.
            let end_turn = move |outcome| {
                drop(turn);
                std::future::ready(Ok(outcome))
            };
            hooks::on_ack(outcome, &message, end_turn).await
        }
        Some(Err(_)) => Outcome::defer().with_delay(Duration::ZERO),
        None => Outcome::requeue(),
    }
}

/// A first-come, first-served queue for each key, which exists only while someone is in it.
pub(crate) struct Queues<K> {
    by_key: Mutex<HashMap<K, (Arc<Semaphore>, usize)>>,
}

struct InLine<K: Hash + Eq> {
    queues: Arc<Queues<K>>,
    key: K,
}

impl<K: Hash + Eq + Clone + Send + 'static> Queues<K> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { by_key: Mutex::default() })
    }

    /// Takes a place now. The future gives the turn, which lasts until it is dropped. The first
    /// in a key's queue sets how many may have a turn at once.
    pub(crate) fn join(
        self: &Arc<Self>,
        key: K,
        permits: usize,
    ) -> impl Future<Output = impl Send + use<K>> + Send + use<K> {
        let semaphore = {
            let mut by_key = self.by_key.lock();
            let (semaphore, members) = by_key.entry(key.clone()).or_insert_with(|| {
                (Semaphore::new(permits.clamp(1, Semaphore::MAX_PERMITS)).into(), 0)
            });
            *members += 1;
            semaphore.clone()
        };
        let member = InLine { queues: self.clone(), key };

        // Tasks start in any order, so the first poll, which is what takes the place, happens here.
        let mut permit = MaybeDone::Future(Box::pin(unconstrained(semaphore.acquire_owned())));
        (&mut permit).now_or_never();
        async move {
            (&mut permit).await;
            (permit, member)
        }
    }
}

impl<K: Hash + Eq> Drop for InLine<K> {
    fn drop(&mut self) {
        let mut by_key = self.queues.by_key.lock();
        if let Some((_, members)) = by_key.get_mut(&self.key) {
            *members -= 1;
            if *members == 0 {
                by_key.remove(&self.key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_is_forgotten_when_its_last_member_leaves() {
        let queues = Queues::new();
        for key in 0..1000 {
            let (first, gave_up, mut third) =
                (queues.join(key, 1), queues.join(key, 1), Box::pin(queues.join(key, 1)));
            drop(gave_up);
            assert!((&mut third).now_or_never().is_none());
            drop(first.await);
            let _turn = third.await;
            assert_eq!(queues.by_key.lock().len(), 1);
        }
        assert!(queues.by_key.lock().is_empty());
    }
}
