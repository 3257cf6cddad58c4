//! How many deliveries to ask for: the user's prefetch, unless that many would do harm.

use std::time::Duration;

use super::line::Load;

/// Suspects whose bodies add up to more than this may be what exhausts the process's memory.
const HEAVY: usize = 32 << 20;
/// What such bodies may add up to afterwards.
const LIGHT: usize = 8 << 20;

#[derive(Debug)]
pub(super) struct Window {
    full: u16,
    /// One at a time, from a pause until the first ack after it.
    is_probing: bool,
    for_size: Option<Narrowing>,
    for_time: Option<Narrowing>,
}

#[derive(Clone, Copy, Debug)]
struct Narrowing {
    prefetch: u16,
    /// How many starts in a row have shown no need for it.
    good_starts: u16,
}

impl Narrowing {
    fn to(prefetch: usize) -> Self {
        Self { prefetch: u16::try_from(prefetch.max(1)).unwrap_or(u16::MAX), good_starts: 0 }
    }

    fn count_start(&mut self, is_good: bool) -> u16 {
        self.good_starts = if is_good { self.good_starts.saturating_add(1) } else { 0 };
        self.good_starts
    }
}

impl Window {
    pub(super) fn new(full: u16) -> Self {
        Self { full, is_probing: false, for_size: None, for_time: None }
    }

    pub(super) fn full(&self) -> u16 {
        self.full
    }

    pub(super) fn prefetch(&self) -> u16 {
        let narrowings = self.for_size.iter().chain(&self.for_time);
        let widest = if self.is_probing { 1 } else { self.full };
        narrowings.map(|narrowing| narrowing.prefetch).fold(widest, u16::min)
    }

    pub(super) fn set_full(&mut self, full: u16) {
        self.full = full;
    }

    pub(super) fn set_probing(&mut self, is_probing: bool) {
        self.is_probing = is_probing;
    }

    /// The narrower prefetch that it now has, if `suspects` are too heavy for the `current` one.
    pub(super) fn narrow_for_size(&mut self, suspects: Load, current: u16) -> Option<u16> {
        if suspects.bytes <= HEAVY {
            return None;
        }
        let narrowing = Narrowing::to(LIGHT / (suspects.bytes / suspects.messages).max(1));
        (narrowing.prefetch < current).then(|| self.for_size.insert(narrowing).prefetch)
    }

    /// Deliveries waited too long. One more than are `running` still keeps the service busy.
    pub(super) fn narrow_for_time(&mut self, running: usize) {
        let quarter = usize::from(self.prefetch() / 4);
        self.for_time = Some(Narrowing::to(quarter.max(running + 1)));
    }

    /// A delivery has started, having `waited` in line.
    pub(super) fn started(&mut self, body_size: usize, waited: Duration, longest_wait: Duration) {
        let full = self.full;
        let is_light = body_size <= HEAVY / usize::from(full);
        self.for_size.take_if(|narrowing| narrowing.count_start(is_light) >= full);

        // Doubling the window doubles the wait, which is then still well inside the limit.
        if let Some(narrowing) = &mut self.for_time
            && narrowing.count_start(waited < longest_wait / 4) >= narrowing.prefetch
        {
            *narrowing = Narrowing::to(usize::from(narrowing.prefetch) * 2);
            self.for_time.take_if(|narrowing| narrowing.prefetch >= full);
        }
    }
}
