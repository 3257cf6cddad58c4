//! The broker's consumers and what each is doing, for health.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tower_rabbitmq_layers::Source;

use super::stuck::StuckForwards;
use crate::{watched::Watched, wire::Error};

#[derive(Clone, Debug)]
pub(crate) enum Activity {
    Starting,
    /// Or it would be, if the application had not paused it.
    Subscribed,
    /// Its service is not ready.
    Paused,
    Resubscribing(Error),
    Failed(Error),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) queue: String,
    /// Present while the consumer runs.
    pub(crate) source: Option<Source>,
    pub(crate) activity: Activity,
    pub(crate) stuck: Arc<StuckForwards>,
    /// False for one that joins a running service, which must not turn unready over it.
    pub(crate) is_awaited: bool,
}

impl Entry {
    pub(crate) fn holds_up_readiness(&self) -> bool {
        self.is_awaited && matches!(self.activity, Activity::Starting)
    }

    fn has_failed_on(&self, queue: &str) -> bool {
        self.queue == queue && matches!(self.activity, Activity::Failed(_))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Registry(Arc<Watched<BTreeMap<u64, Entry>>>);

impl Registry {
    pub(crate) fn register(&self, queue: &str) -> Registration {
        // Never used again, since a failed consumer's entry can go before its registration does.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        self.0.update(|entries| {
            entries.retain(|_, entry| !entry.has_failed_on(queue));
            entries.insert(
                id,
                Entry {
                    queue: queue.to_owned(),
                    source: None,
                    activity: Activity::Starting,
                    stuck: Arc::default(),
                    is_awaited: true,
                },
            );
        });
        Registration { registry: self.clone(), id }
    }

    pub(crate) fn forget_failures(&self, queue: &str) {
        self.0.update(|entries| entries.retain(|_, entry| !entry.has_failed_on(queue)));
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.0.read(|entries| entries.values().cloned().collect())
    }

    pub(super) async fn none_running(&self) {
        let is_running = |entry: &Entry| entry.source.is_some();
        self.0.wait_for(|entries| (!entries.values().any(is_running)).then_some(())).await;
    }

    pub(super) async fn all_started(&self) -> Result<(), Error> {
        let verdict = |entries: &BTreeMap<u64, Entry>| {
            let mut starting = false;
            for entry in entries.values() {
                match &entry.activity {
                    Activity::Failed(cause) => return Some(Err(cause.clone())),
                    activity => starting |= matches!(activity, Activity::Starting),
                }
            }
            (!starting).then_some(Ok(()))
        };
        self.0.wait_for(verdict).await
    }
}

#[derive(Debug)]
pub(crate) struct Registration {
    registry: Registry,
    id: u64,
}

impl Registration {
    pub(crate) fn update<R: Default>(&self, update: impl FnOnce(&mut Entry) -> R) -> R {
        self.registry.0.update(|entries| entries.get_mut(&self.id).map(update).unwrap_or_default())
    }

    pub(crate) fn activity(&self) -> Option<Activity> {
        self.registry.0.read(|entries| Some(entries.get(&self.id)?.activity.clone()))
    }

    pub(crate) fn resume(&self) {
        self.update(|entry| {
            if matches!(entry.activity, Activity::Paused) {
                entry.activity = Activity::Subscribed;
            }
        });
    }

    /// Returns the activity before. A failure is final.
    pub(crate) fn set(&self, activity: Activity) -> Option<Activity> {
        self.update(|entry| {
            let has_failed = matches!(entry.activity, Activity::Failed(_));
            (!has_failed).then(|| std::mem::replace(&mut entry.activity, activity))
        })
    }
}

/// A consumer that failed stays on the registry until another takes its queue.
impl Drop for Registration {
    fn drop(&mut self) {
        self.update(|entry| entry.source = None);
        self.registry.0.update(|entries| {
            entries.retain(|id, entry| {
                *id != self.id || matches!(entry.activity, Activity::Failed(_))
            });
        });
    }
}
