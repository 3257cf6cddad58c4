use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Destination, HeaderValue, Message, Outcome, Outgoing, Properties,
    caller::Caller,
    format::{
        binary, delay,
        limits::{entry_size, properties_size},
        names,
    },
};

/// The copy and the publishes that an ack still owes, for a store to [keep](super::DedupStore::keep).
///
/// Store it through serde, in a format that describes itself, such as JSON. Every later release
/// reads what this one writes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unpublished {
    destination: Option<Destination>,
    delay: Option<Duration>,
    header_edits: Vec<(String, Option<HeaderValue>)>,
    publishes: Vec<Publish>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Publish {
    exchange: String,
    routing_key: String,
    mandatory: bool,
    properties: Properties,
    #[serde(with = "binary")]
    body: Bytes,
    /// A handler's value, which a layer further out has yet to address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    unaddressed: bool,
    /// The due time of such a value. Any other delayed message has it in its headers, with its target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    due: Option<SystemTime>,
}

/// A record may be kept for a day, so its answer is limited.
const LARGEST_ANSWER: usize = 1 << 20;

/// Whether it goes straight to a caller. A delayed reply that is on its way to the relay does not.
pub(super) fn is_a_reply(outgoing: &Outgoing) -> bool {
    outgoing.properties().headers.contains_key(names::IS_REPLY)
        && outgoing.routing_key() != delay::QUEUE
}

/// A copy that comes straight back to this queue would only be acked as a duplicate.
pub(super) fn owes_a_message(ack: &Outcome) -> bool {
    ack.destination().is_some_and(|to| !to.leads_back()) || !ack.publishes().is_empty()
}

impl Unpublished {
    /// What `ack` sends for `message`. `None` if it sends nothing, or if that cannot be kept: when the ack
    /// has [work before it](Outcome::before_ack), or one of its publishes is invalid or too large.
    pub fn owed_by(ack: &Outcome, message: &Message) -> Option<Self> {
        owes_a_message(ack).then(|| Self::of(ack, message.source().max_message_size()))?
    }

    /// The replies to `request` among the outcome's publishes, if there are any.
    pub(super) fn answer_in(outcome: &Outcome, request: &Message) -> Option<Self> {
        let replies = outcome.publishes().iter().filter(|it| is_a_reply(it) && it.due().is_none());
        let answer = replies.cloned().fold(Outcome::ack(), Outcome::and_publish);
        answer.publishes().first()?;
        Self::of(&answer, LARGEST_ANSWER).or_else(|| {
            let why = "it has been handled, and its answer was too large to keep".to_owned();
            let apology = Caller::of(request).ok()??.reply_to_failure(why, request);
            Self::of(&Outcome::ack().and_publish(apology), LARGEST_ANSWER)
        })
    }

    /// About how many bytes it takes.
    pub(super) fn size(&self) -> usize {
        let size_of =
            |it: &Publish| it.body.len() + properties_size(&it.properties).unwrap_or_default();
        self.publishes.iter().map(size_of).sum()
    }

    /// `None` if the outcome owes work that cannot be written down. Also if one of its publishes is
    /// invalid or too large, since the ack is then about to turn into a dead letter.
    pub(super) fn of(outcome: &Outcome, max_message_size: usize) -> Option<Self> {
        let is_too_large = |outgoing: &Outgoing| outgoing.body().len() > max_message_size;
        if outcome.has_work_before_ack() || outcome.publishes().iter().any(is_too_large) {
            return None;
        }
        let publishes = outcome.publishes().iter().map(|outgoing| {
            let unaddressed = !outgoing.is_addressed();
            let mut outgoing = outgoing.clone();
            let mut due = None;
            if unaddressed {
                outgoing.set_address("", "");
                due = outgoing.take_due();
            }
            let mandatory = outgoing.is_mandatory();
            let (exchange, routing_key, properties, body) = outgoing.into_parts().ok()?;
            Some(Publish { exchange, routing_key, mandatory, properties, body, unaddressed, due })
        });
        // The consumer leaves out a header that AMQP cannot carry, and JSON could not hold some.
        let header_edits = outcome
            .header_edits()
            .filter(|(name, value)| value.is_none_or(|value| entry_size(name, value).is_ok()));
        Some(Self {
            destination: outcome.destination().cloned(),
            delay: outcome.delay(),
            header_edits: header_edits.map(|(name, value)| (name.into(), value.cloned())).collect(),
            publishes: publishes.collect::<Option<_>>()?,
        })
    }
}

impl From<Unpublished> for Outcome {
    fn from(kept: Unpublished) -> Self {
        let mut outcome = Self::ack();
        if let Some(destination) = kept.destination {
            outcome = outcome.with_destination(destination);
        }
        if let Some(delay) = kept.delay {
            outcome = outcome.with_delay(delay);
        }
        for (name, value) in kept.header_edits {
            outcome = match value {
                Some(value) => outcome.with_header(name, value),
                None => outcome.without_header(name),
            };
        }
        kept.publishes.into_iter().map(Outgoing::from).fold(outcome, Self::and_publish)
    }
}

impl From<Publish> for Outgoing {
    fn from(kept: Publish) -> Self {
        let outgoing = if kept.unaddressed {
            let mut value = Self::unaddressed(kept.body);
            *value.properties_mut() = kept.properties;
            match kept.due {
                Some(due) => value.deliver_at(due),
                None => value,
            }
        } else {
            Self::raw(kept.exchange, kept.routing_key, kept.properties, kept.body)
        };
        // It was encrypted before it was kept, if it was to be.
        outgoing.mandatory(kept.mandatory).plaintext()
    }
}

impl fmt::Debug for Unpublished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unpublished")
            .field("destination", &self.destination)
            .field("publishes", &self.publishes.len())
            .finish_non_exhaustive()
    }
}
