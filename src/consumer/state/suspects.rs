//! What the broker's count of a message's returns means to the consumer.
//!
//! A quorum queue gives a message up past its delivery limit, and drops it if it has no dead-letter
//! exchange. That limit may be as low as 1, so our own hand-backs stop adding to the count there. A
//! higher count comes from lost channels, and most likely from a process that died with the message.

use tower_rabbitmq_layers::Message;

const HANDED_BACK_BY_COPY: u32 = 1;
const SUSPECT: u32 = 3;
const PRIME_SUSPECT: u32 = 5;

/// Whether to hand back by publishing a copy to the back of the queue, which starts the count over.
/// That costs the message its place, so an ordered consumer puts it off for as long as it can.
pub(crate) fn hands_back_by_copy(message: &Message, is_ordered: bool) -> bool {
    message.delivery_count() >= if is_ordered { PRIME_SUSPECT - 1 } else { HANDED_BACK_BY_COPY }
}

/// How likely it is that a message has been crashing the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// It runs with no other handler, so that those before a crashing message get acked.
    Suspect,
    /// It also sends the other prime suspects back as fresh copies. They then stop sharing its
    /// count, and only it reaches the park layer's limit.
    PrimeSuspect,
}

impl Suspicion {
    /// `channels_lost` are those that this consumer has outlived, so they were no crashes. They
    /// still use up the delivery limit, and so they count towards a prime suspect.
    pub(crate) fn of(delivery_count: u32, channels_lost: u64) -> Self {
        if delivery_count >= PRIME_SUSPECT {
            Self::PrimeSuspect
        } else if u64::from(delivery_count).saturating_sub(channels_lost) >= SUSPECT.into() {
            Self::Suspect
        } else {
            Self::None
        }
    }
}
