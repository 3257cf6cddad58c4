//! Paces the acks of a consumer that takes no more deliveries.

use std::{task, time::Duration};

use tokio::time::Instant;

use super::{session::Session, timer::Timer};

/// A quorum queue forgets a burst of acks that a close follows, so they gather before they go:
/// for this long, or longer if the channel asks.
const ACK_GATHERING: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Gathering {
    until: Option<Instant>,
    timer: Timer,
}

impl Gathering {
    /// The first poll starts a gathering, and so does the first after it is over.
    pub(super) fn poll_is_over(&mut self, session: &Session, cx: &mut task::Context<'_>) -> bool {
        let length = || session.gathering_time().max(ACK_GATHERING);
        let until = self.until.unwrap_or_else(|| Instant::now() + length());
        let is_over = self.timer.poll_at(until, cx);
        self.until = (!is_over).then_some(until);
        is_over
    }
}
