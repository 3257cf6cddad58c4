//! A timeout further out, which a batch can only learn of when it strikes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Message;

/// A timeout does not say which message of a batch hung, so each one narrows the search.
pub(super) fn most_in_a_batch_with(message: &Message) -> usize {
    match message.deferred_timeouts() {
        0 => usize::MAX,
        1 => 16,
        2 => 4,
        _ => 1,
    }
}

#[derive(Default)]
pub(super) struct OuterTimeout(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The longest that a caller is known to wait. `None` until one has given up.
    limit: Option<Duration>,
    /// About the longest of the recent calls that returned.
    call: Option<Duration>,
}

impl Known {
    /// How long a message can wait before its call, and still be answered in time.
    fn spare(&self) -> Option<Duration> {
        let limit = self.limit?;
        Some(limit.saturating_sub(self.call.unwrap_or(limit / 2)))
    }
}

impl OuterTimeout {
    pub(super) fn watch(self: &Arc<Self>, message: Message) -> Watch {
        Watch { timeout: self.clone(), unanswered: Some(message), since: Instant::now() }
    }

    pub(super) fn note_call(&self, took: Duration) {
        let mut known = self.0.lock();
        known.call = Some(took.max(known.call.unwrap_or_default() / 8 * 7));
    }

    pub(super) fn wait_to_fill(&self, max_wait: Duration) -> Duration {
        let Some(spare) = self.0.lock().spare() else { return max_wait };
        // A timer rounds up to a millisecond, which could take all the time that there is.
        let half = u64::try_from(spare.as_millis() / 2).unwrap_or(u64::MAX);
        max_wait.min(Duration::from_millis(half))
    }

    /// Whether a call that began now would probably outlast a caller that has waited this long.
    pub(super) fn is_nearly_up(&self, waited: Duration) -> bool {
        let known = self.0.lock();
        // A message that has hardly waited must run, or slow calls would keep all from ever running.
        known.limit.is_some_and(|limit| waited > limit / 4)
            && known.spare().is_some_and(|spare| waited > spare / 4 * 3)
    }
}

/// Lives as long as a caller waits for its answer.
pub(super) struct Watch {
    timeout: Arc<OuterTimeout>,
    unanswered: Option<Message>,
    since: Instant,
}

impl Watch {
    pub(super) fn answered(mut self) {
        self.unanswered = None;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A caller also leaves when it is aborted in the drain, which says nothing of a timeout.
        let timed_out = self.unanswered.as_ref().filter(|message| !message.is_withdrawn());
        let waited = self.since.elapsed();
        let mut known = self.timeout.0.lock();
        if let (Some(message), None) = (timed_out, known.limit) {
            tracing::warn!(
                queue = message.source().queue(),
                "a timeout outside a batch struck after {waited:?}; give the batch a `timeout` of its own instead"
            );
        }
        if timed_out.is_some() || known.limit.is_some() {
            known.limit = known.limit.max(Some(waited));
        }
    }
}
