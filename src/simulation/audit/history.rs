//! What became of each copy and each delivery.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use tower_rabbitmq_layers::{
    Destination, Message, Outcome, PublishErrorKind, Verdict, format::names,
};

use crate::{
    simulation::event::{Ending, Worker},
    transport::memory::record::{GiveUpCause, delivery_number},
};

/// A place in the timeline. Many events have the same time, so the step is what orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    pub(crate) step: usize,
    pub(crate) at: Duration,
}

impl Moment {
    pub(crate) const NEVER: Self = Self { step: usize::MAX, at: Duration::MAX };
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) copies: BTreeMap<u64, StoredCopy>,
    /// By their numbers in the record, and so in order.
    pub(crate) publishes: BTreeMap<u64, Publish>,
    /// In the order in which they began.
    pub(crate) deliveries: Vec<Delivery>,
    /// By number, the index of each delivery's last round.
    pub(crate) last_rounds: BTreeMap<u64, usize>,
    /// By queue, when the application had paused its consumer.
    pub(crate) pauses: Vec<(String, Range<Moment>)>,
    /// When a consuming connection ended, or a fault ended a channel or a subscription.
    pub(crate) channel_faults: Vec<Duration>,
}

/// One sending of a message, by anyone.
pub(crate) struct Publish {
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) message: Message,
    pub(crate) is_mandatory: bool,
    pub(crate) sent: Moment,
    pub(crate) is_stored: bool,
    pub(crate) reply: Reply,
    pub(crate) replied: Moment,
}

/// A message in one queue.
pub(crate) struct StoredCopy {
    pub(crate) queue: String,
    pub(crate) message: Message,
    /// The index of the delivery that it was made from, before any rung passed it on.
    pub(crate) source: Option<usize>,
    pub(crate) is_acked: bool,
    pub(crate) given_up: Option<(GiveUpCause, Moment)>,
    pub(crate) is_dropped: bool,
}

impl StoredCopy {
    pub(crate) fn is_queued(&self) -> bool {
        !self.is_acked && self.given_up.is_none()
    }

    /// Why and when the broker gave it up, unless that was only the end of its wait on a rung.
    pub(crate) fn taken_by_the_broker(&self) -> Option<(GiveUpCause, Moment)> {
        self.given_up.filter(|&(cause, _)| cause != GiveUpCause::Expired || self.is_dropped)
    }
}

/// A delivery whose queue refuses its copy runs again in place. Each such round is one of these, and
/// its message is the copy that was refused.
pub(crate) struct Delivery {
    pub(crate) number: u64,
    pub(crate) copy: u64,
    pub(crate) queue: String,
    /// The name of the process that got it.
    pub(crate) process: String,
    /// As it was published.
    pub(crate) message: Message,
    pub(crate) returns: u32,
    pub(crate) delivered: Moment,
    /// When the stack was called, and with which attempt.
    pub(crate) call: Option<(Moment, u32)>,
    pub(crate) work: Vec<Work>,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) answered: Moment,
    /// The copies that the consumer published.
    pub(crate) forwards: Vec<Forward>,
    pub(crate) end: End,
    /// When the consumer let go of it, or lost it.
    pub(crate) ended: Moment,
    /// When the broker knew that, which is later if acks are slow.
    pub(crate) released: Moment,
    /// When a fault ended its channel, or its subscription, while it was held. The close may come later.
    pub(crate) lost: Moment,
    /// Whether it is the one that outlasted the consumer timeout.
    pub(crate) timed_out: bool,
    /// Whether its process had no connection that could publish at some time between the stack's
    /// answer and its end.
    pub(crate) could_not_publish: bool,
    pub(crate) came_while_unable_to_publish: bool,
    /// Whether the stack answered with a requeue in a pause, which puts it back in line.
    pub(crate) was_turned_back: bool,
    /// For a later round, how long its copies had been refused when it began.
    pub(crate) refused_for: Option<Range<Duration>>,
    /// When its consumer began to drain, and the time of that drain's bound.
    pub(crate) drain: Moment,
    pub(crate) bound: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    StillHeld,
    Acked,
    HandedBack,
    Rejected,
    /// The next round began.
    RanInPlace,
}

pub(crate) struct Work {
    pub(crate) worker: Worker,
    pub(crate) attempt: u32,
    pub(crate) started: Moment,
    pub(crate) ending: Ending,
    pub(crate) ended: Moment,
}

pub(crate) struct Forward {
    pub(crate) queue: String,
    pub(crate) place: Place,
    pub(crate) message: Message,
    pub(crate) sent: Moment,
    pub(crate) is_stored: bool,
    pub(crate) refusal: Option<PublishErrorKind>,
    pub(crate) reply: Reply,
    pub(crate) replied: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reply {
    Confirmed,
    Refused,
    /// None came while the sender waited.
    Missing,
}

/// Where a copy goes, as seen from the queue that it was consumed from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    /// That queue, one of its rungs, or an inlet of those.
    Back,
    DeadLetters,
    Parked,
    Elsewhere(String),
}

impl Place {
    pub(crate) fn of_queue(queue: &str, source: &str) -> Self {
        match queue.strip_prefix(source) {
            Some(".dlq") => Self::DeadLetters,
            Some(".parked") => Self::Parked,
            Some(rest) if rest.is_empty() || rest.starts_with(".retry.") => Self::Back,
            _ => Self::Elsewhere(queue.to_owned()),
        }
    }

