//! Which deliveries of one channel are open, and the fewest frames that settle the finished ones.
//!
//! Invariants:
//! - Every tag that the channel has delivered is in `open`, is in `finished`, or has been sent.
//! - A tag is sent once, and only from `finished`.
//! - A `multiple` frame settles every unsent tag up to its own. So it is used only for the tags of
//!   one acknowledgement that lie below every other unsent tag, and it names the last of them.

use std::collections::BTreeMap;

use crate::transport::{Acknowledgement, SettleFrame};

pub(crate) struct Ledger<T> {
    open: BTreeMap<u64, T>,
    finished: Vec<(u64, Acknowledgement)>,
}

impl<T> Ledger<T> {
    pub(crate) fn new() -> Self {
        Self { open: BTreeMap::new(), finished: Vec::new() }
    }

    pub(crate) fn open(&mut self, tag: u64, entry: T) {
        self.open.insert(tag, entry);
    }

    pub(crate) fn get(&self, tag: u64) -> Option<&T> {
        self.open.get(&tag)
    }

    pub(crate) fn get_mut(&mut self, tag: u64) -> Option<&mut T> {
        self.open.get_mut(&tag)
    }

    /// Returns `None`, and does nothing, if the tag is not open.
    pub(crate) fn finish(&mut self, tag: u64, acknowledgement: Acknowledgement) -> Option<T> {
        let entry = self.open.remove(&tag)?;
        self.finished.push((tag, acknowledgement));
        Some(entry)
    }

    /// The open deliveries, oldest first.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, &T)> {
        self.open.iter().map(|(&tag, entry)| (tag, entry))
    }

    pub(crate) fn open_count(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn finished_count(&self) -> usize {
        self.finished.len()
    }

    /// Sends all that has finished, one acknowledgement after another, so that a transaction can
    /// merge the frames. What is behind an open delivery goes singly, not later.
    pub(crate) fn flush(&mut self, mut send: impl FnMut(SettleFrame)) {
        self.finished.sort_unstable_by_key(|&(tag, _)| tag);
        let lowest_open = self.open.first_key_value().map_or(u64::MAX, |(&tag, _)| tag);
        while let Some(&(_, acknowledgement)) = self.finished.first() {
            let is_in_run = |&&(tag, it): &&_| tag < lowest_open && it == acknowledgement;
            let run = self.finished.iter().take_while(is_in_run).count();
            if let Some((tag, _)) = self.finished.drain(..run).next_back() {
                send(SettleFrame { tag, multiple: run > 1, acknowledgement });
            }
            for (tag, _) in self.finished.extract_if(.., |&mut (_, it)| it == acknowledgement) {
                send(SettleFrame { tag, multiple: false, acknowledgement });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frames(ledger: &mut Ledger<()>) -> Vec<(u64, bool)> {
        let mut frames = Vec::new();
        ledger.flush(|frame| frames.push((frame.tag, frame.multiple)));
        frames
    }

    #[test]
    fn a_run_takes_one_frame_and_a_slow_delivery_holds_nothing_back() {
        let mut ledger = Ledger::new();
        (1..=6).for_each(|tag| ledger.open(tag, ()));
        for tag in [3, 1, 2, 5] {
            ledger.finish(tag, Acknowledgement::Ack);
        }
        assert_eq!(frames(&mut ledger), [(3, true), (5, false)]);
        for tag in [6, 4] {
            ledger.finish(tag, Acknowledgement::Ack);
        }
        assert_eq!(frames(&mut ledger), [(6, true)]);
    }

    #[test]
    fn the_frames_of_one_acknowledgement_are_adjacent() {
        let mut ledger = Ledger::new();
        for tag in 1..=6 {
            ledger.open(tag, ());
            let is_even = tag % 2 == 0;
            ledger
                .finish(tag, if is_even { Acknowledgement::Requeue } else { Acknowledgement::Ack });
        }
        assert_eq!(frames(&mut ledger), [(1, false), (3, false), (5, false), (6, true)]);
    }

    proptest! {
        #[test]
        fn the_broker_settles_each_tag_once_and_as_asked(steps in prop::collection::vec((0..4u8, 1..40u64, any::<bool>()), 0..300)) {
            let (mut ledger, mut delivered) = (Ledger::new(), 0);
            let (mut asked, mut settled) = (BTreeMap::new(), BTreeMap::new());
            for (step, tag, ack) in steps.into_iter().chain([(0, 0, true)]) {
                let acknowledgement = if ack { Acknowledgement::Ack } else { Acknowledgement::Requeue };
                match step {
                    0 => {
                        ledger.flush(|frame| {
                            assert!(frame.tag <= delivered && !settled.contains_key(&frame.tag), "unknown tag in {frame:?}");
                            for tag in if frame.multiple { 1 } else { frame.tag }..=frame.tag {
                                settled.entry(tag).or_insert(frame.acknowledgement);
                            }
                        });
                        prop_assert_eq!(&settled, &asked);
                    }
                    1 => {
                        delivered += 1;
                        ledger.open(delivered, ());
                    }
                    _ => {
                        let is_open = tag <= delivered && !asked.contains_key(&tag);
                        prop_assert_eq!(ledger.finish(tag, acknowledgement).is_some(), is_open);
                        asked.extend(is_open.then_some((tag, acknowledgement)));
                    }
                }
            }
        }
    }
}
