use std::time::Duration;

use tower::BoxError;

use super::{
    conclusion::after_failed_commit,
    early::{detour, not_before, standard_rung},
};
use crate::{
    Destination, HeaderValue, Message, Outcome, Outgoing, Verdict,
    format::{limits::LONG_WAIT, names},
    hooks,
};

const DEFER_PAUSE: Duration = Duration::from_millis(100);

/// What to do about an outcome: [wait](Self::wait), [publish](Self::publishes), and
/// [then](Self::then) settle. Every outcome has a plan, so a bare handler is safe.
///
/// ```
/// # use tower_rabbitmq_layers::{Destination, Message, Outcome, driver::{Plan, Then}};
/// let plan = Plan::of(Outcome::reject("no stock"), &Message::builder().build());
/// assert!(matches!(plan.then(), Then::Republish(copy) if copy.destination == Destination::DeadLetter));
/// ```
#[derive(Debug)]
#[must_use]
pub struct Plan {
    outcome: Outcome,
    wait: Duration,
    /// A wait that the copy makes after it is published, on its rung or by its headers.
    long_wait: Option<Duration>,
    then: Then,
    is_early: bool,
}

/// The last step of a [`Plan`]. There is no way to drop a message but to ack it.
#[derive(Clone, Debug, PartialEq)]
pub enum Then {
    /// Ack the delivery.
    Ack,
    /// Give the delivery back to its queue, untouched.
    HandBack,
    /// Publish a copy of the delivery as it arrived, and ack once that is confirmed.
    Republish(Republish),
}

/// The copy that a [`Plan`] asks for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Republish {
    /// Where it goes.
    pub destination: Destination,
    /// Why it is made.
    pub purpose: Purpose,
    /// The headers to set (`Some`) or remove (`None`), in order.
    pub header_edits: Vec<(String, Option<HeaderValue>)>,
}

/// Why a message is [republished](Republish).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// It succeeded, and was given a destination.
    PassOn,
    /// It failed, and comes back at the next attempt.
    Retry,
    /// It did not run, and keeps its attempt.
    Defer,
    /// It is handed back as a fresh copy.
    Requeue,
    /// It is out of attempts, or its error is fatal.
    DeadLetter,
    /// The handler rejected it.
    Reject,
    /// It cannot be read.
    Park,
}

impl Purpose {
    /// Whether the copy waits for a person, with the reason in a header.
    pub fn sets_aside(self) -> bool {
        matches!(self, Self::DeadLetter | Self::Reject | Self::Park)
    }

    /// `None` for an outcome that makes no copy.
    fn of(outcome: &Outcome) -> Option<Self> {
        match outcome.verdict() {
            Verdict::Ack => outcome.destination().map(|_| Self::PassOn),
            Verdict::Requeue => outcome.destination().map(|_| Self::Requeue),
            Verdict::Defer => Some(Self::Defer),
            Verdict::Park => Some(Self::Park),
            Verdict::Reject if !outcome.is_fatal() => Some(Self::Reject),
            Verdict::Retry if !outcome.is_dead_letter() => Some(Self::Retry),
            Verdict::Reject | Verdict::Retry => Some(Self::DeadLetter),
        }
    }

    fn default_destination(self) -> Destination {
        match self {
            Self::DeadLetter | Self::Reject => Destination::DeadLetter,
            Self::Park => Destination::Parked,
            _ => Destination::Source,
        }
    }
}

impl Plan {
    /// The pause before a requeue that may well be followed by another, which keeps it from spinning.
    pub const REQUEUE_PAUSE: Duration = Duration::from_secs(1);

    /// The plan for `outcome`, which is the last word on `message`. It does no I/O, but it runs the
    /// [hooks](hooks::on_set_aside) of a message that is set aside, so make it once.
    pub fn of(outcome: Outcome, message: &Message) -> Self {
        let outcome =
            hooks::set_aside(outcome.screened(message), message).with_derived_ids(message);
        let (then, wait) = match (Purpose::of(&outcome), outcome.verdict()) {
            (Some(purpose), _) => return Self::republishing(outcome, purpose, message),
            (None, Verdict::Ack) => (Then::Ack, Duration::ZERO),
            (None, _) if message.redelivered() => (Then::HandBack, Self::REQUEUE_PAUSE),
            (None, _) => (Then::HandBack, Duration::ZERO),
        };
        Self { outcome, wait, long_wait: None, then, is_early: false }
    }

