//! The messages that a reader has begun, from the oldest that is unfinished.

use std::collections::VecDeque;

use super::store::Checkpoint;

/// Its offsets rise, and its first slot is never finished. A finished slot keeps only its checkpoint.
pub(super) struct Window<T>(VecDeque<Slot<T>>);

struct Slot<T> {
    /// What holds once this and all before it are finished.
    after: Checkpoint,
    unfinished: Option<T>,
}

impl<T> Window<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn open(&mut self, after: Checkpoint, value: T) {
        self.0.push_back(Slot { after, unfinished: Some(value) });
    }

    /// Gives the new checkpoint, if the finished prefix has grown.
    pub(super) fn finish(&mut self, offset: u64) -> Option<Checkpoint> {
        self.slot(offset)?.unfinished = None;
        let finished = self.0.iter().take_while(|slot| slot.unfinished.is_none()).count();
        self.0.drain(..finished).next_back().map(|slot| slot.after)
    }

    fn slot(&mut self, offset: u64) -> Option<&mut Slot<T>> {
        let place =
            self.0.binary_search_by_key(&(offset + 1), |slot| slot.after.next_offset).ok()?;
        self.0.get_mut(place)
    }

    pub(super) fn oldest_offset(&self) -> Option<u64> {
        self.0.front().map(|slot| slot.after.next_offset - 1)
    }

    /// The finished ones count too.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether a message is finished while an older one is not.
    pub(super) fn has_run_ahead(&self) -> bool {
        self.0.iter().any(|slot| slot.unfinished.is_none())
    }
}
