//! What the broker does with a message that was delivered, and not acked.

use tower_rabbitmq::inspect::{Declaration, QueueShape};

use super::{retention::fate, set_aside_queue};
use crate::doctor::{
    Severity::{Advice, Loss, Stall},
    facts::{
        CONSUMER_TIMEOUT, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DELAYED_RETRY, DELIVERY_LIMIT,
        DeadLetterRouting, Facts, MESSAGE_TTL, QueueFacts,
    },
    remedy::Draft,
};

const DEFAULT_TIMEOUT_MILLIS: i64 = 30 * 60 * 1000;
const AMPLE_TIMEOUT_MILLIS: i64 = 24 * 3600 * 1000;
const AMPLE_DELIVERY_LIMIT: i64 = 20;

pub(super) fn all(facts: &Facts) -> Vec<Draft> {
    let mut drafts = Vec::new();
    if let Some(source) = facts.source().filter(|it| !it.is_stream()) {
        drafts.extend(no_dead_letter_exchange(facts, source));
        drafts.extend(unroutable(facts, source));
        drafts.extend(negative_limit(facts, source).or_else(|| limit_of_zero(facts, source)));
        drafts.extend(hidden_limit_in_order(facts, source));
        drafts.extend(consumer_timeout(source));
        let effect = "A message that a stopping consumer hands back is hidden for a while, so later ones overtake it";
        drafts.extend(delayed_retry(source, effect).filter(|_| is_ordered(source)));
    }
    for queue in facts.holders() {
        drafts.extend(negative_limit(facts, queue).or_else(|| looks_count(facts, queue)));
        drafts.extend(delayed_retry(
            queue,
            "A message that has been looked at is hidden for a while, and may lose its place",
        ));
    }
    drafts
}

fn delayed_retry(queue: &QueueFacts, effect: &str) -> Option<Draft> {
    let draft = Draft::new("delayed-retry", Advice, &queue.name)
        .problem(format!("{effect} ({}).", queue.delayed_retry()?));
    Some(draft.remedy("Keep the delayed retry from this queue.").remove(DELAYED_RETRY))
}

fn no_dead_letter_exchange(facts: &Facts, source: &QueueFacts) -> Option<Draft> {
    let what_is_lost = match source.delivery_limit(facts.version) {
        _ if source.route != DeadLetterRouting::NoExchange => return None,
        _ if facts.side.rejects() => "Each message that the workers reject is dropped".to_owned(),
        limit => format!(
            "A message that comes back more than {} times, as after crashes or lost connections, is dropped ({})",
            limit?,
            source.origins(&[DELIVERY_LIMIT])
        ),
    };
    let exchange = facts.side.dead_letter_exchange();
    let dead_letter = facts.side.dead_letter();
    let draft = Draft::new("no-dead-letter-exchange", Loss, &source.name)
        .problem(format!("{what_is_lost}. The queue has no dead-letter exchange."))
        .remedy(format!(
            "Give it the dead-letter exchange {exchange:?}, with the key {dead_letter:?}."
        ))
        .declare(set_aside_queue(facts, &dead_letter))
        .set(DEAD_LETTER_EXCHANGE, exchange);
    Some(draft.set(DEAD_LETTER_KEY, dead_letter))
}

fn unroutable(facts: &Facts, source: &QueueFacts) -> Option<Draft> {
    let exchange =
        source.text(DEAD_LETTER_EXCHANGE).filter(|_| source.route == DeadLetterRouting::Nowhere)?;
    let gives_up_messages = facts.side.rejects()
        || source.delivery_limit(facts.version).is_some()
        || source.number(MESSAGE_TTL).is_some()
        || (!source.length_limits().is_empty() && !source.refuses_when_full());
    let (severity, fate) = match (gives_up_messages, source.dead_letters_at_least_once()) {
        (false, _) => (Advice, "would be dropped, though none is set now"),
        (true, false) => (Loss, "is dropped"),
        (true, true) => (Stall, "stays in it, and is never delivered"),
    };
    let (which, victim) = match (facts.side.rejects(), source.text(DEAD_LETTER_KEY)) {
        (false, _) => ("Its", "it gives up at a delivery limit, a time to live or a length limit"),
        (true, Some(_)) => ("Its", "the workers reject"),
        (true, None) => {
            ("With the keys that they came with, some or all of its", "the workers reject")
        }
    };
    let draft = Draft::new("dead-letters-unroutable", severity, &source.name).problem(format!(
        "{which} dead letters reach no other queue ({}). A message that {victim} {fate}.",
        source.origins(&[DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY])
    ));

    let dead_letter = facts.side.dead_letter();
    let draft = draft.declare(set_aside_queue(facts, &dead_letter));
    // A key that is the queue's own name may be what leads its dead letters back to it.
    let usable_key = source
        .text(DEAD_LETTER_KEY)
        .filter(|key| !exchange.is_empty() || ![&*source.name, ""].contains(key));
    let (draft, key) = match usable_key {
        Some(key) => (draft, key),
        None => (draft.set(DEAD_LETTER_KEY, dead_letter.clone()), &*dead_letter),
    };
    Some(if exchange.is_empty() {
        let target = (key != dead_letter).then(|| {
            let arguments = [("x-queue-type", "classic")].into_iter().collect();
            Declaration::Queue(QueueShape {
                name: key.to_owned(),
                durable: true,
                auto_delete: false,
                arguments,
            })
        });
        draft.remedy(format!("Have them go to a queue {key:?}.")).declare(target)
    } else {
        draft.remedy(format!("Bind {dead_letter:?} to {exchange:?} with the key {key:?}.")).declare(
            [
                Declaration::Exchange { name: exchange.to_owned(), kind: "direct".to_owned() },
                Declaration::Binding {
                    queue: dead_letter.clone(),
                    exchange: exchange.to_owned(),
                    key: key.to_owned(),
                },
            ],
        )
    })
}

