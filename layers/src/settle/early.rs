//! Waits that no one rung covers. The copy says when it is due, and goes round until then.

use std::time::{Duration, UNIX_EPOCH};

use crate::{
    Destination, HeaderValue, Message,
    format::{
        epoch_millis,
        limits::{LONG_WAIT, LONGEST_WAIT},
        names, now,
    },
};

/// The rungs for waits that no policy has one for, longest first. They are few, so that waits which
/// are computed make no new queues.
const STANDARD_RUNGS: [Duration; 6] = [
    Duration::from_secs(24 * 3600),
    Duration::from_secs(6 * 3600),
    Duration::from_secs(3600),
    Duration::from_secs(600),
    Duration::from_secs(120),
    LONG_WAIT,
];

/// The rung to take as often as `wait` needs. The last trip ends late by a tenth of `wait` at most.
pub(super) fn standard_rung(wait: Duration) -> Duration {
    let fits =
        |rung: &Duration| wait.as_millis().is_multiple_of(rung.as_millis()) || *rung <= wait / 10;
    STANDARD_RUNGS.into_iter().find(fits).unwrap_or(LONG_WAIT)
}

/// The headers that keep a copy of `message` from running before `wait` has passed. There are none
/// if one trip through its rung sees to that.
pub(super) fn not_before(
    wait: Duration,
    destination: &Destination,
    message: &Message,
) -> Vec<(String, Option<HeaderValue>)> {
    let rung = match *destination {
        Destination::Rung(delay) if delay >= wait => return Vec::new(),
        Destination::Rung(delay) => i64::try_from(delay.as_millis()).ok(),
        _ => None,
    };
    let due = epoch_millis(now() + wait.min(LONGEST_WAIT));
    vec![
        (names::NOT_BEFORE.to_owned(), Some(due.into())),
        (names::DUE_ON.to_owned(), Some(message.source().queue().into())),
        (names::RUNG.to_owned(), rung.map(HeaderValue::from)),
    ]
}

/// Where a message that has come early goes, and how long it is held first. `None` if it is not early.
pub(super) fn detour(message: &Message, longest_hold: Duration) -> Option<(Destination, Duration)> {
    let headers = &message.properties().headers;
    // Whoever reads it from a rung, or from a queue that it was moved to, has no reason to wait.
    if headers.get(names::DUE_ON)?.as_str()? != message.source().queue() {
        return None;
    }
    let millis = |name| {
        let number = headers.get(name)?.as_i64()?;
        u64::try_from(number).ok().map(Duration::from_millis)
    };
    let due = UNIX_EPOCH.checked_add(millis(names::NOT_BEFORE)?)?;
    // No wait of ours is longer, so such a header is garbled, and must not stop the message.
    let is_plausible = |wait: &Duration| !wait.is_zero() && *wait <= LONGEST_WAIT;
    let left = due.duration_since(now()).ok().filter(is_plausible)?;

    let rung = millis(names::RUNG).filter(is_plausible).unwrap_or_else(|| standard_rung(left));
    Some(if left >= rung.min(LONG_WAIT) {
        (Destination::Rung(rung), Duration::ZERO)
    } else {
        (Destination::Source, left.min(longest_hold))
    })
}
