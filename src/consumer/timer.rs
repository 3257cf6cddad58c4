use std::{pin::Pin, task::Context, time::Duration};

use tokio::time::{Sleep, sleep};

/// A timer that starts at its first poll, and stays elapsed until it is reset.
#[derive(Default)]
pub(super) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    pub(super) fn poll(&mut self, duration: Duration, cx: &mut Context<'_>) -> bool {
        self.0.get_or_insert_with(|| Box::pin(sleep(duration))).as_mut().poll(cx).is_ready()
    }

    pub(super) fn reset(&mut self) {
        self.0 = None;
    }
}
