//! A deduplication store that can go silent.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tower_rabbitmq::{
    BoxError, Message,
    dedup::{Claim, DedupStore, MemoryClaim, MemoryStore, Unpublished},
    memory::delivery_number,
    simulation::custom::{Event, World},
};

#[derive(Clone)]
pub(crate) struct Store {
    records: MemoryStore,
    is_silent: Arc<AtomicBool>,
    world: World,
}

impl Store {
    pub(crate) fn new(world: &World) -> Self {
        Self { records: MemoryStore::new(), is_silent: Arc::default(), world: world.clone() }
    }

    /// A claim that is asked for in the silence is never answered, not even afterwards.
    pub(crate) fn set_silent(&self, is_silent: bool) {
        self.is_silent.store(is_silent, Relaxed);
    }
}

impl DedupStore for Store {
    type Token = MemoryClaim;

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<MemoryClaim>, BoxError> {
        if let Some(delivery) = delivery_number(message).filter(|_| self.is_silent.load(Relaxed)) {
            self.world.add(Event::Unanswered { delivery, whom: "the deduplication store" });
            std::future::pending::<()>().await;
        }
        self.records.claim(key, lease, message).await
    }

    async fn commit(&self, token: MemoryClaim) -> Result<(), BoxError> {
        self.records.commit(token).await
    }

    async fn release(&self, token: MemoryClaim) -> Result<(), BoxError> {
        self.records.release(token).await
    }

    fn remember(&self, token: &mut MemoryClaim, answer: &Unpublished) {
        self.records.remember(token, answer);
    }
}
