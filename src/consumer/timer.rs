use std::{pin::Pin, task::Context};

use tokio::time::{Instant, Sleep, sleep_until};

/// A timer for code that is polled, whose deadline may differ from one poll to the next.
#[derive(Default)]
pub(super) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// Whether `deadline` has passed. If not, the task is woken then.
    pub(super) fn poll_at(&mut self, deadline: Instant, cx: &mut Context<'_>) -> bool {
        let sleep = self.0.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if sleep.deadline() != deadline {
            sleep.as_mut().reset(deadline);
        }
        sleep.as_mut().poll(cx).is_ready()
    }
}
