//! Which message is crashing the process. A crash raises the count of returns of every message that
//! the process held, so those with a high count are run apart until only one count rises.

const SUSPECT: u32 = 3;
const PRIME_SUSPECT: u32 = 5;
/// At this count the consumer parks a message unrun. It lies above the park layer's default, so that
/// the layer's destination and hooks apply where a stack has one.
pub(crate) const CULPRIT: u32 = 15;

/// How likely it is that a message has been crashing the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// It runs with no other handler, so that those before a crashing message get acked.
    Suspect,
    /// It also sends the other prime suspects back as fresh copies. They then stop sharing its
    /// count, and only it is parked.
    PrimeSuspect,
}

impl Suspicion {
    /// `channels_lost` are those that this consumer has outlived, so they were no crashes. They
    /// still bring a message nearer to being parked, and so they count towards a prime suspect.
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
