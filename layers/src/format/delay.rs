//! How a [delayed](crate::Outgoing::delay) message looks while it waits. `docs/delays.md` describes it.
#![allow(missing_docs, reason = "`docs/delays.md` says what each header holds")]

use std::time::Duration;

use super::names::FIRST_SEEN;
use crate::{HeaderValue, Properties};

/// The queue that every delayed message is published to, and that relays consume.
pub const QUEUE: &str = "tower-rabbitmq.delay";

/// The longest delay. It is a leap year, so that the same date of next year is always within it.
pub const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// What the names of all these headers begin with.
pub const PREFIX: &str = "tower-rabbitmq-delay-";
pub const DUE: &str = "tower-rabbitmq-delay-due";
pub const EXCHANGE: &str = "tower-rabbitmq-delay-exchange";
pub const ROUTING_KEY: &str = "tower-rabbitmq-delay-routing-key";
pub const MANDATORY: &str = "tower-rabbitmq-delay-mandatory";
pub const EXPIRATION: &str = "tower-rabbitmq-delay-expiration";
pub const PRIORITY: &str = "tower-rabbitmq-delay-priority";
pub const CC: &str = "tower-rabbitmq-delay-cc";
pub const BCC: &str = "tower-rabbitmq-delay-bcc";
pub const TRIES: &str = "tower-rabbitmq-delay-tries";
pub const ERROR: &str = "tower-rabbitmq-delay-error";

/// Moves into headers what is meant for the target, and would act in the delay queues too.
///
/// A priority is among that: a message expires only at the head of its queue, so one that went
/// ahead could keep older ones past their time.
pub fn hold_back(properties: &mut Properties) {
    let held = [
        (EXPIRATION, properties.expiration.take().map(HeaderValue::from)),
        (PRIORITY, properties.priority.take().map(|priority| i32::from(priority).into())),
        (CC, properties.headers.remove("CC")),
        (BCC, properties.headers.remove("BCC")),
    ];
    properties.headers.extend(held.into_iter().filter_map(|(name, value)| Some((name, value?))));
}

/// Has the message's age count from `due`, or the wait would use up a retry policy's `max_age`.
pub fn start_age_at(due: i64, properties: &mut Properties) {
    match (properties.headers.get_mut(FIRST_SEEN), &mut properties.timestamp) {
        (Some(first_seen), _) if first_seen.as_i64() < Some(due) => *first_seen = due.into(),
        (None, Some(seconds)) => *seconds = (due.unsigned_abs() / 1000).max(*seconds),
        _ => {}
    }
}
