//! What a stack wants for a delivery, and what came of that.

/// What happened to a message, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// Done, or dropped on purpose. It is acked.
    Ack,
    /// It ran and failed. Sent to the source or a rung it comes back at the next attempt; with no
    /// destination it goes to the dead-letter queue.
    Retry,
    /// Not now. After a pause it goes to the back of its queue, at the same attempt.
    Defer,
    /// It is handed back untouched.
    Requeue,
    /// It will never succeed, and goes to the dead-letter queue.
    Reject,
    /// It cannot be read, and goes to the parked queue.
    Park,
}

/// How a delivery ended. See [`Message::settlement`](crate::Message::settlement).
///
/// AMQP does not answer an ack, so even an acked message comes again if the connection is lost at
/// that moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Settlement {
    /// It was acked, after the confirm of anything that its outcome published.
    Acked,
    /// A copy was confirmed, and then it was acked: it was retried, deferred, dead-lettered, parked
    /// or sent to a destination.
    Forwarded,
    /// It went back to its queue at the same attempt.
    HandedBack,
    /// Its channel closed first, so the broker has the message again, whatever the outcome was.
    Lost,
}
