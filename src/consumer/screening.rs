//! The deliveries that the consumer parks by itself, before any layer sees them.

use tower_rabbitmq_layers::{Message, Observation, Outcome, driver::Plan, format::names};

use super::{Context, state::suspects::CULPRIT};
use crate::topology::SideQueues;

/// `defect` is what could not be read of it.
pub(super) fn plan_to_park(
    context: &Context,
    message: &Message,
    defect: Option<String>,
) -> Option<Plan> {
    let count = message.delivery_count();
    let reason = match defect {
        Some(defect) => {
            message.source().report(Observation::Damage(&format!("parked a message with {defect}")));
            format!("could not be decoded: {defect}")
        }
        None if count >= CULPRIT && context.options.parks_culprits => {
            format!("delivered {count} times and never settled; it may be crashing the process")
        }
        None if is_an_unexpected_reply(context, message) => {
            "it is the reply to a request that named this queue; to run replies, call `accept_replies`".to_owned()
        }
        None => return None,
    };
    Some(Plan::of(Outcome::park(reason.clone()).with_reason(reason), message))
}

/// Whoever consumes a queue of failures expects anything there.
fn is_an_unexpected_reply(context: &Context, message: &Message) -> bool {
    !context.options.accepts_replies
        && message.properties().headers.contains_key(names::IS_REPLY)
        && !SideQueues::is_for_set_aside(message.source().queue())
}
