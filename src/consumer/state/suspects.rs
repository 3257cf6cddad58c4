//! What the broker's count of a message's returns means to the consumer.
//!
//! A quorum queue gives a message up after 20 returns, and drops it if it has no dead-letter
//! exchange. Our own hand-backs stop adding to the count at 2, so a higher one comes from lost
//! channels, and most likely from a process that died with the message in its prefetch window.

use tower_rabbitmq_layers::Message;

const HANDED_BACK_BY_COPY: u32 = 2;
const SUSPECT: u32 = 3;
const PRIME_SUSPECT: u32 = 5;

/// Whether to hand back by publishing a copy to the back of the queue, which starts the count over.
/// That costs the message its place, so an ordered consumer puts it off.
pub(crate) fn hands_back_by_copy(message: &Message) -> bool {
    message.delivery_count()
        >= if message.source().is_ordered() { PRIME_SUSPECT } else { HANDED_BACK_BY_COPY }
}

/// How likely it is that a message has been crashing the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// It runs with no other handler, so that those before a crashing message get acked.
    Suspect,
    /// It runs with nothing else even held, so that those behind a crashing message stop sharing
    /// its count, and only it reaches the park layer's limit.
    PrimeSuspect,
}

impl Suspicion {
    pub(crate) fn of(message: &Message) -> Self {
        match message.delivery_count() {
            PRIME_SUSPECT.. => Self::PrimeSuspect,
            SUSPECT.. => Self::Suspect,
            _ => Self::None,
        }
    }
}
