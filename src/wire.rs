//! Small facts of the wire format that several modules share.

use std::time::{SystemTime, UNIX_EPOCH};

pub(crate) const PERSISTENT: u8 = 2;

pub(crate) fn epoch_millis(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| i64::try_from(since.as_millis()).unwrap_or(i64::MAX))
}

/// As `2026-02-03T04:05:06.789Z`: always three digits, always UTC.
pub(crate) fn rfc3339(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX))
}
