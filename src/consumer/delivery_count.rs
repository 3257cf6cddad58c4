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
pub(super) fn hands_back_by_copy(message: &Message) -> bool {
    message.delivery_count()
        >= if message.source().is_ordered() { PRIME_SUSPECT } else { HANDED_BACK_BY_COPY }
}

/// Whether a forward that failed is tried again in place. Only a first delivery is requeued.
pub(super) fn is_held_after_failure(message: &Message) -> bool {
    message.redelivered() || message.source().is_ordered()
}

/// Whether it runs with no other handler, so that those before a crashing message get acked.
pub(super) fn is_suspect(message: &Message) -> bool {
    message.delivery_count() >= SUSPECT
}

/// Whether it runs with nothing else even held, so that those behind a crashing message stop
/// sharing its count, and only it reaches the park layer's limit.
pub(super) fn is_prime_suspect(message: &Message) -> bool {
    message.delivery_count() >= PRIME_SUSPECT
}
