//! The forwards of one consumer that keep failing, for its intake and for health.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

/// How many messages health names for each target.
const MOST_IDS: usize = 3;
/// How many targets it names. A layer can compute destinations without limit.
const MOST_TARGETS: usize = 5;

#[derive(Debug)]
pub(crate) struct StuckForward {
    pub(crate) id: String,
    /// Where it cannot go, as words for a sentence.
    pub(crate) target: String,
    pub(crate) cause: String,
}

#[derive(Debug, Default)]
pub(crate) struct StuckForwards {
    /// Forwards end with their channel, so no two have the same tag.
    by_tag: Mutex<BTreeMap<u64, StuckForward>>,
    /// Spares the consumer the lock, which it would take for every message.
    has_any: AtomicBool,
    hold_every_slot: AtomicBool,
}

impl StuckForwards {
    pub(crate) fn insert(&self, tag: u64, forward: StuckForward) {
        self.by_tag.lock().insert(tag, forward);
        self.has_any.store(true, Relaxed);
    }

    pub(crate) fn remove(&self, tag: u64) {
        let mut by_tag = self.by_tag.lock();
        by_tag.remove(&tag);
        self.has_any.store(!by_tag.is_empty(), Relaxed);
        self.set_stalled(false);
    }

    pub(crate) fn count_from(&self, tag: u64) -> usize {
        if self.has_any.load(Relaxed) { self.by_tag.lock().range(tag..).count() } else { 0 }
    }

    pub(crate) fn set_stalled(&self, is_stalled: bool) {
        self.hold_every_slot.store(is_stalled, Relaxed);
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.hold_every_slot.load(Relaxed)
    }

    /// A sentence for each target.
    pub(crate) fn describe(&self) -> Vec<String> {
        let by_tag = self.by_tag.lock();
        let mut by_target: BTreeMap<&str, Vec<&StuckForward>> = BTreeMap::new();
        for forward in by_tag.values() {
            by_target.entry(&forward.target).or_default().push(forward);
        }
        let sentences = by_target.into_iter().take(MOST_TARGETS).map(|(target, forwards)| {
            let ids: Vec<_> =
                forwards.iter().take(MOST_IDS).map(|forward| format!("{:?}", forward.id)).collect();
            let (count, more) = match forwards.len() {
                1 => ("1 message is".to_owned(), ""),
                count => {
                    (format!("{count} messages are"), if count > MOST_IDS { ", …" } else { "" })
                }
            };
            format!("{count} held for {target} ({}{more}): {}", ids.join(", "), forwards[0].cause)
        });
        let stall = self.is_stalled().then(|| "no slot is left for other messages".to_owned());
        sentences.chain(stall).collect()
    }
}