    pub(crate) fn of_destination(destination: &Destination, source: &str) -> Self {
        match destination {
            Destination::Source | Destination::Rung(_) => Self::Back,
            Destination::DeadLetter => Self::DeadLetters,
            Destination::Parked => Self::Parked,
            Destination::Queue(queue) => Self::of_queue(queue, source),
            Destination::Exchange { name, .. } => Self::Elsewhere(name.clone()),
            other => Self::Elsewhere(format!("{other:?}")),
        }
    }
}

impl Delivery {
    pub(crate) fn new(
        number: u64,
        copy: u64,
        queue: &str,
        process: &str,
        message: &Message,
        returns: u32,
        now: Moment,
    ) -> Self {
        Self {
            number,
            copy,
            queue: queue.to_owned(),
            process: process.to_owned(),
            message: message.clone(),
            returns,
            delivered: now,
            call: None,
            work: Vec::new(),
            outcome: None,
            answered: Moment::NEVER,
            forwards: Vec::new(),
            end: End::StillHeld,
            ended: Moment::NEVER,
            released: Moment::NEVER,
            lost: Moment::NEVER,
            timed_out: false,
            could_not_publish: false,
            came_while_unable_to_publish: false,
            was_turned_back: false,
            refused_for: None,
            drain: Moment::NEVER,
            bound: Duration::MAX,
        }
    }

    pub(crate) fn note_drain(&mut self, began: Moment, bound: Duration) {
        self.drain = self.drain.min(began);
        self.bound = self.bound.min(bound);
    }

    pub(crate) fn lost_its_channel(&self) -> bool {
        self.lost != Moment::NEVER
    }

    /// From when it no longer runs again in place.
    pub(crate) fn withdrawn(&self) -> Moment {
        self.drain.min(self.lost).min(self.ended)
    }

    pub(crate) fn id(&self) -> &str {
        self.message.envelope().id()
    }

    /// Its returns, with those of the copies that it has replaced.
    pub(crate) fn count(&self) -> u32 {
        let earlier = self.message.properties().headers.integer(names::RETURNS);
        self.returns + earlier.and_then(|count| u32::try_from(count).ok()).unwrap_or(0)
    }

    pub(crate) fn verdict(&self) -> Option<Verdict> {
        self.outcome.as_ref().map(Outcome::verdict)
    }

    /// The handler's runs, without the work of layers.
    pub(crate) fn runs(&self) -> impl DoubleEndedIterator<Item = &Work> {
        self.work.iter().filter(|work| work.worker != Worker::Layer)
    }

    /// Where the stack's answer sends a copy, if it asks for one.
    pub(crate) fn place_asked_for(&self) -> Option<Place> {
        let outcome = self.outcome.as_ref()?;
        if let Some(hop) = outcome.publishes().first() {
            return Some(Place::of_queue(hop.routing_key(), &self.queue));
        }
        match (outcome.destination(), outcome.verdict()) {
            (Some(destination), _) => Some(Place::of_destination(destination, &self.queue)),
            (None, Verdict::Retry | Verdict::Reject) => Some(Place::DeadLetters),
            (None, Verdict::Park) => Some(Place::Parked),
            (None, Verdict::Defer) => Some(Place::Back),
            (None, _) => None,
        }
    }

    pub(crate) fn called(&self) -> Option<Moment> {
        self.call.map(|(moment, _)| moment)
    }

    /// Why its ack turned into a failure, if what it published was refused for good.
    pub(crate) fn failed_publish(&self) -> Option<PublishErrorKind> {
        let hop =
            Place::of_queue(self.outcome.as_ref()?.publishes().first()?.routing_key(), &self.queue);
        let refusal = self.forwards.iter().rfind(|forward| forward.place == hop)?.refusal;
        refusal.filter(|kind| {
            matches!(kind, PublishErrorKind::Unroutable | PublishErrorKind::TooLarge)
        })
    }

    /// The forward that the consumer last acted on. A replacement may have been sent since, and be unanswered.
    pub(crate) fn deciding_forward(&self) -> Option<&Forward> {
        let is_answered = |it: &&Forward| it.reply != Reply::Missing && it.replied <= self.ended;
        self.forwards.iter().rfind(is_answered).or(self.forwards.last())
    }

    /// Whether the copy that would have brought it back certainly did not arrive.
    pub(crate) fn may_run_in_place(&self) -> bool {
        use PublishErrorKind::{Nacked, TooLarge};
        let refusal =
            self.deciding_forward().filter(|it| it.place == Place::Back).and_then(|it| it.refusal);
        match self.verdict() {
            None | Some(Verdict::Requeue) => refusal.is_some() || self.could_not_publish,
            Some(_) => matches!(refusal, Some(Nacked | TooLarge)),
        }
    }

    pub(crate) fn stored_forwards(&self) -> impl Iterator<Item = &Forward> {
        self.forwards.iter().filter(|forward| forward.is_stored)
    }

    /// The copy whose confirm came before the delivery ended.
    pub(crate) fn confirmed_forward(&self) -> Option<&Forward> {
        self.forwards.iter().find(|it| it.reply == Reply::Confirmed && it.replied < self.ended)
    }
}

impl History {
    /// The delivery that a copy was made from, before any rung passed it on.
    pub(crate) fn source_of(&self, copy: u64) -> Option<&Delivery> {
        Some(&self.deliveries[self.copies[&copy].source?])
    }

    /// The messages that were sent to `queue` from outside, in the order in which they arrived.
    pub(crate) fn originals<'a>(&'a self, queue: &'a str) -> impl Iterator<Item = &'a Message> {
        let copies = self.copies.values().filter(move |copy| copy.queue == queue);
        copies.map(|copy| &copy.message).filter(|message| delivery_number(message).is_none())
    }
}
