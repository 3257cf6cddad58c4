//! Which queues an exchange routes a message to.

use std::collections::BTreeSet;

use tower_rabbitmq_layers::{HeaderValue, Headers, PublishError, format::topic_matches};

use super::{state::VirtualHost, topology::not_found};
use crate::{
    topology::{Binding, Exchange},
    wire::{Content, refusal},
};

pub(super) const KINDS: [&str; 4] = ["direct", "fanout", "headers", "topic"];

impl VirtualHost {
    pub(super) fn route(
        &self,
        exchange: &str,
        content: &Content,
    ) -> Result<BTreeSet<String>, PublishError> {
        let keys: Vec<_> = content.routing_keys().collect();
        if exchange.is_empty() {
            let existing = keys.into_iter().filter(|key| self.queues.contains_key(*key));
            return Ok(existing.map(str::to_owned).collect());
        }
        if !self.exchanges.contains_key(exchange) {
            return Err(refusal::before_sending(&not_found("exchange", exchange)));
        }

        let mut queues = BTreeSet::new();
        // Bindings and alternate exchanges may form a loop, and each exchange routes only once.
        let mut seen = BTreeSet::new();
        let mut next = vec![exchange];
        while let Some(name) = next.pop() {
            let Some(exchange) = self.exchanges.get(name).filter(|_| seen.insert(name)) else {
                continue;
            };
            let mut bindings: Vec<_> = match self.bindings.get(name) {
                Some(by_key) if exchange.kind == "direct" => {
                    keys.iter().filter_map(|&key| by_key.get(key)).flatten().collect()
                }
                by_key => by_key.into_iter().flat_map(|it| it.values()).flatten().collect(),
            };
            bindings.retain(|it| passes(exchange, it, &keys, &content.properties.headers));
            if bindings.is_empty() {
                next.extend(
                    exchange.arguments.get("alternate-exchange").and_then(HeaderValue::as_str),
                );
            }
            for binding in bindings {
                if binding.is_to_exchange {
                    next.push(&binding.destination);
                } else {
                    queues.insert(binding.destination.clone());
                }
            }
        }
        Ok(queues)
    }
}

fn passes(exchange: &Exchange, binding: &Binding, keys: &[&str], headers: &Headers) -> bool {
    match exchange.kind.as_str() {
        "fanout" => true,
        "topic" => keys.iter().any(|key| topic_matches(&binding.key, key)),
        "headers" => headers_match(&binding.arguments, headers),
        _ => keys.contains(&binding.key.as_str()),
    }
}

fn headers_match(arguments: &Headers, headers: &Headers) -> bool {
    let mode = arguments.get("x-match").and_then(HeaderValue::as_str).unwrap_or("all");
    let is_compared =
        |name: &str| name != "x-match" && (mode.ends_with("-with-x") || !name.starts_with("x-"));
    // Integers of any width are alike.
    let is_equal = |one: &HeaderValue, other: &HeaderValue| {
        one == other
            || (one.as_str().is_none()
                && other.as_str().is_none()
                && one.as_i64().is_some()
                && one.as_i64() == other.as_i64())
    };
    let mut results = arguments
        .iter()
        .filter(|(name, _)| is_compared(name))
        .map(|(name, wanted)| headers.get(name).is_some_and(|value| is_equal(wanted, value)));
    if mode.starts_with("any") {
        results.any(|is_met| is_met)
    } else {
        results.all(|is_met| is_met)
    }
}
