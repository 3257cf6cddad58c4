//! Makes a step's output into the message for the next step.

use super::Pipeline;
use crate::{
    HeaderValue, Headers, Message, Outgoing,
    format::{epoch_millis, names},
};

/// The type of an output to which the step gave none.
const DEFAULT_TYPE: &str = "message";

/// Headers that tell of one message and its deliveries, and not of the run.
const NOT_CARRIED: [&str; 13] = [
    names::ERROR,
    names::ORIGIN,
    names::CAUSATION,
    names::REPLAY_COUNT,
    names::REPLAYED_AT,
    names::REPLAYED_FROM,
    names::DELIVERY_COUNT,
    names::ACQUIRED_COUNT,
    "x-death",
    "x-delay",
    "x-stream-offset",
    "CC",
    "BCC",
];
const NOT_CARRIED_PREFIXES: [&str; 3] = ["tower-rabbitmq-", "x-first-death-", "x-last-death-"];

/// Where a run goes next.
pub(super) struct Hop {
    pub(super) exchange: String,
    pub(super) routing_key: String,
    /// The headers of the slip, as the next step reads them.
    pub(super) slip: Headers,
}

impl Hop {
    pub(super) fn stays_in(&self, pipeline: &Pipeline) -> bool {
        let is_to_a_steps_queue =
            self.exchange.is_empty() && pipeline.step_of(&self.routing_key).is_some();
        is_to_a_steps_queue || self.exchange == pipeline.name()
    }

    /// What the step has set on `output` wins over what `handled` carried. The id stays the
    /// default, which the plan derives from that of `handled`.
    pub(super) fn address(&self, mut output: Outgoing, handled: &Message) -> Outgoing {
        output.set_address(&self.exchange, &self.routing_key);
        let message_type = output.properties().headers.get(names::TYPE);
        if message_type.and_then(HeaderValue::as_str) == Some(DEFAULT_TYPE)
            && !self.routing_key.is_empty()
        {
            output = output.message_type(&self.routing_key);
        }

        let arrived = handled.properties();
        let properties = output.properties_mut();
        properties.priority = properties.priority.or(arrived.priority);
        // So that the last step can answer whoever started the run.
        if properties.reply_to.is_none() && arrived.reply_to.is_some() {
            properties.reply_to = arrived.reply_to.clone();
            properties.correlation_id = arrived.correlation_id.clone();
        }

        let headers = &mut properties.headers;
        for (name, value) in arrived.headers.iter().filter(|(name, _)| is_carried(name)) {
            if !headers.contains_key(name) {
                headers.insert(name, value.clone());
            }
        }
        headers.insert(names::FIRST_SEEN, epoch_millis(handled.envelope().first_seen()));
        headers.insert(names::IS_HOP, true);
        headers.extend(self.slip.clone());
        output
    }
}

fn is_carried(name: &str) -> bool {
    !NOT_CARRIED.contains(&name)
        && !NOT_CARRIED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
