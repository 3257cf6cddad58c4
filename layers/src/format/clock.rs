use std::{
    sync::LazyLock,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

static FIRST_READING: LazyLock<(Instant, SystemTime)> =
    LazyLock::new(|| (Instant::now(), SystemTime::now()));

/// The wall clock. Where a test has paused tokio's clock it follows that instead, to the
/// nanosecond, so that ages and long waits work there and come out the same in every run.
pub fn now() -> SystemTime {
    #[cfg(feature = "simulation")]
    if let Some(date) = super::repeatable::date() {
        return date;
    }
    let before = Instant::now();
    let tokio_now = tokio::time::Instant::now().into_std();
    if (before..=Instant::now()).contains(&tokio_now) {
        return SystemTime::now();
    }
    let (instant, wall) = *FIRST_READING;
    wall + tokio_now.saturating_duration_since(instant)
        - instant.saturating_duration_since(tokio_now)
}

/// A time as headers carry it: milliseconds since the Unix epoch.
pub fn epoch_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| i64::try_from(since.as_millis()).unwrap_or(i64::MAX))
}
