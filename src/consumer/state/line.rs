//! The deliveries that wait to start, in the order of their tags.

use std::collections::VecDeque;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub(crate) tag: u64,
    pub(crate) arrived: Instant,
    /// Whether it has come back before, or is a copy of one that has.
    pub(crate) has_returned: bool,
    pub(crate) is_suspect: bool,
    /// How often the broker has had this very copy back.
    pub(crate) returns: u32,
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
    /// Those with at least so many returns. They keep their counts.
    NearTheLimit(u64),
}

impl Selection {
    fn includes(self, place: usize, waiter: &Waiter) -> bool {
        match self {
            Self::Everyone => true,
            _ if !waiter.may_go_back => false,
            Self::ArrivedBy(time) => waiter.arrived <= time,
            Self::BehindTheFirst => place > 0,
            Self::NearTheLimit(returns) => u64::from(waiter.returns) >= returns,
        }
    }
}

/// A number of suspects, and the bytes of their bodies.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

impl Load {
    fn of(waiter: &Waiter) -> Self {
        if waiter.is_suspect {
            Self { messages: 1, bytes: waiter.body_size }
        } else {
            Self::default()
        }
    }

    pub(crate) fn with(self, waiter: &Waiter) -> Self {
        self.and(Self::of(waiter))
    }

    pub(crate) fn without(self, waiter: &Waiter) -> Self {
        let Self { messages, bytes } = Self::of(waiter);
        Self { messages: self.messages - messages, bytes: self.bytes - bytes }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Line {
    waiters: VecDeque<Waiter>,
    suspects: Load,
    /// No waiter that may go back has more. It spares a search of the line for each message.
    most_returns: u32,
}

impl Line {
    pub(crate) fn join(&mut self, waiter: Waiter) {
        self.suspects = self.suspects.with(&waiter);
        if waiter.may_go_back {
            self.most_returns = self.most_returns.max(waiter.returns);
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

    /// It is usually the first.
    pub(crate) fn take_one(&mut self, tag: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(self.waiters.iter().position(|it| it.tag == tag)?)?;
        self.suspects = self.suspects.without(&waiter);
        if self.waiters.is_empty() {
            self.most_returns = 0;
        }
        Some(waiter)
    }

    pub(crate) fn has(&self, selection: Selection) -> bool {
        if matches!(selection, Selection::NearTheLimit(returns) if returns > self.most_returns.into())
        {
            return false;
        }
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
