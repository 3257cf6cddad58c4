//! Whether a message that waits on a rung comes back.

use std::time::Duration;

use tower_rabbitmq::inspect::Declaration;

use crate::doctor::{
    Severity::{self, Advice, Loss, Stall},
    facts::{
        DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DEAD_LETTER_STRATEGY, DeadLetterRouting, Facts,
        Kind, MESSAGE_TTL, OVERFLOW, QueueFacts,
    },
    remedy::Draft,
};

pub(super) fn all(facts: &Facts) -> Vec<Draft> {
    let mut drafts = Vec::new();
    drafts.extend(return_binding(facts));
    for rung in facts.rungs() {
        drafts.extend(misrouted(facts, rung));
        drafts.extend(shortened(rung));
        drafts.extend(at_most_once(facts, rung));
    }
    drafts
}

fn uses_return_binding(facts: &Facts, rung: &QueueFacts) -> bool {
    rung.text(DEAD_LETTER_EXCHANGE) == Some(facts.side.retry_exchange())
        && rung.text(DEAD_LETTER_KEY) == Some(facts.side.source())
}

/// What becomes of a message whose wait is over, if it cannot get back.
fn fate(is_kept: bool) -> (Severity, &'static str) {
    if is_kept { (Stall, "stays on its rung") } else { (Loss, "is dropped") }
}

fn return_binding(facts: &Facts) -> Option<Draft> {
    let source = facts.side.source();
    let exchange = facts.side.retry_exchange();
    if facts.return_route.may_reach(source) || facts.is_of_a_stream() {
        return None;
    }
    let rungs: Vec<_> = facts.rungs().filter(|rung| uses_return_binding(facts, rung)).collect();
    let (severity, fate) = match (rungs.is_empty(), facts.has_management()) {
        (true, true) => return None,
        // AMQP cannot list queues, so there may be rungs that we do not know of.
        (true, false) => (Advice, "would not come back, if the queue has rungs"),
        (false, _) => fate(rungs.iter().all(|rung| rung.dead_letters_at_least_once())),
    };
    let draft = Draft::new("return-binding-missing", severity, source)
        .problem(format!(
            "The exchange {exchange:?} is missing, or does not lead to it. A retry whose wait is over {fate}."
        ))
        .remedy(format!("Bind it to the direct exchange {exchange:?}, with its name as the key."));
    Some(draft.declare(facts.side.declare_return_binding()))
}

fn misrouted(facts: &Facts, rung: &QueueFacts) -> Option<Draft> {
    let leads_back = uses_return_binding(facts, rung) || rung.route.may_reach(facts.side.source());
    let (severity, fate) = match rung.route {
        _ if rung.number(MESSAGE_TTL).is_none() => (Stall, "waits for ever"),
        _ if leads_back => return None,
        DeadLetterRouting::To(_) => (Stall, "goes to another queue"),
        _ => fate(rung.dead_letters_at_least_once()),
    };
    let source = facts.side.source();
    let draft = Draft::new("rung-misrouted", severity, &rung.name)
        .problem(format!("It does not lead back to {source:?}: a retry {fate}."));
    let inlet = facts.side.inlet();
    Some(if rung.text(DEAD_LETTER_EXCHANGE) == Some(&inlet) {
        draft
            .remedy(format!("Bind {source:?} to the fanout exchange {inlet:?}."))
            .declare(facts.side.declare_inlet())
    } else {
        draft.remedy("Have the workers' topology declare it.").replace_queue()
    })
}

fn shortened(rung: &QueueFacts) -> Option<Draft> {
    let own = rung.argument(MESSAGE_TTL)?.as_i64()?;
    let millis = rung.number(MESSAGE_TTL).filter(|millis| *millis < own)?;
    let draft = Draft::new("rung-shortened", Advice, &rung.name)
        .problem(format!(
            "A retry comes back after {millis} ms, so its attempts can run out early ({}).",
            rung.origins(&[MESSAGE_TTL])
        ))
        .remedy("Keep the policy's time to live from it.");
    Some(draft.set(MESSAGE_TTL, own))
}

fn at_most_once(facts: &Facts, rung: &QueueFacts) -> Option<Draft> {
    let millis =
        rung.argument(MESSAGE_TTL)?.as_u64().filter(|_| !rung.dead_letters_at_least_once())?;
    let twin = facts.side.twin(&rung.name, Duration::from_millis(millis));
    let draft = Draft::new("rung-at-most-once", Loss, &rung.name).problem(
        "It passes each retry back at most once, and drops one whose wait ends while the source queue is down or full.",
    );
    Some(if rung.kind == Kind::Quorum {
        draft
            .remedy(
                "Give it the dead-letter strategy at-least-once, and the overflow reject-publish.",
            )
            .set(DEAD_LETTER_STRATEGY, "at-least-once")
            .set(OVERFLOW, "reject-publish")
    } else if twin.name == rung.name {
        draft.remedy("Have the workers' topology declare it.").replace_queue()
    } else {
        draft
            .remedy(format!("Add the quorum rung {:?}, which the workers then use.", twin.name))
            .declare([Declaration::Queue(twin)])
    })
}
