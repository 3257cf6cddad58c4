use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;
use tower_rabbitmq_layers::BoxError;

use super::store::{Checkpoint, CheckpointStore, Claim, Lease, Saved};

/// A [`CheckpointStore`] that lasts as long as the process, as for a test. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct MemoryCheckpoints(Arc<Mutex<BTreeMap<[String; 3], Record>>>);

#[derive(Debug, Default)]
struct Record {
    checkpoint: Option<Checkpoint>,
    /// With the time at which its lease lapses.
    holder: Option<(String, Instant)>,
}

impl Record {
    fn is_held_by(&self, lease: &Lease) -> bool {
        self.holder.as_ref().is_some_and(|(holder, _)| *holder == lease.holder)
    }

    fn grant(&mut self, lease: &Lease) {
        self.holder = Some((lease.holder.clone(), Instant::now() + lease.duration));
    }
}

impl MemoryCheckpoints {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The checkpoint that the reader of this name last saved, in the first virtual host that has one.
    pub fn get(&self, stream: &str, reader: &str) -> Option<Checkpoint> {
        self.0.lock().iter().find(|(key, _)| key[1..] == [stream, reader])?.1.checkpoint
    }

    fn change<T>(&self, lease: &Lease, change: impl FnOnce(&mut Record) -> T) -> T {
        let key = [&lease.virtual_host, &lease.stream, &lease.reader].map(String::clone);
        change(self.0.lock().entry(key).or_default())
    }
}

impl CheckpointStore for MemoryCheckpoints {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        Ok(self.change(lease, |record| {
            let is_running = record.holder.as_ref().is_some_and(|&(_, end)| Instant::now() < end);
            if is_running && !record.is_held_by(lease) {
                return Claim::Held;
            }
            record.grant(lease);
            Claim::Granted(record.checkpoint)
        }))
    }

    async fn save(&self, lease: &Lease, checkpoint: Option<Checkpoint>) -> Result<Saved, BoxError> {
        Ok(self.change(lease, |record| {
            if !record.is_held_by(lease) {
                return Saved::Fenced;
            }
            record.grant(lease);
            record.checkpoint =
                checkpoint.filter(|it| it.is_past(record.checkpoint)).or(record.checkpoint);
            Saved::Done
        }))
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        self.change(lease, |record| {
            if record.is_held_by(lease) {
                record.holder = None;
            }
        });
        Ok(())
    }
}