fn negative_limit(facts: &Facts, queue: &QueueFacts) -> Option<Draft> {
    let is_negative = queue.number(DELIVERY_LIMIT).is_some_and(i64::is_negative);
    (is_negative && facts.version.takes_negative_limits_literally()).then(|| {
        let (severity, fate) = fate(facts, queue);
        Draft::new("negative-delivery-limit", severity.min(Stall), &queue.name)
            .problem(format!(
                "{} takes a negative delivery limit for 0, so a message that is put back or looked at even once is {fate} ({}).",
                facts.version,
                queue.origins(&[DELIVERY_LIMIT])
            ))
            .remedy("Remove the limit.")
            .remove([DELIVERY_LIMIT])
    })
}

fn limit_of_zero(facts: &Facts, source: &QueueFacts) -> Option<Draft> {
    (source.delivery_limit(facts.version) == Some(0)).then(|| {
        let (severity, fate) = fate(facts, source);
        let draft = Draft::new("delivery-limit-zero", severity.min(Stall), &source.name)
            .problem(format!(
                "At every stop of a consumer, even a clean one, what it held and had not run is {fate} ({}).",
                source.origins(&[DELIVERY_LIMIT])
            ))
            ;
        // Any limit in a policy would be hidden from its consumer.
        if is_ordered(source) {
            return draft.remedy("Remove the delivery limit.").remove([DELIVERY_LIMIT]);
        }
        draft.remedy(format!("Raise the delivery limit to {AMPLE_DELIVERY_LIMIT}.")).set(DELIVERY_LIMIT, AMPLE_DELIVERY_LIMIT)
    })
}

fn looks_count(facts: &Facts, queue: &QueueFacts) -> Option<Draft> {
    let limit = queue.delivery_limit(facts.version)?;
    let (severity, fate) = fate(facts, queue);
    let draft = Draft::new("looks-count", severity, &queue.name).problem(format!(
        "It is a quorum queue, where a message that is looked at more than {limit} times is {fate} ({}).",
        queue.origins(&[DELIVERY_LIMIT])
    ));
    Some(if facts.version.takes_negative_limits_literally() {
        draft.remedy("Remove the delivery limit.").remove([DELIVERY_LIMIT])
    } else {
        draft.remedy("Set its delivery limit to -1, which means none.").set(DELIVERY_LIMIT, -1)
    })
}

/// A single active consumer is the only sign on the broker that order matters.
fn is_ordered(source: &QueueFacts) -> bool {
    source.argument("single-active-consumer").is_some_and(|it| *it == true)
}

fn hidden_limit_in_order(facts: &Facts, source: &QueueFacts) -> Option<Draft> {
    let seen =
        facts.version.delivery_limit(source.argument(DELIVERY_LIMIT).and_then(|it| it.as_i64()));
    let is_hidden = |limit: &u64| *limit > 0 && seen.is_none_or(|seen| *limit < seen);
    let limit =
        source.delivery_limit(facts.version).filter(is_hidden).filter(|_| is_ordered(source))?;
    let (severity, fate) = fate(facts, source);
    let draft = Draft::new("hidden-delivery-limit", severity, &source.name)
        .problem(format!(
            "A consumer that keeps order cannot see a policy's delivery limit. A message that more than {limit} deploys in a row hand back is {fate} ({}).",
            source.origins(&[DELIVERY_LIMIT])
        ))
        .remedy("Remove the delivery limit from the policy.");
    Some(draft.remove([DELIVERY_LIMIT]))
}

fn consumer_timeout(source: &QueueFacts) -> Option<Draft> {
    let millis = source.number(CONSUMER_TIMEOUT).unwrap_or(DEFAULT_TIMEOUT_MILLIS);
    let is_tight =
        millis < DEFAULT_TIMEOUT_MILLIS || (is_ordered(source) && millis < AMPLE_TIMEOUT_MILLIS);
    is_tight.then(|| {
        Draft::new("consumer-timeout", Advice, &source.name)
            .problem(format!(
                "A consumer that keeps order cannot hand back what waits in its prefetch. If that waits {millis} ms ({}), the broker takes it all back, and running handlers run again.",
                source.origins(&[CONSUMER_TIMEOUT])
            ))
            .remedy("Keep the prefetch times the longest run under the consumer timeout, or raise the timeout.")
            .set(CONSUMER_TIMEOUT, AMPLE_TIMEOUT_MILLIS)
    })
}
