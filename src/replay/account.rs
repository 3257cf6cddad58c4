//! What the headers of a failed message say of its failure, whoever wrote them.

use std::borrow::Cow;

use tower_rabbitmq_layers::{HeaderValue, Headers, format::names};

use crate::topology::SideQueues;

#[derive(Default)]
pub(super) struct Account<'a> {
    pub(super) reason: Option<Cow<'a, str>>,
    /// The queue that it failed on.
    pub(super) queue: Option<&'a str>,
    /// The exchange and the key that it was published with.
    pub(super) route: Option<(&'a str, &'a str)>,
    /// When it was set aside, since the Unix epoch and in any unit.
    pub(super) time: Option<u64>,
}

impl<'a> Account<'a> {
    /// A program's copy may carry an earlier death on a delay queue, so the broker is asked last.
    pub(super) fn of(headers: &'a Headers) -> Self {
        // Our copies have no deaths, so this message was moved back by hand and failed again.
        if headers.contains_key(names::FAILED_ON) && was_last_refused_by_a_consumer(headers) {
            return by_the_broker(headers).unwrap_or_default();
        }
        let account = by_this_library(headers)
            .or_else(|| by_masstransit(headers))
            .or_else(|| by_spring(headers))
            .or_else(|| by_the_broker(headers))
            .unwrap_or_default();
        if is_outdated(headers) {
            return Self { time: account.time.or_else(|| time_of_death(headers)), ..account };
        }
        let number = |name| u64::try_from(headers.get(name)?.as_i64()?).ok();
        Self {
            queue: text(headers, names::FAILED_ON).or(account.queue),
            time: number(names::FAILED_AT).or(account.time).or_else(|| time_of_death(headers)),
            ..account
        }
    }
}

/// Whether our record is of an earlier failure. Another library's replay counts itself, and leaves our
/// headers on the message.
pub(super) fn is_outdated(headers: &Headers) -> bool {
    let count = |name| headers.integer(name);
    count(names::FAILED_AFTER)
        .is_some_and(|replays| replays < count(names::REPLAY_COUNT).unwrap_or(0))
}

/// Makes the headers say that the message failed on `queue`.
pub(super) fn reassign(headers: &mut Headers, queue: &str) {
    headers.insert(names::FAILED_ON, queue);
    if was_last_refused_by_a_consumer(headers)
        && let Some(HeaderValue::Array(deaths)) = headers.get_mut(names::DEATH)
        && let Some(HeaderValue::Table(death)) = deaths.first_mut()
    {
        death.insert("queue", queue);
    }
}

/// Removes what would pass for the account of the message's next failure.
pub(super) fn erase(headers: &mut Headers) {
    const NAMES: [&str; 9] = [
        names::ERROR,
        names::WRITTEN_ON,
        names::FAILED_AFTER,
        names::FAILED_AT,
        names::FAILED_ON,
        "MT-Reason",
        "MT-Redelivery-Count",
        "x-exception-message",
        "x-exception-stacktrace",
    ];
    headers.retain(|name, _| !NAMES.contains(&name) && !name.starts_with("MT-Fault-"));
}

/// The type that Celery, Spring AMQP or MassTransit gave the message.
pub(super) fn foreign_type(headers: &Headers) -> Option<&str> {
    let celery = celery_id(headers).and_then(|_| text(headers, "task"));
    celery.or_else(|| text(headers, "__TypeId__")).or_else(|| text(headers, "MT-Fault-MessageType"))
}

/// Either name is a common one, so only the pair marks a Celery task.
pub(super) fn celery_id(headers: &Headers) -> Option<&str> {
    text(headers, "task").and(text(headers, "id"))
}

pub(super) fn text<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    headers.get(name)?.as_str().filter(|text| !text.is_empty())
}

/// AceMQ's libraries write the same header.
fn by_this_library(headers: &Headers) -> Option<Account<'_>> {
    Some(Account { reason: Some(text(headers, names::ERROR)?.into()), ..Account::default() })
}

fn by_masstransit(headers: &Headers) -> Option<Account<'_>> {
    let exception = ["MT-Fault-ExceptionType", "MT-Fault-Message"].map(|name| text(headers, name));
    let reason = match (text(headers, "MT-Reason")?, exception) {
        ("dead-letter", _) => "MassTransit skipped it: no consumer took it".to_owned(),
        (other, [None, None]) => format!("MassTransit set it aside: {other}"),
        _ => exception.into_iter().flatten().collect::<Vec<_>>().join(": "),
    };
    let time = text(headers, "MT-Fault-Timestamp")
        .and_then(|time| time.parse::<jiff::Timestamp>().ok())
        .and_then(|time| u64::try_from(time.as_second()).ok());
    let queue = text(headers, "MT-Fault-InputAddress").and_then(queue_of_endpoint);
    Some(Account { reason: Some(reason.into()), queue, route: None, time })
}

/// An address such as `rabbitmq://host/vhost/orders?bind=true` ends with an exchange, whose queue
/// has the same name unless a parameter gives another.
fn queue_of_endpoint(address: &str) -> Option<&str> {
    let (path, query) = address.split_once('?').unwrap_or((address, ""));
    let named = query.split('&').find_map(|parameter| parameter.strip_prefix("queue="));
    named.or(path.rsplit('/').next()).filter(|name| !name.is_empty())
}

/// `RepublishMessageRecoverer` records the route, which names a queue only on the default exchange.
fn by_spring(headers: &Headers) -> Option<Account<'_>> {
    // An exception may have no message.
    let root_cause = || {
        let mut lines = text(headers, "x-exception-stacktrace")?.lines();
        let first = lines.next();
        lines.rev().find_map(|line| line.strip_prefix("Caused by: ")).or(first)
    };
    let reason = text(headers, "x-exception-message").or_else(root_cause)?;
    let part = |name| headers.get(name)?.as_str();
    let route = part("x-original-exchange").zip(part("x-original-routingKey"));
    let queue = route.filter(|(exchange, _)| exchange.is_empty()).map(|(_, key)| key);
    Some(Account { reason: Some(reason.into()), queue, route, time: None })
}

fn by_the_broker(headers: &Headers) -> Option<Account<'_>> {
    let last = deaths(headers).next()?;
    let route = deaths(headers).next_back().and_then(|first| {
        let HeaderValue::Array(keys) = first.get("routing-keys")? else { return None };
        Some((first.get("exchange")?.as_str()?, keys.first()?.as_str()?))
    });
    let reason = text(last, "reason").map(|it| format!("the broker dead-lettered it: {it}").into());
    Some(Account { reason, queue: text(last, "queue"), route, time: time_of_death(headers) })
}

fn time_of_death(headers: &Headers) -> Option<u64> {
    match deaths(headers).next()?.get("time")? {
        &HeaderValue::Timestamp(seconds) => Some(seconds),
        _ => None,
    }
}

fn was_last_refused_by_a_consumer(headers: &Headers) -> bool {
    deaths(headers).next().is_some_and(|death| {
        matches!(text(death, "reason"), Some("rejected" | "delivery_limit"))
            && text(death, "queue").is_some_and(|queue| !SideQueues::is_for_set_aside(queue))
    })
}

/// Newest first.
fn deaths(headers: &Headers) -> impl DoubleEndedIterator<Item = &Headers> {
    let deaths = match headers.get(names::DEATH) {
        Some(HeaderValue::Array(deaths)) => &deaths[..],
        _ => &[],
    };
    deaths.iter().filter_map(|death| match death {
        HeaderValue::Table(death) => Some(death),
        _ => None,
    })
}
