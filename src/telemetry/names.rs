//! Every metric's name and help text.

use metrics::{describe_counter, describe_gauge, describe_histogram};

pub(super) const CONSUME_TOTAL: &str = "acemq.consume.total";
pub(super) const CONSUME_DURATION: &str = "acemq.consume.duration";
pub(super) const CONSUME_ATTEMPTS: &str = "acemq.consume.attempts";
pub(super) const MESSAGE_AGE: &str = "acemq.consume.message.age";
pub(super) const IN_FLIGHT: &str = "acemq.consume.in.flight";
pub(super) const UNSETTLED: &str = "acemq.consume.unsettled";
pub(super) const CONSUMER_DOWN: &str = "acemq.consume.down";
pub(super) const QUEUE_DEPTH: &str = "acemq.queue.depth";
pub(super) const HELD: &str = "acemq.consume.held";
pub(super) const PAUSED: &str = "acemq.consume.paused";
pub(super) const PAUSES: &str = "acemq.consume.pauses.total";
pub(super) const DUPLICATES: &str = "acemq.consume.duplicates.total";
pub(super) const BREAKER_OPEN: &str = "acemq.breaker.open";
pub(super) const BREAKER_OPENED: &str = "acemq.breaker.opened.total";
pub(super) const RETRIED: &str = "acemq.messages.retried.total";
pub(super) const DEAD_LETTERED: &str = "acemq.messages.dead.lettered.total";
pub(super) const REQUEUED: &str = "acemq.messages.requeued.total";
pub(super) const STRANDED: &str = "acemq.messages.stranded.total";
pub(super) const SET_ASIDE_FAILED: &str = "acemq.messages.set.aside.failed";
pub(super) const RUNG_MISSING: &str = "acemq.retry.rung.missing";
pub(super) const DRAIN_DURATION: &str = "acemq.drain.duration";
pub(super) const PIPELINE_RUNS: &str = "acemq.pipeline.run.total";
pub(super) const PIPELINE_RUN_DURATION: &str = "acemq.pipeline.run.duration";
pub(super) const SAGA_LATE: &str = "acemq.saga.late.total";
pub(super) const DELAY_TOTAL: &str = "acemq.delay.total";
pub(super) const DELAY_LATENESS: &str = "acemq.delay.lateness";
pub(super) const STREAM_LAG: &str = "acemq.stream.lag";
pub(super) const STREAM_ACTIVE: &str = "acemq.stream.active";
pub(super) const STREAM_STOPPED: &str = "acemq.stream.stopped";
pub(super) const STREAM_MISSED: &str = "acemq.stream.missed.total";
pub(super) const STREAM_STORE_FAILURES: &str = "acemq.stream.store.failures.total";
pub(super) const PUBLISH_TOTAL: &str = "acemq.publish.total";
pub(super) const PUBLISH_DURATION: &str = "acemq.publish.duration";
pub(super) const REQUEST_TOTAL: &str = "acemq.request.total";
pub(super) const REQUEST_DURATION: &str = "acemq.request.duration";
pub(super) const REQUEST_IN_FLIGHT: &str = "acemq.request.in.flight";
pub(super) const REPLIES_DROPPED: &str = "acemq.request.replies.dropped.total";
pub(super) const CONNECTION_UP: &str = "acemq.connection.up";
pub(super) const CONNECTION_DOWN: &str = "acemq.connection.down";
pub(super) const CONNECTION_LOST: &str = "acemq.connection.lost.total";
pub(super) const CONNECTION_BLOCKED: &str = "acemq.connection.blocked";
pub(super) const CONNECTION_BLOCKS: &str = "acemq.connection.blocks.total";

