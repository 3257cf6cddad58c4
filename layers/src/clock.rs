use std::time::{Instant, SystemTime};

/// The wall clock, moved on by however far tokio's paused clock has been advanced, so that ages
/// and age limits work in tests.
pub fn now() -> SystemTime {
    let tokio_now = tokio::time::Instant::now().into_std();
    SystemTime::now() + tokio_now.saturating_duration_since(Instant::now())
}
