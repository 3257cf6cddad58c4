//! The broker's consumers and what each is doing, for health.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tower_rabbitmq_layers::Source;

use super::stuck::StuckForwards;
use crate::{
    telemetry::{Raised, consumer_down},
    watched::Watched,
    wire::Error,
};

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
    /// False until one that joins a running service has subscribed, since the service does not depend on that.
    pub(crate) is_awaited: bool,
    pub(crate) is_a_reader: bool,
    /// Why its last try to start has failed, while it is still starting.
    pub(crate) obstacle: Option<Error>,
    shown_as_down: Option<Arc<Raised>>,
}

impl Entry {
    pub(crate) fn holds_up_readiness(&self) -> bool {
        self.is_awaited && matches!(self.activity, Activity::Starting)
    }
}

/// The sets spare each change a look at every entry.
#[derive(Debug, Default)]
struct Entries {
    by_id: BTreeMap<u64, Entry>,
    starting: BTreeSet<u64>,
    running: BTreeSet<u64>,
    failed: BTreeSet<u64>,
}

impl Entries {
    fn sort_in(&mut self, id: u64) {
        let entry = self.by_id.get(&id);
        let activity = entry.map(|entry| &entry.activity);
        for (set, belongs) in [
            (&mut self.starting, matches!(activity, Some(Activity::Starting))),
            (&mut self.failed, matches!(activity, Some(Activity::Failed(_)))),
            (&mut self.running, entry.is_some_and(|entry| entry.source.is_some())),
        ] {
            if belongs {
                set.insert(id)
            } else {
                set.remove(&id)
            };
        }
    }

    fn remove(&mut self, id: u64) {
        self.by_id.remove(&id);
        self.sort_in(id);
    }

    fn forget_failures(&mut self, queue: &str) {
        let its_own = self.failed.iter().copied().filter(|id| self.by_id[id].queue == queue);
        its_own.collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Registry(Arc<Watched<Entries>>);

impl Registry {
    pub(crate) fn register(&self, queue: &str) -> Registration {
        // Never used again, since a failed consumer's entry can go before its registration does.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let entry = Entry {
            queue: queue.to_owned(),
            source: None,
            activity: Activity::Starting,
            stuck: Arc::default(),
            is_awaited: true,
            is_a_reader: false,
            obstacle: None,
            shown_as_down: None,
        };
        self.0.update(|entries| {
            entries.forget_failures(queue);
            entries.by_id.insert(id, entry);
            entries.sort_in(id);
        });
        Registration { registry: self.clone(), id }
    }

    pub(crate) fn forget_failures(&self, queue: &str) {
        self.0.update(|entries| entries.forget_failures(queue));
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.0.read(|entries| entries.by_id.values().cloned().collect())
    }

    pub(super) async fn none_running(&self) {
        self.0.wait_for(|entries| entries.running.is_empty().then_some(())).await;
    }

    pub(super) async fn all_started(&self) -> Result<(), Error> {
        let verdict = |entries: &Entries| {
            let failure = entries.failed.iter().find_map(|id| match &entries.by_id[id] {
                Entry { activity: Activity::Failed(cause), is_awaited: true, .. } => Some(cause),
                _ => None,
            });
            failure.cloned().map(Err).or(entries.starting.is_empty().then_some(Ok(())))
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
        self.registry.0.update(|entries| {
            let result = entries.by_id.get_mut(&self.id).map(update).unwrap_or_default();
            entries.sort_in(self.id);
            result
        })
    }

    pub(crate) fn activity(&self) -> Option<Activity> {
        self.registry.0.read(|entries| Some(entries.by_id.get(&self.id)?.activity.clone()))
    }

    pub(crate) fn resume(&self) {
        self.update(|entry| {
            if matches!(entry.activity, Activity::Paused) {
                entry.activity = Activity::Subscribed;
            }
        });
    }

    pub(crate) fn note_obstacle(&self, cause: Error) {
        self.update(|entry| {
            entry.obstacle = Some(cause);
            entry.shown_as_down = Some(Arc::new(consumer_down(&entry.queue)));
        });
    }

    /// Returns the activity before. A failure is final.
    pub(crate) fn set(&self, activity: Activity) -> Option<Activity> {
        self.update(|entry| {
            if matches!(entry.activity, Activity::Failed(_)) {
                return None;
            }
            let is_down = matches!(activity, Activity::Resubscribing(_) | Activity::Failed(_));
            entry.shown_as_down = is_down.then(|| Arc::new(consumer_down(&entry.queue)));
            entry.is_awaited |= matches!(activity, Activity::Subscribed);
            Some(std::mem::replace(&mut entry.activity, activity))
        })
    }
}

/// A consumer that failed stays on the registry until another takes its queue.
impl Drop for Registration {
    fn drop(&mut self) {
        self.update(|entry| entry.source = None);
        self.registry.0.update(|entries| {
            if !entries.failed.contains(&self.id) {
                entries.remove(self.id);
            }
        });
    }
}
