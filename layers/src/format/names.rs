//! Header names. Those under `x-acemq-` and `acemq-` are shared with AceMQ's libraries.
#![allow(missing_docs, reason = "`docs/retries.md` says what each header holds")]

use std::borrow::Cow;

pub const ID: &str = "x-acemq-id";
pub const TYPE: &str = "x-acemq-type";
pub const VERSION: &str = "x-acemq-version";
pub const CORRELATION: &str = "x-acemq-correlation";
pub const CAUSATION: &str = "x-acemq-causation";
pub const ATTEMPT: &str = "x-acemq-attempt";
pub const FIRST_SEEN: &str = "x-acemq-first-seen";
pub const ORIGIN: &str = "x-acemq-origin";
pub const ERROR: &str = "x-acemq-error";

pub const REPLAY_COUNT: &str = "acemq-replay-count";
pub const REPLAYED_AT: &str = "acemq-replayed-at";
pub const REPLAYED_FROM: &str = "acemq-replayed-from";

pub const ROUTE: &str = "x-acemq-route";
pub const ROUTE_POSITION: &str = "x-acemq-route-position";
pub const ROUTE_ID: &str = "x-acemq-route-id";
pub const ROUTING_SLIP: &str = "acemq-routing-slip";

pub const REPLY_TO: &str = "acemq-reply-to";
pub const REPLY_ERROR: &str = "acemq-error";
pub const IS_REPLY: &str = "tower-rabbitmq-reply";

pub const FIRST_EXCHANGE: &str = "tower-rabbitmq-exchange";
pub const FIRST_ROUTING_KEY: &str = "tower-rabbitmq-routing-key";
pub const FAILED_ON: &str = "tower-rabbitmq-failed-on";
pub const FAILED_AFTER: &str = "tower-rabbitmq-failed-after";
pub const WRITTEN_ON: &str = "tower-rabbitmq-queue";
pub const IS_HOP: &str = "tower-rabbitmq-hop";
pub const READER: &str = "tower-rabbitmq-reader";
pub const FAILED_AT: &str = "tower-rabbitmq-failed-at";
pub const USER_ID: &str = "tower-rabbitmq-user-id";
pub const EXPIRATION: &str = "tower-rabbitmq-expiration";
pub const CC: &str = "tower-rabbitmq-cc";
pub const RAW_PROPERTIES: &str = "tower-rabbitmq-raw-properties";
pub const DEFERRALS: &str = "tower-rabbitmq-deferrals";
pub const TIMEOUTS: &str = "tower-rabbitmq-timeouts";
pub const NOT_BEFORE: &str = "tower-rabbitmq-not-before";
pub const DUE_ON: &str = "tower-rabbitmq-due-on";
pub const RUNG: &str = "tower-rabbitmq-rung";
pub const RETURNS: &str = "tower-rabbitmq-returns";
pub const RETURNED_TO: &str = "tower-rabbitmq-returned-to";
pub const PRIORITY: &str = "tower-rabbitmq-priority";
pub const HELD_UNTIL: &str = "tower-rabbitmq-held-until";
pub const DEATHS: &str = "tower-rabbitmq-deaths";

/// What records how a message came to one queue, and how it failed there.
pub const OF_ONE_QUEUE: [&str; 7] =
    [WRITTEN_ON, FIRST_EXCHANGE, FIRST_ROUTING_KEY, FAILED_ON, FAILED_AFTER, FAILED_AT, READER];

/// What records a message's waits on one queue, and means nothing once it has left that queue.
pub const OF_WAITING: [&str; 5] = [DEFERRALS, TIMEOUTS, NOT_BEFORE, DUE_ON, RUNG];

pub const CELERY_COMPRESSION: &str = "compression";

pub const DEATH: &str = "x-death";
pub const DELIVERY_COUNT: &str = "x-delivery-count";
pub const ACQUIRED_COUNT: &str = "x-acquired-count";
pub const STREAM_OFFSET: &str = "x-stream-offset";

/// Whether `name` belongs to the library and not to the application.
pub fn is_reserved(name: &str) -> bool {
    name.starts_with("x-acemq-") || name.starts_with("tower-rabbitmq-")
}

/// The names that are on nearly every message need no allocation.
pub(crate) fn intern(name: &str) -> Cow<'static, str> {
    const COMMON: [&str; 14] = [
        ID,
        TYPE,
        VERSION,
        CORRELATION,
        ATTEMPT,
        FIRST_SEEN,
        ORIGIN,
        ERROR,
        FIRST_EXCHANGE,
        FIRST_ROUTING_KEY,
        FAILED_ON,
        CAUSATION,
        REPLY_TO,
        IS_REPLY,
    ];
    COMMON
        .into_iter()
        .find(|common| *common == name)
        .map_or_else(|| name.to_owned().into(), Cow::Borrowed)
}
