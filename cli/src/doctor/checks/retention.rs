//! What makes the broker remove a message, or a whole queue, that nobody has consumed.

use crate::doctor::{
    Severity::{self, Advice, Loss, Stall},
    facts::{DeadLetterRouting, EXPIRES, Facts, Kind, LENGTH_LIMITS, MESSAGE_TTL, QueueFacts},
    remedy::Draft,
};

/// Hosted brokers cap every queue far above what it should ever hold.
const AMPLE_LENGTHS: [i64; 2] = [100_000, 1_000_000_000];

pub(super) fn all(facts: &Facts, queue: &QueueFacts) -> Vec<Draft> {
    if queue.is_stream() && queue.name == facts.side.source() {
        return stream_retention(queue).into_iter().collect();
    }
    let drafts = [
        unsupported_type(queue),
        lifetime(queue),
        expiry(queue),
        time_to_live(facts, queue),
        length(facts, queue),
    ];
    drafts.into_iter().flatten().collect()
}

/// A stream that kept everything would fill the disk, so this is no fault.
fn stream_retention(stream: &QueueFacts) -> Option<Draft> {
    (stream.text("max-age").is_some() || stream.number("max-length-bytes").is_some()).then(|| {
        Draft::new("stream-retention", Advice, &stream.name)
            .problem(format!(
                "Its oldest messages are deleted, read or not ({}).",
                stream.origins(&["max-age", "max-length-bytes"])
            ))
            .remedy("Keep more than a reader can fall behind in an outage.")
    })
}

fn unsupported_type(queue: &QueueFacts) -> Option<Draft> {
    matches!(queue.kind, Kind::Stream | Kind::Other).then(|| {
        Draft::new("unsupported-queue-type", Stall, &queue.name)
            .problem("It is neither a classic nor a quorum queue, so an ack may not remove a message, and none is dead-lettered.")
            .remedy("Use a quorum queue.")
            .replace_queue()
    })
}

/// Whether its limits are ample, and it is under half of that on its number of messages.
fn has_ample_room(queue: &QueueFacts) -> bool {
    let limits = LENGTH_LIMITS.map(|key| queue.number(key));
    let is_half_full =
        limits[0].zip(queue.ready).is_some_and(|(limit, ready)| ready >= limit.unsigned_abs() / 2);
    !is_half_full
        && limits.iter().zip(AMPLE_LENGTHS).all(|(limit, ample)| limit.is_none_or(|it| it >= ample))
}

fn lifetime(queue: &QueueFacts) -> Option<Draft> {
    let draft = if queue.is_exclusive {
        Draft::new("exclusive", Loss, &queue.name)
            .problem("It is exclusive, so the broker deletes it with its messages when its connection is lost.")
    } else if queue.is_auto_delete {
        Draft::new("auto-delete", Loss, &queue.name)
            .problem("It is auto-delete, so the broker deletes it with its messages when its last consumer stops, pauses or loses its connection.")
    } else if queue.is_transient {
        Draft::new("transient", Advice, &queue.name)
            .problem("It is not durable, so it is lost with its messages when its node restarts.")
    } else {
        return None;
    };
    Some(
        draft
            .remedy("Use a durable queue that is neither exclusive nor auto-delete.")
            .replace_queue(),
    )
}

fn expiry(queue: &QueueFacts) -> Option<Draft> {
    queue.number(EXPIRES).map(|millis| {
        Draft::new("queue-expires", Loss, &queue.name)
            .problem(format!(
                "The broker deletes it with its messages once it has had no consumer for {millis} ms ({}).",
                queue.origins(&[EXPIRES])
            ))
            .remedy("Remove the expiry.")
            .remove([EXPIRES])
    })
}

fn time_to_live(facts: &Facts, queue: &QueueFacts) -> Option<Draft> {
    let millis = queue.number(MESSAGE_TTL).filter(|_| !facts.side.is_rung(&queue.name))?;
    let (severity, fate) = fate(facts, queue);
    let draft = Draft::new("message-ttl", severity, &queue.name)
        .problem(format!(
            "A message that has waited {millis} ms is {fate} ({}).",
            queue.origins(&[MESSAGE_TTL])
        ))
        .remedy("Remove the time to live.");
    Some(draft.remove([MESSAGE_TTL]))
}

fn length(facts: &Facts, queue: &QueueFacts) -> Option<Draft> {
    let limits = queue.length_limits();
    let is_source = queue.name == facts.side.source();
    // A full source that refuses is pushing back on its publishers, as it is meant to.
    if limits.is_empty() || (is_source && queue.refuses_when_full()) {
        return None;
    }
    let origins = queue.origins(&limits);
    let draft = if queue.refuses_when_full() {
        let severity = if has_ample_room(queue) { Advice } else { Stall };
        Draft::new("side-queue-fills", severity, &queue.name).problem(format!(
            "Once it is full, the messages that belong there cannot leave the source queue ({origins})."
        ))
    } else {
        let (severity, fate) = fate(facts, queue);
        Draft::new("drop-head", severity, &queue.name).problem(format!(
            "Once it is full, each new message pushes out the oldest, which is {fate} ({origins})."
        ))
    };
    Some(draft.remedy("Remove the length limit.").remove(limits))
}

/// What becomes of a message that the queue gives up.
pub(super) fn fate(facts: &Facts, queue: &QueueFacts) -> (Severity, &'static str) {
    // Such a route is a finding of its own, and the remedy for the loss is to mend it.
    let is_meant_to_be_kept = queue.route == DeadLetterRouting::Nowhere
        && (queue.name == facts.side.source() || facts.side.is_rung(&queue.name));
    if queue.route.may_keep_messages() || is_meant_to_be_kept {
        (Advice, "sent to its dead-letter exchange")
    } else {
        (Loss, "dropped")
    }
}
