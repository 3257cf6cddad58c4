//! Whether the consumer is subscribed, and whether the first delivery in line may start.
//!
//! Invariants:
//! - It subscribes only when it is stopped, and cancels only when it is not.
//! - A stopped consumer keeps one delivery waiting at most. Its service may be in line for a permit
//!   of a shared limit, and that delivery is what will use the permit.
//! - A suspect starts only when no other handler runs, and nothing starts beside it, unless one of
//!   the two has outlasted [`PATIENCE`].
//! - It never waits without a deadline, unless an event that it is told of will end the wait.

use std::time::Duration;

use tokio::time::Instant;

use super::suspects::Suspicion;

/// How long a suspect waits for other handlers, and they for it. Either may never return.
const PATIENCE: Duration = Duration::from_secs(30);

/// Names a delivery across channels, each of which counts its tags from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) session: u64,
    pub(crate) tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Subscribing { prefetch: u16 },
    Open { prefetch: u16 },
    Cancelling(Why),
    Stopped(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Why {
    NewChannel,
    /// The service stayed unready with no handler running.
    Unready,
    /// A prime suspect must be all that the consumer holds.
    Isolating,
    /// A prefetch is fixed when subscribing, so changing it takes a new subscription.
    Resizing,
    Draining,
}

/// How many deliveries to ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Window {
    Full,
    /// One at a time, from a pause until the first ack after it.
    Narrow,
}

/// What stands between the first delivery in line and its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Gate {
    Unchecked,
    /// It is a suspect, and other work has yet to end.
    AwaitingQuiet {
        since: Instant,
    },
    /// Only the service does. `idle_since` is set while that is unready with no handler running.
    AwaitingService {
        idle_since: Option<Instant>,
    },
    /// Another delivery runs, and must run alone.
    Behind {
        ticket: Ticket,
        since: Instant,
    },
}

/// What the consumer holds at this moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holdings {
    /// The first delivery in line, if its channel is alive.
    pub(crate) first: Option<First>,
    pub(crate) waiting: usize,
    pub(crate) running: usize,
    /// The deliveries of this channel that are waiting, running or being forwarded.
    pub(crate) unsettled: usize,
    pub(crate) is_ordered: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct First {
    pub(crate) suspicion: Suspicion,
    /// Whether one more return would bring it nearer to being a suspect.
    pub(crate) goes_back_by_copy: bool,
    /// Whether the acks before it may still be unwritten, so that a crash would undo them.
    pub(crate) follows_unwritten_acks: bool,
}

/// What the consumer does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Subscribe {
        prefetch: u16,
    },
    Cancel,
    /// Hand back, unrun, every waiting delivery after the first `keep`.
    HandBack {
        keep: usize,
    },
    /// Ask the service whether it is ready, and report [`Intake::started`] or [`Intake::unready`].
    Offer,
    /// Nothing, until an event or this time.
    Wait(Option<Instant>),
}

/// It outlives channels, as the handlers do.
#[derive(Debug)]
pub(crate) struct Intake {
    prefetch: u16,
    pause_after: Duration,
    phase: Phase,
    window: Window,
    gate: Gate,
}

impl Intake {
    pub(crate) fn new(prefetch: u16, pause_after: Duration) -> Self {
        Self {
            prefetch,
            pause_after,
            phase: Phase::Stopped(Why::NewChannel),
            window: Window::Full,
            gate: Gate::Unchecked,
        }
    }

    /// Not for use in the drain.
    pub(crate) fn next(&mut self, holdings: &Holdings, now: Instant) -> Step {
        match self.phase {
            Phase::Stopped(_) if holdings.waiting > 1 => return Step::HandBack { keep: 1 },
            Phase::Open { prefetch } if prefetch != self.wanted_prefetch() => {
                return self.stop(Why::Resizing);
            }
            _ => {}
        }
        if let Gate::Behind { since, .. } = self.gate {
            if now < since + PATIENCE {
                return Step::Wait(Some(since + PATIENCE));
            }
            self.gate = Gate::AwaitingService { idle_since: None };
        }
        match holdings.first {
            Some(first) if first.suspicion == Suspicion::PrimeSuspect && self.is_subscribed() => {
                self.stop(Why::Isolating)
            }
            Some(first) => self.admit(first, holdings, now),
            None => self.subscribe_if_clear(holdings),
        }
    }

