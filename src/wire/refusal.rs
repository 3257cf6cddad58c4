//! The words for what the broker did not take, which both transports share.

use std::fmt;

use tower_rabbitmq_layers::{PublishError, PublishErrorKind, format::delay};

use super::{Content, Error, ErrorKind};

pub(crate) fn returned(content: &Content) -> PublishError {
    let detail = match content.exchange.as_str() {
        "" if content.routing_key.starts_with(delay::QUEUE) => format!(
            "there is no queue {:?}; declare the delay queues with `Topology::delay_queues`",
            content.routing_key
        ),
        "" => format!("there is no queue {:?}", content.routing_key),
        exchange => {
            format!("no queue is bound to {exchange:?} for the key {:?}", content.routing_key)
        }
    };
    PublishError::new(PublishErrorKind::Unroutable, detail)
}

pub(crate) fn nacked() -> PublishError {
    PublishError::new(PublishErrorKind::Nacked, "a queue may be full")
}

pub(crate) fn not_sent(why: impl fmt::Display) -> PublishError {
    PublishError::new(PublishErrorKind::NotSent, why)
}

/// For a failure before anything was written.
pub(crate) fn before_sending(error: &Error) -> PublishError {
    match error.kind() {
        ErrorKind::NotFound => PublishError::new(PublishErrorKind::Unroutable, error),
        _ => not_sent(error.public_text()),
    }
}

pub(crate) fn transient_queue(brokers_words: &str) -> Error {
    Error::invalid(format_args!(
        "this broker takes only queues that are durable or exclusive: {brokers_words}"
    ))
}
