//! What makes a rung safe, its other name, and inlets.
//!
//! A message that is sent to a queue by name has that name as its routing key. If the queue later
//! dead-letters it by that key, an exchange that is bound for the original keys drops it. An *inlet* is
//! a fanout exchange that leads to one queue, so a message can enter there under any key.

use super::{
    DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Declaration, EXPIRES, Exchange, MESSAGE_TTL, Queue,
    RETRY_EXCHANGE,
};

/// AceMQ uses no such name, and a pattern for `{queue}.retry.*` matches it.
pub(super) const SAFE_SUFFIX: &str = ".safe";
const INLET_SUFFIX: &str = ".retry.back";

/// The inlet of a source queue. That of a rung has the rung's own name.
pub(crate) fn inlet_of(source: &str) -> String {
    format!("{source}{INLET_SUFFIX}")
}

pub(crate) fn declare_inlet(inlet: &str, queue: &str) -> [Declaration; 2] {
    [Declaration::Exchange(Exchange::fanout(inlet)), Declaration::binding(queue, inlet, "")]
}

pub(crate) fn has_other_name(rung: &Queue) -> bool {
    rung.name.ends_with(SAFE_SUFFIX)
}

pub(crate) fn other_name(usual: &str) -> String {
    format!("{usual}{SAFE_SUFFIX}")
}

pub(crate) fn under_other_name(rung: &Queue) -> Queue {
    Queue { name: other_name(usual_name(rung)), ..rung.clone() }
}

pub(crate) fn usual_name(rung: &Queue) -> &str {
    rung.name.strip_suffix(SAFE_SUFFIX).unwrap_or(&rung.name)
}

/// Whether it passes its messages on with the keys that they came with.
pub(crate) fn keeps_keys(rung: &Queue) -> bool {
    !rung.has(DEAD_LETTER_KEY)
}

/// The exchange that a rung's messages leave by, and the queue that this leads to.
fn way_back(rung: &Queue) -> Option<(&str, &str)> {
    let exchange = rung.text(DEAD_LETTER_EXCHANGE)?;
    match exchange.strip_suffix(INLET_SUFFIX) {
        // A consumer that has an inlet declares the usual route too.
        Some(source) => Some((RETRY_EXCHANGE, source)),
        None => Some((exchange, rung.text(DEAD_LETTER_KEY)?)),
    }
}

/// Whether the messages of `existing` go where those of `wanted` would.
pub(crate) fn leads_back(existing: &Queue, wanted: &Queue) -> bool {
    let Some(((exchange, source), wanted)) = way_back(existing).zip(way_back(wanted)) else {
        return false;
    };
    existing.has(MESSAGE_TTL) && source == wanted.1 && [wanted.0, ""].contains(&exchange)
}

/// Why a retry must not wait on `existing`, in words that follow its name.
pub(crate) fn flaw(existing: &Queue, wanted: &Queue) -> Option<&'static str> {
    if !leads_back(existing, wanted) {
        Some("would not bring its messages back")
    } else if !existing.dead_letters_at_least_once() {
        Some("passes each message back at most once, and so can drop it")
    } else {
        existing.has(EXPIRES).then_some("can expire with its messages")
    }
}
