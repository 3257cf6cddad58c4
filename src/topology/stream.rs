//! Streams, with the arguments that AceMQ declares. None of them has a default.

use std::time::Duration;

use super::{QUEUE_TYPE, Queue};

pub(crate) const MAX_AGE: &str = "x-max-age";
pub(crate) const MAX_BYTES: &str = "x-max-length-bytes";
pub(crate) const SEGMENT_BYTES: &str = "x-stream-max-segment-size-bytes";

const DAY: u64 = 24 * 3600;
/// RabbitMQ also reads years and months, which AceMQ never writes.
const WRITTEN_UNITS: [(char, u64); 4] = [('D', DAY), ('h', 3600), ('m', 60), ('s', 1)];
const OTHER_UNITS: [(char, u64); 2] = [('Y', 365 * DAY), ('M', 30 * DAY)];

/// Streams. Retention removes whole segments, when a new one begins.
impl Queue {
    /// A [stream](crate::stream), which keeps its messages after they are read. Without a limit on
    /// their [age](Self::max_age) or [size](Self::max_bytes), or a policy, it grows until the disk is full.
    ///
    /// Declare it with [`Topology::queue`](crate::Topology::queue), since a stream takes no
    /// dead-letter exchange.
    pub fn stream(name: impl Into<String>) -> Self {
        Self::classic(name).argument(QUEUE_TYPE, "stream")
    }

    /// How long a stream keeps a message at least. It is rounded up to whole seconds.
    pub fn max_age(self, age: Duration) -> Self {
        let seconds = age.as_secs().saturating_add((age.subsec_nanos() > 0).into()).max(1);
        // The broker compares it as text, so `3600s` would clash with AceMQ's `1h`.
        let exact = WRITTEN_UNITS.into_iter().find(|(_, length)| seconds.is_multiple_of(*length));
        let (unit, length) = exact.unwrap_or(('s', 1));
        self.argument(MAX_AGE, format!("{}{unit}", seconds / length))
    }

    /// The size past which a stream gives up its oldest messages, and a queue refuses new ones.
    pub fn max_bytes(self, bytes: u64) -> Self {
        self.argument(MAX_BYTES, i64::try_from(bytes).unwrap_or(i64::MAX))
    }

    /// The size of a stream's segments. RabbitMQ's default is 500 MB.
    pub fn segment_bytes(self, bytes: u64) -> Self {
        self.argument(SEGMENT_BYTES, i64::try_from(bytes).unwrap_or(i64::MAX))
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.text(QUEUE_TYPE) == Some("stream")
    }
}

pub(crate) fn parse_age(text: &str) -> Option<Duration> {
    WRITTEN_UNITS.into_iter().chain(OTHER_UNITS).find_map(|(unit, length)| {
        let count: u64 = text.strip_suffix(unit)?.parse().ok().filter(|&count| count > 0)?;
        Some(Duration::from_secs(count.saturating_mul(length)))
    })
}
