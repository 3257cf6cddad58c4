//! The form of a slip that holds the whole address of each stop, as JSON.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::hop::Hop;
use crate::{
    Encode, Headers, Outgoing,
    format::{epoch_millis, limits::check_name, names, now},
};

/// The stops of one run, which may be on any exchanges and queues.
///
/// ```
/// # use tower_rabbitmq_layers::{Json, slip::{Itinerary, Stop}};
/// let first_message = Itinerary::starting_at(Stop::exchange("shop", "pay").named("pay"))
///     .then(Stop::queue("mail"))
///     .start(Json(7));
/// assert_eq!(first_message.routing_key(), "pay");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Itinerary {
    /// Never empty.
    stops: Vec<Entry>,
}

impl Itinerary {
    /// An itinerary of one stop.
    pub fn starting_at(first: Stop) -> Self {
        Self { stops: vec![first.0] }
    }

    /// Adds a stop at the end.
    pub fn then(mut self, next: Stop) -> Self {
        self.stops.push(next.0);
        self
    }

    /// The message that starts a run at the first stop.
    pub fn start(&self, body: impl Encode) -> Outgoing {
        let first = &self.stops[0];
        let travels = Travels { steps: self.stops.clone(), done: Vec::new() };
        Outgoing::to_exchange(&first.exchange, &first.routing_key, body)
            .header(names::ROUTING_SLIP, travels.to_json())
    }
}

/// One stop of an [`Itinerary`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Stop(Entry);

impl Stop {
    /// A stop that is reached straight through `queue`.
    pub fn queue(queue: impl Into<String>) -> Self {
        Self::exchange("", queue)
    }

    /// A stop that is reached through `exchange`.
    pub fn exchange(exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self(Entry {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            name: None,
            completed_at: None,
        })
    }

    /// Names it, for whoever reads the slip.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.0.name = Some(name.into());
        self
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a stop")]
struct Entry {
    #[serde(default, deserialize_with = "null_as_empty")]
    exchange: String,
    routing_key: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// Each language writes times in its own way, so this is only passed on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    completed_at: Option<Value>,
}

/// An itinerary under way. The first of `steps` is the stop that the message is addressed to.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "an itinerary")]
pub(super) struct Travels {
    #[serde(deserialize_with = "null_as_empty")]
    steps: Vec<Entry>,
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Vec::is_empty")]
    done: Vec<Entry>,
}

impl Travels {
    pub(super) fn read(json: &str) -> Result<Self, String> {
        let travels: Self = serde_json::from_str(json)
            .map_err(|error| format!("{} is not an itinerary: {error}", names::ROUTING_SLIP))?;
        for stop in &travels.steps {
            check_name(&stop.exchange).and(check_name(&stop.routing_key))?;
        }
        Ok(travels)
    }

    /// `None` after the last stop.
    pub(super) fn into_hop(mut self) -> Option<Hop> {
        let next = self.steps.get(1)?.clone();
        let completed_at = jiff::Timestamp::from_second(epoch_millis(now()) / 1000).ok();
        let completed_at = completed_at.map(|time| time.to_string().into());
        self.done.push(Entry { completed_at, ..self.steps.remove(0) });

        let slip = Headers::from([(names::ROUTING_SLIP, self.to_json())]);
        Some(Hop { exchange: next.exchange, routing_key: next.routing_key, slip })
    }

    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("text and JSON values can always be written")
    }
}

/// Go writes an empty list as `null`, and Java an unset text.
fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
