//! Whether a message that waits on a rung comes back.

use crate::doctor::{
    Severity::{self, Advice, Loss, Stall},
    facts::{
        DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DEAD_LETTER_STRATEGY, Facts, Kind, MESSAGE_TTL,
        OVERFLOW, QueueFacts, Route,
    },
    remedy::Draft,
};

pub(super) fn all(facts: &Facts) -> Vec<Draft> {
    let mut drafts = Vec::new();
    drafts.extend(return_binding(facts));
    drafts.extend(full_source(facts));
    for rung in facts.rungs() {
        drafts.extend(misrouted(facts, rung));
        drafts.extend(shortened(rung));
        drafts.extend(at_most_once(rung));
    }
    drafts
}

fn uses_return_binding(facts: &Facts, rung: &QueueFacts) -> bool {
    rung.text(DEAD_LETTER_EXCHANGE) == Some(facts.side.retry_exchange())
        && rung.text(DEAD_LETTER_KEY) == Some(&facts.side.source)
}

/// What becomes of a message whose wait is over, if it cannot get back.
fn fate(is_kept: bool) -> (Severity, &'static str) {
    if is_kept { (Stall, "stays on its rung") } else { (Loss, "is dropped") }
}

fn return_binding(facts: &Facts) -> Option<Draft> {
    let source = &facts.side.source;
    let exchange = facts.side.retry_exchange();
    if facts.return_route.may_reach(source) {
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

fn full_source(facts: &Facts) -> Option<Draft> {
    let source = facts.queue(&facts.side.source)?;
    let limits = source.length_limits();
    let passes_them_on =
        source.text(OVERFLOW) == Some("reject-publish-dlx") && source.route.may_keep_messages();
    // A full quorum queue still takes dead letters.
    let drops = source.kind == Kind::Classic && source.refuses_when_full() && !passes_them_on;
    if limits.is_empty() || !drops {
        return None;
    }
    let lossy = facts.rungs().filter(|rung| !rung.dead_letters_at_least_once());
    let lossy: Vec<_> = lossy.map(|rung| &rung.name).collect();
    let (severity, rungs) = match (lossy.is_empty(), facts.side.replicated) {
        (true, true) => return None,
        (true, false) => (Advice, "a classic rung, if it comes to have one,".to_owned()),
        (false, _) => (Loss, format!("{lossy:?}")),
    };
    let draft = Draft::new("full-source-drops-retries", severity, &source.name)
        .problem(format!(
            "While it is full, each retry that comes back from {rungs} is dropped ({}).",
            source.origins(&limits)
        ))
        .remedy("Use the rungs of `replicated_work_queue`, which keep a message until the queue takes it. Or remove the length limit.");
    Some(draft.remove(limits))
}

fn misrouted(facts: &Facts, rung: &QueueFacts) -> Option<Draft> {
    let leads_back = uses_return_binding(facts, rung) || rung.route.may_reach(&facts.side.source);
    let (severity, fate) = match rung.route {
        _ if rung.number(MESSAGE_TTL).is_none() => (Stall, "waits for ever"),
        _ if leads_back => return None,
        Route::To(_) => (Stall, "goes to another queue"),
        _ => fate(rung.dead_letters_at_least_once()),
    };
    let draft = Draft::new("rung-misrouted", severity, &rung.name)
        .problem(format!("It does not lead back to {:?}: a retry {fate}.", facts.side.source))
        .remedy("Have the workers' topology declare it.");
    Some(draft.replace_queue())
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

fn at_most_once(rung: &QueueFacts) -> Option<Draft> {
    (rung.kind == Kind::Quorum && !rung.dead_letters_at_least_once()).then(|| {
        Draft::new("rung-at-most-once", Advice, &rung.name)
            .problem("It passes each retry back at most once, so one can be lost while the source queue has no leader.")
            .remedy("Give it the dead-letter strategy at-least-once, and the overflow reject-publish.")
            .set(DEAD_LETTER_STRATEGY, "at-least-once")
            .set(OVERFLOW, "reject-publish")
    })
}
