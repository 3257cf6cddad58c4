use std::{collections::HashMap, time::Duration};

use tower::BoxError;

use super::early::{not_before, standard_rung};
use crate::{
    Destination, HeaderValue, Message, Outcome, Outgoing, Verdict,
    format::{limits::LONG_WAIT, names},
};

const DEFER_PAUSE: Duration = Duration::from_millis(100);

/// What to do about an outcome: [wait](Self::wait), [publish](Self::publishes), and
/// [then](Self::then) settle. Every outcome has a plan, so a bare handler is safe.
///
/// ```
/// # use tower_rabbitmq_layers::{Destination, Message, Outcome, settle::{Plan, Then}};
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
    /// The outcome's publishes and then the [notices](Message::notify_if_set_aside), if there are
    /// any. They stay out of the outcome, which a layer may take back and change.
    with_notices: Option<Vec<Outgoing>>,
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

    /// The plan for `outcome`, which is the stack's answer to `message`. It does no I/O.
    pub fn of(outcome: Outcome, message: &Message) -> Self {
        let mut outcome = outcome.screened(message);
        if !publishes_of(&outcome).is_empty() {
            let publishes = std::mem::take(outcome.publishes_mut());
            *outcome.publishes_mut() = with_derived_ids(publishes, outcome.verdict(), message);
        }
        let (then, wait) = match (Purpose::of(&outcome), outcome.verdict()) {
            (Some(purpose), _) => return Self::republishing(outcome, purpose, message),
            (None, Verdict::Ack) => (Then::Ack, Duration::ZERO),
            (None, _) if message.redelivered() => (Then::HandBack, Self::REQUEUE_PAUSE),
            (None, _) => (Then::HandBack, Duration::ZERO),
        };
        Self { outcome, wait, long_wait: None, then, is_early: false, with_notices: None }
    }

    fn republishing(outcome: Outcome, purpose: Purpose, message: &Message) -> Self {
        let destination = outcome.destination().cloned().unwrap_or(purpose.default_destination());
        let is_deferred_here = purpose == Purpose::Defer && destination == Destination::Source;
        let delay = match outcome.delay() {
            // The delay was for a retry that will not happen.
            _ if matches!(purpose, Purpose::DeadLetter | Purpose::Reject) => Duration::ZERO,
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

        let mut header_edits = counts(purpose, &destination, message);
        header_edits
            .extend(long_wait.into_iter().flat_map(|wait| not_before(wait, &destination, message)));
        header_edits
            .extend(outcome.header_edits().map(|(name, value)| (name.to_owned(), value.cloned())));
        let then = Then::Republish(Republish { destination, purpose, header_edits });
        let with_notices = purpose.sets_aside().then(|| with_notices(&outcome, message)).flatten();
        Self { outcome, wait, long_wait, then, is_early: false, with_notices }
    }

    /// Sends a message on unchanged, after `wait`.
    pub(super) fn unchanged(destination: Destination, wait: Duration) -> Self {
        let copy = Republish { destination, purpose: Purpose::Defer, header_edits: Vec::new() };
        let then = Then::Republish(copy);
        Self {
            outcome: Outcome::defer(),
            wait,
            long_wait: None,
            then,
            is_early: true,
            with_notices: None,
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

    /// Ends the [wait](Self::wait) after `waited`, and has the copy carry what is left of it. False,
    /// and nothing changes, unless the handler or a layer asked for that very wait.
    pub fn pass_wait_on(&mut self, waited: Duration, message: &Message) -> bool {
        let deferral = self.outcome.delay().filter(|_| self.outcome.verdict() == Verdict::Defer);
        let (
            Some(asked),
            Then::Republish(copy @ Republish { destination: Destination::Source, .. }),
        ) = (self.outcome.least_wait().or(deferral), &mut self.then)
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
        self.with_notices.as_deref().unwrap_or_else(|| publishes_of(&self.outcome))
    }

    /// The last step.
    pub fn then(&self) -> &Then {
        &self.then
    }

    /// The outcome that it was made of.
    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// Gives the outcome back, for a layer that only wanted to look.
    pub fn into_outcome(self) -> Outcome {
        self.outcome
    }

    /// If all that the plan does is to bring the message back to its queue, how long that takes. A
    /// layer can wait so long and run the message again itself.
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
    /// The work's own, or its panic. The delivery must not be acked then: [fall back](Self::fall_back).
    pub async fn before_ack(&self) -> Result<(), BoxError> {
        match self.outcome.verdict() {
            Verdict::Ack => self.outcome.work_before_ack().await,
            _ => Ok(()),
        }
    }

    /// The plan for when an ack has turned into `failure`, after the layers have
    /// [had their say](Outcome::on_fallback).
    pub fn fall_back(&self, failure: Outcome, message: &Message) -> Self {
        Self::of(self.outcome.fall_back(failure, message), message)
    }
}

fn publishes_of(outcome: &Outcome) -> &[Outgoing] {
    let is_last_run =
        matches!(outcome.verdict(), Verdict::Ack | Verdict::Park) || outcome.is_dead_letter();
    if is_last_run { outcome.publishes() } else { &[] }
}

fn with_notices(failure: &Outcome, message: &Message) -> Option<Vec<Outgoing>> {
    let notices = Some(message.notices_of(failure)).filter(|notices| !notices.is_empty())?;
    let publishes = [failure.publishes(), &notices].concat();
    Some(with_derived_ids(publishes, failure.verdict(), message))
}

fn with_derived_ids(
    publishes: Vec<Outgoing>,
    verdict: Verdict,
    message: &Message,
) -> Vec<Outgoing> {
    // A dead letter may be replayed and succeed, and what it publishes then is another message.
    let end = match verdict {
        Verdict::Ack => "done".to_owned(),
        _ => format!("failed after {} replays", message.envelope().replay_count()),
    };
    // Counted by route, so that a run which also publishes elsewhere gives the same ids.
    let mut counts: HashMap<(String, String), usize> = HashMap::new();
    let derive = |outgoing: Outgoing| {
        let route = (outgoing.exchange().to_owned(), outgoing.routing_key().to_owned());
        let count = counts.entry(route).or_default();
        let place = format!("{count} {end}");
        *count += 1;
        outgoing.derived_from(message, &place)
    };
    publishes.into_iter().map(derive).collect()
}

/// The edits that keep the copy's attempt and its record of waiting true.
fn counts(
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
