//! A map that knows which of its values need a look, so that a change costs the same however many there are.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
};

use tokio::time::Instant;

/// A value is *awake* once it has been changed or its deadline has come, until it is put to sleep.
pub(super) struct TimedMap<K, V> {
    values: BTreeMap<K, V>,
    awake: BTreeSet<K>,
    deadlines: BTreeMap<K, Instant>,
    by_deadline: BTreeSet<(Instant, K)>,
}

impl<K, V> Default for TimedMap<K, V> {
    fn default() -> Self {
        Self {
            values: BTreeMap::new(),
            awake: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            by_deadline: BTreeSet::new(),
        }
    }
}

impl<K, V> Deref for TimedMap<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &BTreeMap<K, V> {
        &self.values
    }
}

impl<K: Ord + Clone, V> TimedMap<K, V> {
    pub(super) fn insert(&mut self, key: K, value: V) {
        self.awake.insert(key.clone());
        self.values.insert(key, value);
    }

    pub(super) fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (key, value) = self.values.remove_entry(key)?;
        self.awake.remove::<K>(&key);
        self.set_deadline(key, None);
        Some(value)
    }

    pub(super) fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        if !self.awake.contains(key) {
            self.awake.insert(self.values.get_key_value(key)?.0.clone());
        }
        self.values.get_mut(key)
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.wake_all();
        self.values.values_mut()
    }

    pub(super) fn wake_all(&mut self) {
        self.awake.extend(self.values.keys().cloned());
    }

    pub(super) fn wake_those_due(&mut self, now: Instant) {
        let due = self.by_deadline.iter().take_while(|(deadline, _)| *deadline <= now);
        self.awake.extend(due.map(|(_, key)| key.clone()));
    }

    /// In the order of their keys.
    pub(super) fn awake(&self) -> impl Iterator<Item = (&K, &V)> {
        self.awake.iter().map(|key| (key, &self.values[key]))
    }

    pub(super) fn find_awake(&self, test: impl Fn(&V) -> bool) -> Option<K> {
        Some(self.awake().find(|(_, value)| test(value))?.0.clone())
    }

    pub(super) fn put_to_sleep(&mut self, deadline_of: impl Fn(&V) -> Option<Instant>) {
        for key in std::mem::take(&mut self.awake) {
            let deadline = deadline_of(&self.values[&key]);
            self.set_deadline(key, deadline);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        Some(self.by_deadline.first()?.0)
    }

    fn set_deadline(&mut self, key: K, deadline: Option<Instant>) {
        if let Some((key, old)) = self.deadlines.remove_entry(&key) {
            self.by_deadline.remove(&(old, key));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert(key.clone(), deadline);
            self.by_deadline.insert((deadline, key));
        }
    }
}