/// The texts give the units. Given a `Unit`, an exporter may add it to the name.
pub(super) fn describe() {
    describe_counter!(
        CONSUME_TOTAL,
        "Runs and deliveries that have ended, by what the consumer did with them."
    );
    describe_histogram!(
        CONSUME_DURATION,
        "Seconds that the stack took for one run, without any backoff."
    );
    describe_histogram!(CONSUME_ATTEMPTS, "The attempt at which each run began.");
    describe_histogram!(
        MESSAGE_AGE,
        "Seconds from the first publish of a message to the start of a run."
    );
    describe_gauge!(IN_FLIGHT, "Messages that are in the stack now.");
    describe_gauge!(UNSETTLED, "Messages that a consumer has, before or after the stack.");
    describe_gauge!(CONSUMER_DOWN, "Consumers that are trying again to subscribe, or have failed.");
    describe_gauge!(
        QUEUE_DEPTH,
        "Messages that wait in a consumer's queue, or were set aside from it."
    );
    describe_gauge!(HELD, "Messages that are held because their forward keeps failing.");
    describe_gauge!(PAUSED, "Consumers that are paused now.");
    describe_counter!(PAUSES, "Pauses that have begun.");
    describe_counter!(
        DUPLICATES,
        "Messages that were not run because they had been handled already."
    );
    describe_gauge!(BREAKER_OPEN, "Circuit breakers that are open now.");
    describe_counter!(BREAKER_OPENED, "Times that a closed circuit breaker has opened.");
    describe_counter!(RETRIED, "Retries, by where the message waits.");
    describe_counter!(DEAD_LETTERED, "Messages that were dead-lettered, rejected or parked.");
    describe_counter!(REQUEUED, "Messages that were handed back at no cost in attempts.");
    describe_counter!(STRANDED, "Handlers that were still running when a drain ran out of time.");
    describe_counter!(SET_ASIDE_FAILED, "Tries to forward a message that failed.");
    describe_counter!(
        RUNG_MISSING,
        "Retries that waited in the consumer because their rung could not be used."
    );
    describe_histogram!(DRAIN_DURATION, "Seconds that the drain of a consumer took.");
    describe_counter!(SAGA_LATE, "Messages that came after a saga had gone past their handlers.");
    describe_counter!(PIPELINE_RUNS, "Runs of a routing slip that have ended, by how they did.");
    describe_histogram!(
        PIPELINE_RUN_DURATION,
        "Seconds from the first publish of a run to the end of its last step."
    );
    describe_counter!(DELAY_TOTAL, "Tries to deliver a delayed message that was due.");
    describe_histogram!(DELAY_LATENESS, "Seconds from the due time to the end of such a try.");
    describe_gauge!(
        STREAM_LAG,
        "Offsets from a reader's oldest unfinished one to the stream's end."
    );
    describe_gauge!(STREAM_ACTIVE, "Readers that hold their lease now, and do not stand by.");
    describe_gauge!(STREAM_STOPPED, "1 if a failure has stopped the reader.");
    describe_counter!(STREAM_MISSED, "Offsets that retention removed before they were read.");
    describe_counter!(STREAM_STORE_FAILURES, "Calls of a checkpoint store that failed.");
    describe_counter!(PUBLISH_TOTAL, "Publishes that have ended, by how they did.");
    describe_histogram!(
        PUBLISH_DURATION,
        "Seconds from the start of a publish to its confirm or failure."
    );
    describe_counter!(REQUEST_TOTAL, "Calls of a requester that have ended, by how they did.");
    describe_histogram!(REQUEST_DURATION, "Seconds from the start of such a call to its end.");
    describe_gauge!(REQUEST_IN_FLIGHT, "Calls that wait for their replies now.");
    describe_counter!(REPLIES_DROPPED, "Replies that no call was waiting for.");
    describe_gauge!(CONNECTION_UP, "Connections that are open now.");
    describe_gauge!(CONNECTION_DOWN, "Connections that are being made, or made again.");
    describe_counter!(CONNECTION_LOST, "Connections that were lost.");
    describe_gauge!(CONNECTION_BLOCKED, "Connections that the broker is blocking now.");
    describe_counter!(CONNECTION_BLOCKS, "Times that the broker has blocked a connection.");
}
