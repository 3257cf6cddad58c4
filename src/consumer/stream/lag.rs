//! How far a reader is behind, and what it has missed by being so.

use std::{convert::Infallible, ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower_rabbitmq_layers::Observation;

use super::probe::{newest_chunk, oldest_offset};
use crate::{consumer::Context, link::Event, telemetry::StreamMetrics};

const MEASURE_EVERY: Duration = Duration::from_secs(10);
const CHECK_GAPS_EVERY: Duration = Duration::from_secs(1);

/// The offsets from the oldest unfinished one to the end, as far as the reader knows of that.
pub(super) struct Lag {
    unfinished: Mutex<Option<Range<u64>>>,
    metrics: Arc<StreamMetrics>,
}

impl Lag {
    pub(super) fn new(metrics: Arc<StreamMetrics>) -> Self {
        Self { unfinished: Mutex::new(None), metrics }
    }

    pub(super) fn note_oldest_unfinished(&self, offset: u64) {
        self.change(offset, |unfinished| unfinished.start = offset);
    }

    pub(super) fn note_exists(&self, offset: u64) {
        self.change(offset, |unfinished| unfinished.end = unfinished.end.max(offset + 1));
    }

    fn change(&self, offset: u64, change: impl FnOnce(&mut Range<u64>)) {
        let mut unfinished = self.unfinished.lock();
        let unfinished = unfinished.get_or_insert(offset..offset);
        change(unfinished);
        self.metrics.lag.set(unfinished.end.saturating_sub(unfinished.start) as f64);
    }

    /// A reader with nothing unfinished is sent whatever is new, so only a busy one has to ask.
    pub(super) async fn measure(&self, context: &Context) -> Infallible {
        loop {
            sleep(MEASURE_EVERY).await;
            let is_behind = self.unfinished.lock().as_ref().is_some_and(|it| !it.is_empty());
            if is_behind && let Some(offset) = newest_chunk(context).await {
                self.note_exists(offset);
            }
        }
    }
}

/// Runs of offsets that never came. Most are harmless: the broker uses up offsets for records of its
/// own. Retention made one only if nothing older than its end is left.
pub(super) struct Gaps {
    unchecked: Vec<Range<u64>>,
    next_check: Instant,
}

impl Gaps {
    pub(super) fn new() -> Self {
        Self { unchecked: Vec::new(), next_check: Instant::now() }
    }

    pub(super) fn add(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.unchecked.push(gap);
        }
    }

    /// A stream may have a gap after every message, so they are checked together.
    pub(super) fn due(&self) -> Option<Instant> {
        (!self.unchecked.is_empty()).then_some(self.next_check)
    }

    pub(super) async fn check(&mut self, context: &Context, reader: &str, lag: &Lag) {
        let oldest = oldest_offset(context).await;
        self.next_check = Instant::now() + CHECK_GAPS_EVERY;
        let Some(oldest) = oldest else { return };
        for offsets in self.unchecked.drain(..).filter(|gap| gap.end <= oldest) {
            let Range { start, end } = offsets;
            lag.metrics.missed.increment(end - start);
            let reason = format!("retention removed offsets {start} to {} unread", end - 1);
            context.source().report(Observation::Damage(&reason));
            let stream = context.source().queue().to_owned();
            let reader = reader.to_owned();
            context.broker.announcer().announce(Event::OffsetsMissed { stream, reader, offsets });
        }
    }
}
