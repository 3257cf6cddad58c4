use std::fmt;

use crate::simulation::text::printable_lines;

/// The ways in which a run can fail.
///
/// Those from [`WrongQueue`](Self::WrongQueue) on are found only where a custom scenario has made
/// [promises](crate::simulation::custom::Promises).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Breach {
    /// Your check panicked.
    CheckFailed,
    /// A handler or another task panicked, even if the consumer caught that.
    Panicked,
    /// A message is gone, though nobody had finished it.
    Lost,
    /// A message was acked, though its copy or what it published had not been confirmed.
    AckedBeforeConfirm,
    /// A message was acked before its stack had succeeded.
    AckedWithoutSuccess,
    /// A delivery was acked or handed back twice.
    SettledTwice,
    /// A queue stopped moving, or the run did not end.
    Unfinished,
    /// A process ended with an error that no fault explains.
    ProcessFailed,
    /// A process outlasted the bound of its shutdown.
    SlowClose,
    /// The same seed gave two different runs.
    NotRepeatable,
    /// A run took too long by the real clock, so something blocks its thread or spins.
    Blocked,
    /// A copy went to another queue than the stack named.
    WrongQueue,
    /// Finished work ran again, with no fault to explain it.
    RepeatedRun,
    /// A copy was made that no fault explains.
    ExtraCopy,
    /// A message was dead-lettered, and had neither been rejected nor used up its attempts.
    UndeservedDeadLetter,
    /// A message was parked, and was neither unreadable nor delivered too often.
    UndeservedParking,
    /// A message that was set aside does not say why.
    WrongReason,
    /// An attempt was counted at which nothing failed.
    ChargedWithoutFailure,
    /// A failure cost no attempt.
    FailedWithoutCharge,
    /// A message was tried more often than its policy allows.
    TooManyAttempts,
    /// A message ran before the wait that its handler asked for was over.
    Early,
    /// An ack or a copy was held up.
    Late,
    /// A message ran before an earlier one of its key was done.
    Overtaken,
    /// A handler started in the drain.
    StartedInDrain,
    /// A handler started while its consumer was paused.
    StartedInPause,
    /// A connection outlived its process.
    LeftOpen,
    /// A stuck message held up others.
    Stalled,
    /// A stuck message, or a call that got no answer, did not show in health.
    HiddenStall,
    /// A message waited for its start until the broker's consumer timeout.
    TimedOutWaiting,
}

/// One thing that the audit found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Violation {
    /// Its kind.
    pub breach: Breach,
    /// What happened, in words.
    pub detail: String,
    /// Tells it from others of its kind. For a panic, that is its place in the source.
    pub(crate) location: Option<String>,
}

impl Violation {
    /// Whether shrinking may take the one for the other.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.breach == other.breach && self.location == other.location
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.breach, printable_lines(&self.detail))
    }
}
