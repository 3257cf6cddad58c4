//! Refuses a queue's arguments in RabbitMQ's words, from which a client learns what the queue has.

use std::fmt;

use tower_rabbitmq_layers::HeaderValue;

use crate::{
    topology::{MAX_AGE, QUEUE_TYPE, Queue, parse_age},
    wire::{Error, ErrorKind, Result},
};

const LEADER_LOCATOR: &str = "x-queue-leader-locator";
const NOT_FOR_STREAMS: [&str; 8] = [
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-delivery-limit",
    "x-expires",
    "x-max-length",
    "x-message-ttl",
    "x-overflow",
    "x-single-active-consumer",
];

pub(super) fn check_valid(queue: &Queue) -> Result<()> {
    if queue.is_stream() {
        let is_for_queues = |name: &&str| queue.arguments.contains_key(name);
        if let Some(name) = NOT_FOR_STREAMS.into_iter().find(is_for_queues) {
            return Err(refusal("invalid", name, queue, "not for queue type rabbit_stream_queue"));
        }
        if queue.text(MAX_AGE).is_some_and(|age| parse_age(age).is_none()) {
            return Err(refusal("invalid", MAX_AGE, queue, "invalid_max_age"));
        }
    }
    match queue.text(LEADER_LOCATOR) {
        None | Some("client-local" | "balanced" | "random" | "least-leaders") => Ok(()),
        Some(_) => Err(refusal("invalid", LEADER_LOCATOR, queue, "invalid_queue_locator_arg")),
    }
}

pub(super) fn check_equivalent(current: &Queue, received: &Queue) -> Result<()> {
    let arguments = current.arguments.iter().chain(received.arguments.iter());
    let arguments = arguments.map(|(name, _)| name).filter(|name| *name != LEADER_LOCATOR);
    for name in ["durable", "auto_delete"].into_iter().chain(arguments).chain([LEADER_LOCATOR]) {
        let is = value_of(current, name);
        let asked = value_of(received, name);
        if is != asked {
            let detail = format_args!("received {asked} but current is {is}");
            return Err(refusal("inequivalent", name, current, detail));
        }
    }
    if current.exclusive != received.exclusive {
        let name = current.name.escape_debug();
        let text = format_args!("RESOURCE_LOCKED - the exclusive property of '{name}' differs");
        return Err(Error::new(ErrorKind::Conflict, text));
    }
    Ok(())
}

/// To the broker, `classic` and no type are the same, and so are integers of any width.
fn value_of(queue: &Queue, name: &str) -> String {
    match (name, queue.arguments.get(name)) {
        ("durable", _) => format!("'{}'", queue.durable),
        ("auto_delete", _) => format!("'{}'", queue.auto_delete),
        (QUEUE_TYPE, None) => "'classic'".to_owned(),
        (_, None) => "none".to_owned(),
        (_, Some(HeaderValue::Bool(flag))) => format!("'{flag}'"),
        (_, Some(value)) => match (value.as_str(), value.as_i64()) {
            (Some(text), _) => format!("'{}'", text.replace(char::is_control, " ")),
            (_, Some(number)) => format!("'{number}'"),
            _ => format!("'{value:?}'"),
        },
    }
}

fn refusal(fault: &str, argument: &str, queue: &Queue, detail: impl fmt::Display) -> Error {
    let argument = argument.escape_debug();
    let name = queue.name.escape_debug();
    let text =
        format_args!("PRECONDITION_FAILED - {fault} arg '{argument}' for queue '{name}': {detail}");
    Error::of_the_broker(ErrorKind::Conflict, text)
}