    fn republishing(outcome: Outcome, purpose: Purpose, message: &Message) -> Self {
        let destination = outcome.destination().cloned().unwrap_or(purpose.default_destination());
        let is_deferred_here = purpose == Purpose::Defer && destination == Destination::Source;
        let delay = match outcome.delay() {
            None if is_deferred_here => message.backed_off(DEFER_PAUSE),
            delay => delay.unwrap_or_default(),
        };
        let least_wait = outcome.least_wait().or(is_deferred_here.then_some(delay));
        let (destination, wait, long_wait) = match (destination, least_wait) {
            (rung @ Destination::Rung(_), Some(least)) => (rung, delay, Some(least)),
            (Destination::Source, Some(least)) if least >= LONG_WAIT => {
                (Destination::Rung(standard_rung(least)), Duration::ZERO, Some(least))
            }
            (Destination::Source, Some(least)) => (Destination::Source, delay.max(least), None),
            (destination, _) => (destination, delay, None),
        };

        let mut header_edits = counter_edits(purpose, &destination, message);
        header_edits
            .extend(long_wait.into_iter().flat_map(|wait| not_before(wait, &destination, message)));
        header_edits
            .extend(outcome.header_edits().map(|(name, value)| (name.to_owned(), value.cloned())));
        let then = Then::Republish(Republish { destination, purpose, header_edits });
        Self { outcome, wait, long_wait, then, is_early: false }
    }

    /// The plan for a message that has arrived before its [least wait](crate::Outcome::with_least_wait)
    /// is over, and so must not go to the stack. `None` for any other message.
    ///
    /// Where too little of the wait is left for a rung, the plan holds the delivery, for
    /// `longest_hold` at most.
    pub fn if_early(message: &Message, longest_hold: Duration) -> Option<Self> {
        let (destination, wait) = detour(message, longest_hold)?;
        let copy = Republish { destination, purpose: Purpose::Defer, header_edits: Vec::new() };
        let then = Then::Republish(copy);
        Some(Self { outcome: Outcome::defer(), wait, long_wait: None, then, is_early: true })
    }

    /// The plan for an ack whose [work](Self::before_ack) has failed.
    pub fn after_failed_work(error: BoxError, message: &Message) -> Self {
        Self::of(after_failed_commit(error, message), message)
    }

    /// Whether there is nothing to do but the ack.
    pub fn is_plain_ack(&self) -> bool {
        self.then == Then::Ack && self.publishes().is_empty() && !self.outcome.has_work_before_ack()
    }

    /// Sends a failure to its usual place, and makes no copy of a success.
    pub fn forget_destination(&mut self) {
        match &mut self.then {
            Then::Republish(copy) if copy.purpose == Purpose::PassOn => self.then = Then::Ack,
            Then::Republish(copy) => copy.destination = copy.purpose.default_destination(),
            Then::Ack | Then::HandBack => {}
        }
    }

    /// How long to hold the delivery first. A drain may cut that short, and hand it back.
    pub fn wait(&self) -> Duration {
        self.wait
    }

    /// Whether it is for a message that [came early](Self::if_early), and so follows from headers
    /// that any publisher can set.
    pub fn is_early(&self) -> bool {
        self.is_early
    }

    /// The wait before the next run that the handler asked for. A policy's own backoff is none.
    pub fn asked_wait(&self) -> Option<Duration> {
        let deferral = self.outcome.delay().filter(|_| self.outcome.verdict() == Verdict::Defer);
        self.outcome.least_wait().or(deferral).or(self.outcome.wait_of_one_set_aside())
    }

    /// Ends the [wait](Self::wait) after `waited`, and has the copy carry what is left of it. False,
    /// and nothing changes, unless the handler or a layer asked for that very wait.
    pub fn pass_wait_on(&mut self, waited: Duration, message: &Message) -> bool {
        let (
            Some(asked),
            Then::Republish(copy @ Republish { destination: Destination::Source, .. }),
        ) = (self.asked_wait(), &mut self.then)
        else {
            return false;
        };
        copy.header_edits.extend(not_before(
            asked.saturating_sub(waited),
            &Destination::Source,
            message,
        ));
        self.wait = Duration::ZERO;
        true
    }

    /// The new messages to publish, in order, each once the one before is confirmed.
    pub fn publishes(&self) -> &[Outgoing] {
        let is_last_run = self.outcome.verdict() == Verdict::Ack || self.outcome.is_final();
        if is_last_run { self.outcome.publishes() } else { &[] }
    }

