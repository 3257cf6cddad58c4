use std::{
    borrow::Cow,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::{
    Headers, Message, Properties,
    format::{
        NO_REASON,
        limits::{check_name, properties_size},
        names, now,
    },
};
use uuid::Uuid;

use super::account::{self, Account};
use crate::topology::rung::inlet_of;
use crate::wire::{Content, bare, republishable, rfc3339};

/// A day in 2001, before any broker that could have kept the message.
const EARLIEST_TIME: Duration = Duration::from_secs(1_000_000_000);
/// How far ahead of ours a publisher's clock may be.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

/// Which of the two queues a failed message is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The dead-letter queue, `{queue}.dlq` by default.
    Dead,
    /// The parked queue, `{queue}.parked` by default.
    Parked,
}

/// A message that this library, another program or the broker itself has set aside.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(super) state: State,
    pub(super) message: Message,
}

impl Failure {
    /// Whether it is dead-lettered or parked.
    pub fn state(&self) -> State {
        self.state
    }

    /// The message as it is stored.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Its own id, or that of its Celery task. A message with neither gets one that is made from
    /// its content, so it is the same at every look, and exact copies share it.
    pub fn id(&self) -> Cow<'_, str> {
        let property = self.message.properties().message_id.as_deref().filter(|id| !id.is_empty());
        account::text(self.headers(), names::ID)
            .or(property)
            .or_else(|| account::celery_id(self.headers()))
            .map_or_else(|| self.id_from_content().to_string().into(), Cow::Borrowed)
    }

    /// The `x-acemq-error` header, else the exception that MassTransit or Spring AMQP recorded, else
    /// what the broker says, as in `the broker dead-lettered it: delivery_limit`.
    pub fn reason(&self) -> String {
        self.account().reason.map_or_else(|| NO_REASON.to_owned(), Cow::into_owned)
    }

    /// The queue that it failed on, if it says.
    pub fn failed_on(&self) -> Option<&str> {
        self.account().queue
    }

    /// The `x-acemq-type` header, else the type that Celery, Spring AMQP or MassTransit gave it, else
    /// its first routing key, else its `type` property.
    pub fn message_type(&self) -> &str {
        account::text(self.headers(), names::TYPE)
            .or_else(|| account::foreign_type(self.headers()))
            .or_else(|| self.first_route().map(|(_, key)| key).filter(|key| !key.is_empty()))
            .or(self.message.properties().kind.as_deref().filter(|kind| !kind.is_empty()))
            .unwrap_or(self.message.envelope().message_type())
    }

    /// The time since it was first published, or failing that set aside, if it says.
    ///
    /// Its times may be in seconds, milliseconds, microseconds or nanoseconds. One that is before
    /// September 2001, or over five minutes ahead, is passed over.
    pub fn age(&self) -> Option<Duration> {
        let header = self.headers().integer(names::FIRST_SEEN);
        let first_seen = header.and_then(|time| time_since(time.try_into().ok()?));
        let stamped = self.message.properties().timestamp.and_then(time_since);
        let published = match self.message.envelope().origin() {
            Some(_) => first_seen.or(stamped),
            // Another producer's message got its first-seen time only when it first failed.
            None => first_seen.max(stamped),
        };
        published.or_else(|| time_since(self.account().time?))
    }

    pub(super) fn replayed(
        &self,
        from: &str,
        to: &str,
        has_inlet: bool,
        frame_size: usize,
    ) -> Content {
        let mut properties = republishable(self.message.properties());
        let headers = &mut properties.headers;
        let first_route = self.first_route().filter(|_| !self.was_recorded_elsewhere_than(to));
        account::erase(headers);
        headers
            .retain(|name, _| ![names::FIRST_EXCHANGE, names::FIRST_ROUTING_KEY].contains(&name));
        if let Some((exchange, key)) = first_route {
            headers.insert(names::FIRST_EXCHANGE, exchange);
            headers.insert(names::FIRST_ROUTING_KEY, key);
            headers.insert(names::WRITTEN_ON, to);
        }
        headers.retain(|name, _| !names::OF_WAITING.contains(&name));
        headers.remove(names::HELD_UNTIL);
        headers.insert(names::ATTEMPT, 1);
        headers.insert(
            names::REPLAY_COUNT,
            i32::try_from(self.message.envelope().replay_count())
                .unwrap_or(i32::MAX)
                .saturating_add(1),
        );
        headers.insert(names::REPLAYED_AT, rfc3339(now()));
        headers.insert(names::REPLAYED_FROM, from);
        if properties_size(&properties).is_ok_and(|size| size > frame_size) {
            properties = bare(&self.message, frame_size);
            account::erase(&mut properties.headers);
            properties.headers.remove(names::ATTEMPT);
        }
        let content = Content::to_queue(to, properties, self.message.body().clone());
        match first_route.filter(|(_, key)| has_inlet && check_name(key).is_ok()) {
            Some((_, key)) => {
                Content { exchange: inlet_of(to), routing_key: key.to_owned(), ..content }
            }
            None => content,
        }
    }

    /// Whether another library has carried our headers on from another queue, before it failed.
    fn was_recorded_elsewhere_than(&self, queue: &str) -> bool {
        let recorded_on = match account::text(self.headers(), names::FAILED_ON) {
            Some(_) if !account::is_outdated(self.headers()) => return false,
            failed_on => account::text(self.headers(), names::WRITTEN_ON).or(failed_on),
        };
        recorded_on.is_some_and(|recorded_on| recorded_on != queue)
    }

    /// As we recorded it, or else as whoever set the message aside did.
    fn first_route(&self) -> Option<(&str, &str)> {
        let envelope = self.message.envelope();
        if self.headers().contains_key(names::FIRST_ROUTING_KEY) {
            return Some((envelope.exchange(), envelope.routing_key()));
        }
        self.account().route
    }

    fn id_from_content(&self) -> Uuid {
        // A look changes the counts of deliveries, and may replace the message by a copy.
        let properties =
            serde_json::to_vec(&with_its_deaths(self.message.properties())).unwrap_or_default();
        Uuid::new_v5(&Uuid::new_v5(&Uuid::nil(), &properties), self.message.body())
    }

    fn account(&self) -> Account<'_> {
        Account::of(self.headers())
    }

    fn headers(&self) -> &Headers {
        &self.message.properties().headers
    }
}

/// Those of a copy that stays a failure. The broker's record of a death is the only reason that some have.
pub(super) fn with_its_deaths(original: &Properties) -> Properties {
    let mut properties = republishable(original);
    for (name, value) in
        original.headers.iter().filter(|(name, _)| name.starts_with("x-") && name.contains("death"))
    {
        properties.headers.insert(name, value.clone());
    }
    properties
}

/// AMQP asks for seconds since the Unix epoch, and producers write whatever their language gives.
/// The units are a thousand times apart, so at most one of them gives a believable time.
fn time_since(time: u64) -> Option<Duration> {
    let now = now().duration_since(UNIX_EPOCH).ok()?;
    [Duration::from_secs, Duration::from_millis, Duration::from_micros, Duration::from_nanos]
        .into_iter()
        .map(|in_unit| in_unit(time))
        .find(|time| (EARLIEST_TIME..=now + CLOCK_SKEW).contains(time))
        .map(|time| now.saturating_sub(time))
}
