use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::{
    HeaderValue, Headers, Message,
    format::{NO_REASON, limits::properties_size, names, now},
};

use crate::wire::{Content, bare, republishable, rfc3339};

/// Which of the two queues a failed message is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// `{queue}.dlq`.
    Dead,
    /// `{queue}.parked`.
    Parked,
}

/// A message that this library, one of AceMQ's, or the broker itself has set aside.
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

    /// The `x-acemq-error` header, else what the broker says, as in `the broker dead-lettered it: delivery_limit`.
    pub fn reason(&self) -> String {
        match (
            self.message.envelope().error(),
            self.last_death().and_then(|death| death.get("reason")?.as_str()),
        ) {
            (Some(reason), _) => reason.to_owned(),
            (None, Some(reason)) => format!("the broker dead-lettered it: {reason}"),
            (None, None) => NO_REASON.to_owned(),
        }
    }

    /// Its type. One that the broker dead-lettered without a type has its first routing key.
    pub fn message_type(&self) -> &str {
        let stated = self.headers().get(names::TYPE).and_then(HeaderValue::as_str);
        let first_key = || self.first_route().map(|(_, key)| key);
        stated
            .or_else(first_key)
            .filter(|it| !it.is_empty())
            .unwrap_or(self.message.envelope().message_type())
    }

    /// The time since it was first published, or failing that dead-lettered, if it says.
    pub fn age(&self) -> Option<Duration> {
        if self
            .headers()
            .get(names::FIRST_SEEN)
            .and_then(HeaderValue::as_i64)
            .is_some_and(|millis| millis > 0)
        {
            return Some(self.message.envelope().age());
        }
        let died = self.last_death().and_then(|death| match death.get("time")? {
            &HeaderValue::Timestamp(seconds) => Some(seconds),
            _ => None,
        });
        let since: SystemTime = UNIX_EPOCH
            .checked_add(Duration::from_secs(self.message.properties().timestamp.or(died)?))?;
        Some(now().duration_since(since).unwrap_or_default())
    }

    /// Several queues may dead-letter into one. A message that does not say is taken to be `queue`'s.
    pub(super) fn failed_on_queue(&self, queue: &str) -> bool {
        // A library's copy may carry a death on a rung, which says nothing of where it failed.
        let by_broker = || {
            self.last_death().filter(|_| self.message.envelope().error().is_none())?.get("queue")
        };
        self.headers()
            .get(names::FAILED_ON)
            .or_else(by_broker)
            .and_then(HeaderValue::as_str)
            .is_none_or(|it| it == queue)
    }

    pub(super) fn replayed(&self, from: &str, to: &str, frame_size: usize) -> Content {
        let mut properties = republishable(self.message.properties());
        let headers = &mut properties.headers;
        if let Some((exchange, key)) = self.first_route() {
            headers.insert(names::FIRST_EXCHANGE, exchange);
            headers.insert(names::FIRST_ROUTING_KEY, key);
        }
        headers.remove(names::ERROR);
        headers.remove(names::FAILED_ON);
        headers.retain(|name, _| !names::OF_WAITING.contains(&name));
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
            properties.headers.retain(|name, _| {
                ![names::ATTEMPT, names::ERROR, names::FAILED_ON].contains(&name)
            });
        }
        Content::to_queue(to, properties, self.message.body().clone())
    }

    /// As we recorded it, or else as the broker did at the first death.
    fn first_route(&self) -> Option<(&str, &str)> {
        if self.headers().get(names::FIRST_ROUTING_KEY).is_some() {
            return Some((
                self.message.envelope().exchange(),
                self.message.envelope().routing_key(),
            ));
        }
        let death =
            self.deaths().next_back().filter(|_| self.message.envelope().error().is_none())?;
        let HeaderValue::Array(keys) = death.get("routing-keys")? else { return None };
        Some((death.get("exchange")?.as_str()?, keys.first()?.as_str()?))
    }

    fn last_death(&self) -> Option<&Headers> {
        self.deaths().next()
    }

    /// Newest first.
    fn deaths(&self) -> impl DoubleEndedIterator<Item = &Headers> {
        let deaths = if let Some(HeaderValue::Array(deaths)) = self.headers().get("x-death") {
            &deaths[..]
        } else {
            &[]
        };
        deaths.iter().filter_map(|death| {
            if let HeaderValue::Table(death) = death { Some(death) } else { None }
        })
    }

    fn headers(&self) -> &Headers {
        &self.message.properties().headers
    }
}
