//! Whether the consumer is subscribed, and whether the first delivery in line may start.
//!
//! Invariants:
//! - It cancels only to pause or to drain, and subscribes only with no cancel or subscribe unanswered.
//! - A paused consumer keeps one delivery waiting, beside those that may not go back. Its service may
//!   be in line for a permit of a shared limit, and that delivery is what will use the permit.
//! - No more handlers run than the prefetch, those of lost channels included.
//! - A suspect starts only when no other handler runs, and nothing starts beside it, unless one of
//!   the two has outlasted [`PATIENCE`].
//! - It never waits without a deadline, unless an event that it is told of will end the wait.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    holdings::{Holdings, MOST_STUCK_WITHOUT_A_SLOT},
    line::{Selection, Waiter},
    replacements::ACKS_ARRIVE,
    window::Window,
};

/// How long a suspect waits for other handlers, and they for it. Either may never return.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a message that has come back waits before it starts. It may crash the process again, and
/// other consumers there need this time to replace what they have had back.
const BREATHING_TIME: Duration = Duration::from_millis(250);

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
    ByUser,
    /// The service stayed unready with no handler running.
    Unready,
    Draining,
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
    /// The same, and it has been so for long enough to call it a pause.
    Paused,
    /// Another delivery runs, and must run alone.
    Behind {
        ticket: Ticket,
        since: Instant,
    },
}

/// Why a consumer starts nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    Unready,
    ByUser,
}

/// What the consumer does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Subscribe {
        prefetch: u16,
    },
    Cancel,
    /// Close the channel, which alone stops what the broker is still sending, and come back with this prefetch.
    StartOver {
        prefetch: u16,
    },
    /// Hand these back, unrun.
    HandBack(Selection),
    /// Ask the service whether it is ready, and report [`Intake::started`] or [`Intake::unready`].
    Offer,
    /// Nothing, until an event or this time.
    Wait(Option<Instant>),
}

/// It outlives channels, as the handlers do.
#[derive(Debug)]
pub(crate) struct Intake {
    pause_after: Duration,
    /// How long a delivery may wait in line.
    longest_wait: Duration,
    phase: Phase,
    window: Window,
    gate: Gate,
    is_paused_by_user: bool,
    /// What goes back once the subscription has been narrowed.
    surplus: Option<Selection>,
}

impl Intake {
    pub(crate) fn new(prefetch: u16, pause_after: Duration, longest_wait: Duration) -> Self {
        Self {
            pause_after,
            longest_wait,
            phase: Phase::Stopped(Why::NewChannel),
            window: Window::new(prefetch),
            gate: Gate::Unchecked,
            is_paused_by_user: false,
            surplus: None,
        }
    }

    pub(crate) fn set_prefetch(&mut self, prefetch: u16) {
        self.window.set_full(prefetch);
    }

