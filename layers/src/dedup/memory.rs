use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use tower::BoxError;

use super::{Claim, DedupStore, Unpublished};
use crate::Message;

type Key = (String, String);

const MOST_ANSWER_BYTES: usize = 64 << 20;

/// A [`DedupStore`] in this process, for tests and for a service with one replica that can bear a
/// duplicate after a restart. Clones share it. Of the answers to requests it keeps the latest 64 MiB.
#[derive(Clone, Debug)]
pub struct MemoryStore {
    records: Arc<Mutex<Records>>,
    retention: Duration,
}

#[derive(Debug, Default)]
struct Records {
    by_key: HashMap<Key, Record>,
    claims: u64,
    sweep_at: usize,
    /// The keys that were given an answer, oldest first, each with that answer's size.
    answered: VecDeque<(Key, usize)>,
    answer_bytes: usize,
}

impl Records {
    fn count_answer(&mut self, key: Key, size: usize) {
        self.answered.push_back((key, size));
        self.answer_bytes += size;
        while self.answer_bytes > MOST_ANSWER_BYTES
            && let Some((oldest, size)) = self.answered.pop_front()
        {
            self.answer_bytes -= size;
            self.by_key.entry(oldest).and_modify(|record| record.answer = None);
        }
    }
}

#[derive(Debug)]
struct Record {
    /// `None` once it is done.
    claim: Option<u64>,
    since: Instant,
    lasts: Duration,
    answer: Option<Box<Unpublished>>,
}

impl Record {
    fn is_live(&self) -> bool {
        self.since.elapsed() < self.lasts
    }
}

/// A claim in a [`MemoryStore`]. Dropping it releases it.
#[derive(Debug)]
pub struct MemoryClaim {
    records: Arc<Mutex<Records>>,
    key: Key,
    number: u64,
    answer: Option<Box<Unpublished>>,
}

impl MemoryStore {
    /// An empty store, which keeps a handled key for 24 hours.
    pub fn new() -> Self {
        Self { records: Arc::default(), retention: Duration::from_secs(24 * 3600) }
    }

    /// How long a handled key is kept.
    #[must_use]
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl DedupStore for MemoryStore {
    type Token = MemoryClaim;

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<MemoryClaim>, BoxError> {
        let (key, mut records) =
            ((message.source().scope().to_owned(), key.to_owned()), self.records.lock());
        // Sweeping when the keys have doubled keeps both the memory and the cost a message bounded.
        if records.by_key.len() > records.sweep_at {
            records.by_key.retain(|_, record| record.is_live());
            records.sweep_at = 2 * records.by_key.len() + 64;
        }
        if let Some(record) = records.by_key.get(&key).filter(|record| record.is_live()) {
            return Ok(match (record.claim, &record.answer) {
                (Some(_), _) => Claim::Held,
                (None, Some(answer)) => Claim::Answered((**answer).clone()),
                (None, None) => Claim::Done,
            });
        }
        records.claims += 1;
        let number = records.claims;
        records.by_key.insert(
            key.clone(),
            Record { claim: Some(number), since: Instant::now(), lasts: lease, answer: None },
        );
        Ok(Claim::Granted(MemoryClaim { records: self.records.clone(), key, number, answer: None }))
    }

    /// The handler's effects are not the store's to undo, so a lapsed claim is recorded all the same.
    async fn commit(&self, mut claim: MemoryClaim) -> Result<(), BoxError> {
        let (answer, mut records) = (claim.answer.take(), self.records.lock());
        let size = answer.as_deref().map(Unpublished::size);
        let record = Record { claim: None, since: Instant::now(), lasts: self.retention, answer };
        records.by_key.insert(claim.key.clone(), record);
        if let Some(size) = size {
            records.count_answer(claim.key.clone(), size);
        }
        Ok(())
    }

    fn remember(&self, claim: &mut MemoryClaim, answer: &Unpublished) {
        claim.answer = Some(Box::new(answer.clone()));
    }

    async fn release(&self, _: MemoryClaim) -> Result<(), BoxError> {
        Ok(())
    }
}

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        let mut records = self.records.lock();
        if records.by_key.get(&self.key).is_some_and(|record| record.claim == Some(self.number)) {
            records.by_key.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn old_keys_are_pruned() {
        let (store, mut message) =
            (MemoryStore::new().retention(Duration::from_secs(10)), Message::builder().build());
        for key in 0..1000 {
            let claim = store.claim(&key.to_string(), Duration::MAX, &mut message).await.unwrap();
            let Claim::Granted(token) = claim else { panic!("{claim:?}") };
            store.commit(token).await.unwrap();
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert!(store.records.lock().by_key.len() < 100);
        assert!(matches!(store.claim("999", Duration::MAX, &mut message).await, Ok(Claim::Done)));
    }
}
