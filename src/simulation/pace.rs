//! Lets a run wait for a real server. Paused time would jump to the next timer, and so time out each request.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

#[derive(Default)]
pub(super) struct Pace {
    is_busy: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    is_real: AtomicBool,
}

impl Pace {
    /// From now on the clock runs at its real speed whenever `is_busy` is true.
    pub(super) fn follow(&self, is_busy: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.is_busy.set(Box::new(is_busy));
    }

    /// For when the runtime is about to park. Answers whether the clock will then jump.
    pub(super) fn adjust(&self) -> bool {
        let is_busy = self.is_busy.get().is_some_and(|is_busy| is_busy());
        match (self.is_real.swap(is_busy, Relaxed), is_busy) {
            (false, true) => tokio::time::resume(),
            (true, false) => tokio::time::pause(),
            _ => {}
        }
        !is_busy
    }
}
