use std::{collections::HashMap, hash::Hash, sync::Arc};

use futures_util::{FutureExt, future::MaybeDone};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::coop::unconstrained};

/// A first-come, first-served queue for each key, which exists only while someone is in it.
pub(super) struct Queues<K> {
    by_key: Mutex<HashMap<K, (Arc<Semaphore>, usize)>>,
    permits: usize,
}

struct Member<K: Hash + Eq> {
    queues: Arc<Queues<K>>,
    key: K,
}

impl<K: Hash + Eq + Clone + Send + 'static> Queues<K> {
    pub(super) fn new(permits: usize) -> Arc<Self> {
        Arc::new(Self {
            by_key: Mutex::default(),
            permits: permits.clamp(1, Semaphore::MAX_PERMITS),
        })
    }

    /// Takes a place now. The future gives the turn, which lasts until it is dropped.
    pub(super) fn join(
        self: &Arc<Self>,
        key: K,
    ) -> impl Future<Output = impl Send + use<K>> + Send + use<K> {
        let semaphore = {
            let mut by_key = self.by_key.lock();
            let (semaphore, members) = by_key
                .entry(key.clone())
                .or_insert_with(|| (Semaphore::new(self.permits).into(), 0));
            *members += 1;
            semaphore.clone()
        };
        let member = Member { queues: self.clone(), key };

        // Tasks start in any order, so the first poll, which is what takes the place, happens here.
        let mut permit = MaybeDone::Future(Box::pin(unconstrained(semaphore.acquire_owned())));
        (&mut permit).now_or_never();
        async move {
            (&mut permit).await;
            (permit, member)
        }
    }
}

impl<K: Hash + Eq> Drop for Member<K> {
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
        let queues = Queues::new(1);
        for key in 0..1000 {
            let (first, gave_up, mut third) =
                (queues.join(key), queues.join(key), Box::pin(queues.join(key)));
            drop(gave_up);
            assert!((&mut third).now_or_never().is_none());
            drop(first.await);
            let _turn = third.await;
            assert_eq!(queues.by_key.lock().len(), 1);
        }
        assert!(queues.by_key.lock().is_empty());
    }
}