    pub(crate) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused_by_user = is_paused;
    }

    /// Not for use in the drain.
    pub(crate) fn next(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        match self.gate {
            Gate::Behind { since, .. } if now >= since + PATIENCE => {
                self.gate = Gate::AwaitingService { idle_since: None };
            }
            Gate::Behind { .. } if holdings.running == 0 => self.gate = Gate::Unchecked,
            _ => {}
        }
        if let Some(step) = self.shed(holdings) {
            return step;
        }
        let step = match self.phase {
            _ if self.is_paused_by_user => Some(self.stay_paused(holdings, now)),
            Phase::Open { prefetch } => self.adjust_subscription(prefetch, holdings, now),
            Phase::Stopped(why) => self.clear_and_subscribe(why, holdings, now),
            Phase::Subscribing { .. } | Phase::Cancelling(_) => None,
        };
        let step = step.unwrap_or_else(|| self.admit(holdings, now));
        self.waking_when_overdue(step, holdings, now)
    }

    /// Lets go of what must not stay, in a pause too.
    fn shed(&mut self, holdings: &Holdings<'_>) -> Option<Step> {
        if let Some(surplus) = self.surplus.take() {
            return Some(Step::HandBack(surplus));
        }
        let suspects = holdings.line.suspects().and(holdings.replacements.suspects());
        // A lower prefetch would reorder what a quorum queue has had back.
        if let (Phase::Open { prefetch }, false) = (self.phase, holdings.is_ordered)
            && let Some(prefetch) = self.window.narrow_for_size(suspects, prefetch)
        {
            return Some(Step::StartOver { prefetch });
        }
        holdings.worn().map(Step::HandBack)
    }

    /// Once it is stopped it stays so, unless its queue would expire. An ordered consumer thus
    /// meets the consumer timeout only once, however long the pause.
    fn stay_paused(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        if !matches!(self.gate, Gate::Behind { .. }) {
            self.gate = Gate::Unchecked;
        }
        let surplus = match self.phase {
            Phase::Stopped(_) if holdings.queue_expires => return self.subscribe(),
            // It has learnt only since its cancel that it is ordered.
            Phase::Stopped(_) if holdings.is_ordered => None,
            Phase::Stopped(_) => {
                Some(Selection::ArrivedBy(now)).filter(|&all| holdings.line.has(all))
            }
            Phase::Cancelling(_) => None,
            Phase::Subscribing { .. } | Phase::Open { .. } if holdings.may_cancel() => {
                return self.stop(Why::ByUser);
            }
            Phase::Subscribing { .. } | Phase::Open { .. } => self.overdue(holdings, now),
        };
        surplus.map_or(Step::Wait(None), Step::HandBack)
    }

    fn adjust_subscription(
        &mut self,
        prefetch: u16,
        holdings: &Holdings<'_>,
        now: Instant,
    ) -> Option<Step> {
        if holdings.keeps_order() {
            return None;
        }
        if self.overdue(holdings, now).is_some() {
            self.window.narrow_for_time(holdings.running);
            self.surplus = Some(Selection::ArrivedBy(now));
            return Some(self.subscribe());
        }
        // Only a new subscription has another prefetch, or a window that is free of stuck messages.
        // That window comes on top of all that the channel holds.
        let wanted = self.window.prefetch();
        let can_free_slots =
            holdings.stuck_in_window > 0 && holdings.stuck <= MOST_STUCK_WITHOUT_A_SLOT;
        let has_room = holdings.taking_slots() <= prefetch.max(wanted).into();
        ((can_free_slots || prefetch != wanted) && has_room).then(|| self.subscribe())
    }

    fn subscribe(&mut self) -> Step {
        let prefetch = self.window.prefetch();
        self.phase = Phase::Subscribing { prefetch };
        Step::Subscribe { prefetch }
    }

    fn clear_and_subscribe(
        &mut self,
        why: Why,
        holdings: &Holdings<'_>,
        now: Instant,
    ) -> Option<Step> {
        let surplus = Some(Selection::BehindTheFirst)
            .filter(|&surplus| why == Why::Unready && holdings.line.has(surplus));
        if let Some(selection) = surplus.or_else(|| self.overdue(holdings, now)) {
            return Some(Step::HandBack(selection));
        }

        // A stuck message may run in place again and again, so no pause waits for the end of its run.
        let awaits_a_run = matches!(self.gate, Gate::Behind { .. })
            && (holdings.stuck == 0 || holdings.taking_slots() > 0);
        let is_still_paused = why == Why::Unready && (holdings.line.len() > 0 || awaits_a_run);
        // A new subscription's window comes on top of what the channel holds. Were more than one window handed
        // back, a quorum queue would put the surplus in front at the next return.
        let has_room = match holdings.is_ordered {
            true => holdings.unsettled == 0,
            false => holdings.taking_slots() < self.window.full().into(),
        };
        if is_still_paused || !has_room {
            return None;
        }
        if self.gate == Gate::Paused {
            self.gate = Gate::Unchecked;
        }
        Some(self.subscribe())
    }

    /// A hand-back would break the order, so where that is kept no delivery is ever overdue.
    fn overdue_at(&self, holdings: &Holdings<'_>) -> Option<Instant> {
        let oldest = holdings.line.oldest_arrival().filter(|_| !holdings.keeps_order())?;
        oldest.checked_add(self.longest_wait)
    }

    fn overdue(&self, holdings: &Holdings<'_>, now: Instant) -> Option<Selection> {
        let overdue_at = self.overdue_at(holdings)?;
        (now >= overdue_at).then(|| Selection::ArrivedBy(now - self.longest_wait))
    }

    fn waking_when_overdue(&self, step: Step, holdings: &Holdings<'_>, now: Instant) -> Step {
        let Step::Wait(until) = step else { return step };
        let overdue_at = self.overdue_at(holdings).filter(|&at| at > now);
        Step::Wait(until.into_iter().chain(overdue_at).min())
    }

    fn admit(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        if let Gate::Behind { since, .. } = self.gate {
            return Step::Wait(Some(since + PATIENCE));
        }
        if let Some(until) = holdings.replacements.hold_starts_until(now) {
            return Step::Wait(Some(until));
        }
        // Two subscriptions' deliveries can be here at once, and the prefetch also limits the work.
        let at_work = (holdings.unsettled - holdings.line.len()).saturating_sub(holdings.stuck)
            + holdings.orphans;
        match holdings.first.filter(|_| at_work < self.window.full().into()) {
            Some(first) if first.has_returned && now < first.arrived + BREATHING_TIME => {
                Step::Wait(Some(first.arrived + BREATHING_TIME))
            }
            Some(first) if first.is_suspect => self.admit_suspect(holdings, now),
            Some(_) => Step::Offer,
            None => Step::Wait(None),
        }
    }

    fn admit_suspect(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        let since = match self.gate {
            Gate::AwaitingService { .. } | Gate::Paused => return Step::Offer,
            Gate::AwaitingQuiet { since } => since,
            Gate::Unchecked | Gate::Behind { .. } => now,
        };
        // If the suspect before it came back after a crash, that one would get the blame.
        let acks_arrive =
            holdings.last_return_settled.map(|at| at + ACKS_ARRIVE).filter(|&at| now < at);
        let is_quiet =
            holdings.running == 0 && !holdings.has_unwritten_acks && acks_arrive.is_none();
        if is_quiet || now >= since + PATIENCE {
            return Step::Offer;
        }
        self.gate = Gate::AwaitingQuiet { since };
        Step::Wait(Some(acks_arrive.unwrap_or(since + PATIENCE)))
    }

    /// The service was ready for the first delivery, which now runs.
    pub(crate) fn started(&mut self, ticket: Ticket, waiter: &Waiter, now: Instant) {
        // What runs during a pause decides whether it is worth subscribing again.
        let runs_alone = waiter.is_suspect || self.phase == Phase::Stopped(Why::Unready);
        self.gate = if runs_alone { Gate::Behind { ticket, since: now } } else { Gate::Unchecked };
        self.window.started(waiter.body_size, now - waiter.arrived, self.longest_wait);
    }

    /// The service was not ready for the first delivery. Never gives [`Step::Offer`].
    pub(crate) fn unready(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        let step = self.pause_if_due(holdings, now);
        self.waking_when_overdue(step, holdings, now)
    }

    fn pause_if_due(&mut self, holdings: &Holdings<'_>, now: Instant) -> Step {
        // A service whose handlers are running is only busy. A pause would break an ordered one's order.
        let is_idle = holdings.running == 0 && !holdings.is_ordered;
        let idle_since = match self.gate {
            Gate::Paused => return Step::Wait(None),
            Gate::AwaitingService { idle_since: Some(since) } => since,
            _ => now,
        };
        self.gate = Gate::AwaitingService { idle_since: is_idle.then_some(idle_since) };
        match idle_since.checked_add(self.pause_after).filter(|_| is_idle) {
            Some(pause_at) if now >= pause_at => {}
            later_or_never => return Step::Wait(later_or_never),
        }

        self.gate = Gate::Paused;
        if !holdings.may_cancel() {
            return Step::Wait(None);
        }
        self.window.set_probing(true);
        match self.stop(Why::Unready) {
            // It was stopped for another reason, and now has deliveries to hand back.
            Step::Wait(_) if self.is_stopped() => Step::HandBack(Selection::BehindTheFirst),
            step => step,
        }
    }

    pub(crate) fn finished(&mut self, ticket: Ticket, succeeded: bool) {
        if matches!(self.gate, Gate::Behind { ticket: alone, .. } if alone == ticket) {
            self.gate = Gate::Unchecked;
        }
        // The delivery that was kept through a pause does not count: it may be all that can succeed.
        if succeeded && matches!(self.phase, Phase::Open { .. }) {
            self.window.set_probing(false);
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
        self.surplus = None;
    }

    /// One that keeps order stays subscribed, or the next single active consumer would overtake what
    /// this one still holds.
    pub(crate) fn drain(&mut self, keeps_order: bool) -> Step {
        if keeps_order { Step::Wait(None) } else { self.stop(Why::Draining) }
    }

    pub(crate) fn pause(&self) -> Option<Pause> {
        let is_unready = self.gate == Gate::Paused
            || matches!(self.phase, Phase::Cancelling(Why::Unready) | Phase::Stopped(Why::Unready));
        if self.is_paused_by_user {
            Some(Pause::ByUser)
        } else {
            is_unready.then_some(Pause::Unready)
        }
    }

    /// Whether stuck forwards hold every slot, so that no other message can come.
    pub(crate) fn is_stalled(&self, holdings: &Holdings<'_>) -> bool {
        match self.phase {
            Phase::Open { prefetch } => holdings.stuck_in_window >= prefetch.into(),
            _ => holdings.stuck >= MOST_STUCK_WITHOUT_A_SLOT + usize::from(self.window.full()),
        }
    }

    pub(crate) fn is_cancelling(&self) -> bool {
        matches!(self.phase, Phase::Cancelling(_))
    }

    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped(_))
    }

    /// If it is stopping or stopped already, only the reason changes.
    fn stop(&mut self, why: Why) -> Step {
        let is_subscribed = matches!(self.phase, Phase::Subscribing { .. } | Phase::Open { .. });
        self.phase = if self.is_stopped() { Phase::Stopped(why) } else { Phase::Cancelling(why) };
        if is_subscribed { Step::Cancel } else { Step::Wait(None) }
    }
}

#[cfg(test)]
#[path = "intake_tests.rs"]
mod tests;
