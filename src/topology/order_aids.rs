//! The queues that help a consumer to keep order. Neither holds a message of the application's.

use super::{EXPIRES, Queue};

const NOTE_SUFFIX: &str = ".returns";
const TURN_SUFFIX: &str = ".turn";
const WEEK_MILLIS: i32 = 7 * 24 * 3600 * 1000;

/// Holds the latest note of which returns to `source` were no crashes.
pub(crate) fn note_queue(source: &str) -> Queue {
    Queue::classic(format!("{source}{NOTE_SUFFIX}"))
        .argument("x-max-length", 1)
        .argument(EXPIRES, WEEK_MILLIS)
}

/// Its one consumer has the turn on a `source` that has no single active consumer. It lives on the node
/// of that consumer's connection, and goes with its channel.
pub(crate) fn turn_queue(source: &str) -> Queue {
    Queue { exclusive: true, auto_delete: true, ..Queue::classic(format!("{source}{TURN_SUFFIX}")) }
}