    fn admit(&mut self, first: First, holdings: &Holdings, now: Instant) -> Step {
        let since = match self.gate {
            _ if first.suspicion == Suspicion::None => return Step::Offer,
            Gate::AwaitingService { .. } => return Step::Offer,
            Gate::AwaitingQuiet { since } => since,
            Gate::Unchecked | Gate::Behind { .. } => now,
        };
        let holds_nothing_else = self.is_stopped() && holdings.unsettled == 1;
        let is_quiet = holdings.running == 0
            && !first.follows_unwritten_acks
            && (first.suspicion == Suspicion::Suspect || holds_nothing_else);
        if is_quiet || now >= since + PATIENCE {
            return Step::Offer;
        }
        self.gate = Gate::AwaitingQuiet { since };
        Step::Wait(Some(since + PATIENCE))
    }

    fn subscribe_if_clear(&mut self, holdings: &Holdings) -> Step {
        // A new subscription has a window of its own, on top of all that the channel still holds.
        let has_room = holdings.waiting == 0 && holdings.unsettled < self.prefetch.into();
        if !self.is_stopped() || !has_room {
            return Step::Wait(None);
        }
        let prefetch = self.wanted_prefetch();
        self.phase = Phase::Subscribing { prefetch };
        self.gate = Gate::Unchecked;
        Step::Subscribe { prefetch }
    }

    /// The service was ready for the first delivery, which now runs.
    pub(crate) fn started(&mut self, ticket: Ticket, suspicion: Suspicion, now: Instant) {
        // What runs while it is stopped decides whether it is worth subscribing again.
        let runs_alone = suspicion != Suspicion::None || self.is_stopped();
        self.gate = if runs_alone { Gate::Behind { ticket, since: now } } else { Gate::Unchecked };
    }

    /// The service was not ready for the first delivery. Never gives [`Step::Offer`].
    pub(crate) fn unready(&mut self, holdings: &Holdings, now: Instant) -> Step {
        // A service whose handlers are running is only busy. A pause would break an ordered one's order.
        let is_idle = holdings.running == 0 && !holdings.is_ordered;
        let idle_since = match self.gate {
            Gate::AwaitingService { idle_since: Some(since) } => since,
            _ => now,
        };
        self.gate = Gate::AwaitingService { idle_since: is_idle.then_some(idle_since) };
        match idle_since.checked_add(self.pause_after).filter(|_| is_idle) {
            Some(pause_at) if now >= pause_at => {}
            later_or_never => return Step::Wait(later_or_never),
        }

        self.window = Window::Narrow;
        let step = self.stop(Why::Unready);
        // Over a long pause, consumer timeouts would add to the count of the one delivery that is kept.
        if self.is_stopped() && holdings.first.is_some_and(|first| first.goes_back_by_copy) {
            return Step::HandBack { keep: 0 };
        }
        step
    }

    pub(crate) fn finished(&mut self, ticket: Ticket, succeeded: bool) {
        if matches!(self.gate, Gate::Behind { ticket: alone, .. } if alone == ticket) {
            self.gate = Gate::Unchecked;
        }
        // The delivery that was kept through a pause does not count: it may be all that can succeed.
        if succeeded && matches!(self.phase, Phase::Open { .. }) {
            self.window = Window::Full;
        }
    }

    pub(crate) fn subscribed(&mut self) {
        if let Phase::Subscribing { prefetch } = self.phase {
            self.phase = Phase::Open { prefetch };
        }
    }

    pub(crate) fn cancelled(&mut self) {
        if let Phase::Cancelling(why) = self.phase {
            self.phase = Phase::Stopped(why);
        }
    }

    pub(crate) fn new_channel(&mut self) {
        self.phase = Phase::Stopped(Why::NewChannel);
    }

    /// An ordered consumer stays subscribed, or the next single active consumer would overtake what
    /// this one still holds.
    pub(crate) fn drain(&mut self, is_ordered: bool) -> Step {
        if is_ordered { Step::Wait(None) } else { self.stop(Why::Draining) }
    }

    pub(crate) fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Cancelling(Why::Unready) | Phase::Stopped(Why::Unready))
    }

    pub(crate) fn is_cancelling(&self) -> bool {
        matches!(self.phase, Phase::Cancelling(_))
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    fn is_subscribed(&self) -> bool {
        matches!(self.phase, Phase::Subscribing { .. } | Phase::Open { .. })
    }

    fn wanted_prefetch(&self) -> u16 {
        match self.window {
            Window::Full => self.prefetch,
            Window::Narrow => 1,
        }
    }

    /// If it is stopping or stopped already, only the reason changes.
    fn stop(&mut self, why: Why) -> Step {
        let step = if self.is_subscribed() { Step::Cancel } else { Step::Wait(None) };
        self.phase = if self.is_stopped() { Phase::Stopped(why) } else { Phase::Cancelling(why) };
        step
    }
}

#[cfg(test)]
#[path = "intake_tests.rs"]
mod tests;
