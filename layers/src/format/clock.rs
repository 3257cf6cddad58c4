use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// The wall clock, moved on by however far tokio's paused clock has been advanced, so that ages
/// and age limits work in tests.
pub fn now() -> SystemTime {
    let tokio_now = tokio::time::Instant::now().into_std();
    SystemTime::now() + tokio_now.saturating_duration_since(Instant::now())
}

/// A time as headers carry it: milliseconds since the Unix epoch.
pub fn epoch_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| i64::try_from(since.as_millis()).unwrap_or(i64::MAX))
}
