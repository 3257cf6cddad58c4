//! What becomes of a delivery. Each case holds only what fits it, so that no change to an outcome can
//! leave it contradicting itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Verdict;

/// Where a message is forwarded. The consumer resolves it, so one stack can serve several queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Destination {
    /// The back of the queue that it came from.
    Source,
    /// `{queue}.retry.{delay}`, which sends it back after the delay.
    Rung(Duration),
    /// `{queue}.dlq`.
    DeadLetter,
    /// `{queue}.parked`.
    Parked,
    /// A queue that you declare.
    Queue(String),
    /// An exchange that you declare.
    Exchange {
        /// The exchange's name.
        name: String,
        /// The routing key; with `None`, the one that the message was first published with.
        routing_key: Option<String>,
    },
}

impl Destination {
    /// Whether a message that is sent there returns to the queue that it came from.
    pub fn leads_back(&self) -> bool {
        matches!(self, Self::Source | Self::Rung(_))
    }
}

#[derive(Clone, Debug)]
pub(super) enum Fate {
    Done {
        pass_to: Option<Destination>,
        wait: Wait,
    },
    /// It ran and failed, and no layer has yet decided whether it gets another attempt.
    Failed {
        asked_wait: Option<Duration>,
    },
    Retried {
        via: WayBack,
        wait: Wait,
    },
    Deferred {
        via: Option<Destination>,
        wait: Wait,
    },
    Requeued {
        via: Option<Destination>,
        wait: Wait,
    },
    SetAside {
        cause: Cause,
        place: Option<Place>,
        /// It counts only if the message cannot get there, and has to run again.
        asked_wait: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    GivenUp,
    Fatal,
    Rejected,
    Unreadable,
}

/// A destination that [leads back](Destination::leads_back).
#[derive(Clone, Debug)]
pub(super) struct WayBack(Destination);

/// A destination that does not.
#[derive(Clone, Debug)]
pub(super) struct Place(Destination);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wait {
    /// In the consumer, before the copy is made.
    pub(super) delay: Option<Duration>,
    /// Before the next run, wherever the message spends it.
    pub(super) least: Option<Duration>,
}

impl Wait {
    pub(super) const NONE: Self = Self { delay: None, least: None };
}

impl Fate {
    pub(super) const DONE: Self = Self::Done { pass_to: None, wait: Wait::NONE };

    pub(super) fn verdict(&self) -> Verdict {
        match self {
            Self::Done { .. } => Verdict::Ack,
            Self::Failed { .. } | Self::Retried { .. } => Verdict::Retry,
            Self::Deferred { .. } => Verdict::Defer,
            Self::Requeued { .. } => Verdict::Requeue,
            Self::SetAside { cause: Cause::GivenUp, .. } => Verdict::Retry,
            Self::SetAside { cause: Cause::Fatal | Cause::Rejected, .. } => Verdict::Reject,
            Self::SetAside { cause: Cause::Unreadable, .. } => Verdict::Park,
        }
    }

    pub(super) fn destination(&self) -> Option<&Destination> {
        match self {
            Self::Done { pass_to: via, .. }
            | Self::Deferred { via, .. }
            | Self::Requeued { via, .. } => via.as_ref(),
            Self::Failed { .. } => None,
            Self::Retried { via, .. } => Some(&via.0),
            Self::SetAside { place, .. } => place.as_ref().map(|place| &place.0),
        }
    }

    pub(super) fn wait(&self) -> Wait {
        match *self {
            Self::Failed { asked_wait } => Wait { delay: asked_wait, least: None },
            Self::SetAside { .. } => Wait::NONE,
            Self::Done { wait, .. }
            | Self::Retried { wait, .. }
            | Self::Deferred { wait, .. }
            | Self::Requeued { wait, .. } => wait,
        }
    }

    pub(super) fn set_wait(&mut self, new: Wait) {
        match self {
            Self::Failed { asked_wait } => *asked_wait = new.least.or(new.delay),
            Self::SetAside { .. } => {}
            Self::Done { wait, .. }
            | Self::Retried { wait, .. }
            | Self::Deferred { wait, .. }
            | Self::Requeued { wait, .. } => *wait = new,
        }
    }

    pub(super) fn with_destination(self, to: Option<Destination>) -> Self {
        match (&self, to) {
            (&Self::Done { wait, .. }, pass_to) => Self::Done { pass_to, wait },
            (&Self::Deferred { wait, .. }, via) => Self::Deferred { via, wait },
            (&Self::Requeued { wait, .. }, via) => Self::Requeued { via, wait },
            (Self::SetAside { .. }, Some(to)) if to.leads_back() => self,
            (&Self::SetAside { cause, asked_wait, .. }, to) => {
                Self::SetAside { cause, place: to.map(Place), asked_wait }
            }
            (_, None) => Self::Failed { asked_wait: self.asked_wait() },
            (_, Some(to)) if to.leads_back() => {
                Self::Retried { via: WayBack(to), wait: self.wait() }
            }
            (_, Some(to)) => Self::SetAside {
                cause: Cause::GivenUp,
                place: Some(Place(to)),
                asked_wait: self.asked_wait(),
            },
        }
    }

    /// Of all that was decided for the old verdict, only a wait that the handler asked for stays.
    pub(super) fn with_verdict(self, verdict: Verdict) -> Self {
        let asked_wait = self.asked_wait();
        match verdict {
            _ if verdict == self.verdict() => self,
            Verdict::Ack => Self::DONE,
            Verdict::Retry => Self::Failed { asked_wait },
            Verdict::Defer => {
                Self::Deferred { via: None, wait: Wait { delay: asked_wait, least: None } }
            }
            Verdict::Requeue => Self::Requeued { via: None, wait: Wait::NONE },
            Verdict::Reject => self.set_aside(Cause::Rejected),
            Verdict::Park => self.set_aside(Cause::Unreadable),
        }
    }

    /// A dead letter keeps its place, whatever becomes its cause.
    pub(super) fn set_aside(self, cause: Cause) -> Self {
        let is_parked = |cause| cause == Cause::Unreadable;
        let asked_wait = self.wait_of_one_set_aside().or(self.asked_wait());
        let place = match self {
            Self::SetAside { cause: old, place, .. } if is_parked(old) == is_parked(cause) => place,
            _ => None,
        };
        Self::SetAside { cause, place, asked_wait }
    }

    pub(super) fn wait_of_one_set_aside(&self) -> Option<Duration> {
        if let Self::SetAside { asked_wait, .. } = self { *asked_wait } else { None }
    }

    /// A layer that gives a message its way back turns the handler's wait into the least wait, and may
    /// set a delay of its own.
    fn asked_wait(&self) -> Option<Duration> {
        match self {
            Self::Done { .. } => None,
            _ if self.destination().is_some() => self.wait().least,
            _ => self.wait().delay,
        }
    }
}