    /// The last step.
    pub fn then(&self) -> &Then {
        &self.then
    }

    /// The outcome that it was made of.
    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// How long the message waits before its next run, wherever that is.
    pub fn total_wait(&self) -> Duration {
        let on_a_rung = match self.then {
            Then::Republish(Republish { destination: Destination::Rung(delay), .. }) => Some(delay),
            _ => None,
        };
        on_a_rung.or(self.outcome.delay()).max(self.outcome.least_wait()).unwrap_or_default()
    }

    /// If all that the plan does is to bring the message back to its queue, how long that takes. A
    /// run in place waits so long instead.
    pub fn wait_in_place(&self) -> Option<Duration> {
        let on_the_way = match &self.then {
            _ if !self.publishes().is_empty() => return None,
            Then::HandBack => return Some(Self::REQUEUE_PAUSE),
            Then::Republish(Republish { destination: Destination::Source, .. }) => Duration::ZERO,
            Then::Republish(Republish { destination: Destination::Rung(delay), .. }) => *delay,
            Then::Ack | Then::Republish(_) => return None,
        };
        let wait = self.wait.saturating_add(on_the_way).max(self.long_wait.unwrap_or_default());
        // With no trip through the queue, nothing else keeps it from spinning.
        Some(if wait.is_zero() { DEFER_PAUSE } else { wait })
    }

    /// Makes `message` what would have come back through the queue, for a run in place.
    pub fn prepare_rerun(&self, message: &mut Message) {
        let mut attempt = message.envelope().attempt();
        if let Then::Republish(copy) = &self.then {
            for (name, value) in &copy.header_edits {
                let headers = &mut message.properties_mut().headers;
                match value {
                    Some(value) => headers.insert(name, value.clone()),
                    None => headers.remove(name),
                };
            }
            attempt = attempt.saturating_add((copy.purpose == Purpose::Retry).into());
        }
        message.rerun_as(attempt);
    }

    /// Whether the copy is to wait after it is published: on a rung, or by a time in its headers.
    pub fn waits_elsewhere(&self) -> bool {
        self.long_wait.is_some()
            || matches!(&self.then, Then::Republish(copy) if matches!(copy.destination, Destination::Rung(_)))
    }

    /// The plan for when the copy cannot [wait elsewhere](Self::waits_elsewhere): hold the delivery
    /// instead, for `longest_hold` at most, and send it to the back of its queue.
    pub fn wait_here(&mut self, message: &Message, longest_hold: Duration) {
        let Then::Republish(copy) = &mut self.then else { return };
        let wait = match std::mem::replace(&mut copy.destination, Destination::Source) {
            Destination::Rung(delay) => Some(delay),
            _ => self.long_wait,
        };
        self.wait = wait.unwrap_or_default().min(longest_hold);
        if let Some(long_wait) = self.long_wait.take() {
            copy.header_edits.extend(not_before(long_wait, &Destination::Source, message));
        }
    }

    /// Does the outcome's [work before the ack](Outcome::before_ack). Dropping the future drops that.
    ///
    /// # Errors
    /// The work's own, or its panic. The delivery must not be acked then, and needs [another plan](Self::after_failed_work).
    pub async fn before_ack(&self) -> Result<(), BoxError> {
        self.outcome.work_before_ack().await
    }
}

/// The edits that keep the copy's attempt and its record of waiting true.
fn counter_edits(
    purpose: Purpose,
    destination: &Destination,
    message: &Message,
) -> Vec<(String, Option<HeaderValue>)> {
    let comes_back = destination.leads_back();
    let outdated = names::OF_WAITING.into_iter().filter(|&name| match purpose {
        _ if !comes_back => true,
        Purpose::Requeue => false,
        _ => name != names::TIMEOUTS,
    });
    let count = match purpose {
        Purpose::Retry => Some((names::ATTEMPT, message.envelope().attempt())),
        Purpose::Defer if comes_back => Some((names::DEFERRALS, message.deferrals())),
        _ => None,
    };
    let next = |count: u32| i32::try_from(count.saturating_add(1)).unwrap_or(i32::MAX);
    outdated
        .filter(|name| message.properties().headers.contains_key(name))
        .map(|name| (name.to_owned(), None))
        .chain(count.map(|(name, count)| (name.to_owned(), Some(next(count).into()))))
        .collect()
}
