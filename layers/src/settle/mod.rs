//! What settling a delivery takes, and how it ended.
//!
//! [`Plan::of`] reads an [`Outcome`](crate::Outcome) for everything that acts on one: the consumer,
//! and layers that retry in place or must know what is still to be published.

mod early;
mod plan;

pub use self::plan::{Plan, Purpose, Republish, Then};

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
