//! The deliveries that wait to start, in the order of their tags.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::suspects::Suspicion;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub(crate) tag: u64,
    pub(crate) arrived: Instant,
    pub(crate) suspicion: Suspicion,
    /// The bytes of its body that a narrower window could shed. That takes a return, so there are
    /// none if its queue is known to allow no more.
    pub(crate) body_size: usize,
    /// False once its queue has refused a copy of it. It then leaves only by running, or in the drain.
    pub(crate) may_go_back: bool,
}

/// Which waiters to hand back. Only `Everyone` includes those that may not go back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Selection {
    Everyone,
    ArrivedBy(Instant),
    BehindTheFirst,
    PrimeSuspectsBehindTheFirst,
}

impl Selection {
    fn includes(self, place: usize, waiter: &Waiter) -> bool {
        match self {
            Self::Everyone => true,
            _ if !waiter.may_go_back => false,
            Self::ArrivedBy(time) => waiter.arrived <= time,
            Self::BehindTheFirst => place > 0,
            Self::PrimeSuspectsBehindTheFirst => {
                place > 0 && waiter.suspicion == Suspicion::PrimeSuspect
            }
        }
    }
}

/// A number of messages, and the bytes of their bodies.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    waiters: VecDeque<Waiter>,
    suspects: Load,
}

impl Line {
    pub(crate) fn join(&mut self, waiter: Waiter) {
        if waiter.suspicion != Suspicion::None {
            self.suspects.messages += 1;
            self.suspects.bytes += waiter.body_size;
        }
        match self.waiters.back() {
            Some(last) if last.tag > waiter.tag => {
                let place = self.waiters.partition_point(|other| other.tag < waiter.tag);
                self.waiters.insert(place, waiter);
            }
            _ => self.waiters.push_back(waiter),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.iter()
    }

    pub(crate) fn first(&self) -> Option<&Waiter> {
        self.waiters.front()
    }

    pub(crate) fn take_first(&mut self) -> Option<Waiter> {
        let first = self.waiters.pop_front()?;
        if first.suspicion != Suspicion::None {
            self.suspects.messages -= 1;
            self.suspects.bytes -= first.body_size;
        }
        Some(first)
    }

    pub(crate) fn has(&self, selection: Selection) -> bool {
        self.waiters.iter().enumerate().any(|(place, waiter)| selection.includes(place, waiter))
    }

    pub(crate) fn take(&mut self, selection: Selection) -> Vec<Waiter> {
        let mut taken = Vec::new();
        for (place, waiter) in std::mem::take(self).waiters.into_iter().enumerate() {
            if selection.includes(place, &waiter) {
                taken.push(waiter);
            } else {
                self.join(waiter);
            }
        }
        taken
    }

    /// When the oldest of those that may go back arrived.
    pub(crate) fn oldest_arrival(&self) -> Option<Instant> {
        self.waiters.iter().find(|waiter| waiter.may_go_back).map(|waiter| waiter.arrived)
    }

    pub(crate) fn suspects(&self) -> Load {
        self.suspects
    }

    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }
}
