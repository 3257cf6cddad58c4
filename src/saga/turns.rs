//! A lock for each instance, which exists only while someone holds it or waits for it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Line, OwnedMutexGuard};

type ByInstance = Mutex<BTreeMap<u128, Weak<Line<Entry>>>>;

#[derive(Clone, Default)]
pub(super) struct Turns(Arc<ByInstance>);

/// It lasts until it is dropped.
pub(super) type Turn = OwnedMutexGuard<Entry>;

pub(super) struct Entry {
    all: Arc<ByInstance>,
    instance: u128,
}

impl Turns {
    /// First come, first served. Dropping the future leaves the line.
    pub(super) async fn take(&self, instance: u128) -> Turn {
        let line = {
            let mut all = self.0.lock();
            all.get(&instance).and_then(Weak::upgrade).unwrap_or_else(|| {
                let line = Arc::new(Line::new(Entry { all: self.0.clone(), instance }));
                all.insert(instance, Arc::downgrade(&line));
                line
            })
        };
        line.lock_owned().await
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        // A new line may have taken its place already.
        if all.get(&self.instance).is_some_and(|line| line.strong_count() == 0) {
            all.remove(&self.instance);
        }
    }
}
